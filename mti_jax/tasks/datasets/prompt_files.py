"""Read the prompts or texts of a file that the command line names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mti_jax.io.file_contents import get_format_suffix
from mti_jax.io.table_readers import TABLE_SUFFIXES, read_rows
from mti_jax.tasks.datasets import records
from mti_models.errors import MTIError

_MESSAGE_COLUMNS = ("messages", "conversations")
_COLUMNS = (*records.TEXT_COLUMNS, *_MESSAGE_COLUMNS)
_COLUMN_HINT = f"start a table with a header, and name one column {' or '.join(map(repr, _COLUMNS))}"


def read_prompts(path: Path) -> list[Any]:
    """Return an input of `generate` or `score` for each non-blank row: a string, or chat messages."""
    rows = list(read_rows(path.expanduser(), (*_COLUMNS, "system")))
    if get_format_suffix(path) not in TABLE_SUFFIXES:
        rows = [(location, line.rstrip()) for location, line in rows]
    if rows and all(_is_message(value) for _, value in rows):  # the file is one conversation
        return [[message for _, message in rows]]
    if not (prompts := [prompt for location, value in rows if (prompt := _extract_prompt(location, value))]):
        raise MTIError(f"{path} has no text; put one text on each line, or {_COLUMN_HINT}")
    return prompts


def _extract_prompt(location: str, value: Any) -> Any:
    """Return None for a blank row."""
    if isinstance(value, list):
        return _validate_messages(location, value)
    if isinstance(value, Mapping):
        row = records.Row(location, value)
        value = row.get(*_COLUMNS, hint=_COLUMN_HINT)
        system = row.get_optional("system")
        if columns := row.match_columns(*_MESSAGE_COLUMNS):
            messages = _validate_messages(location, records.parse_nested_cell(location, columns[0], value))
            return {columns[0].strip().lower(): messages, "system": system} if system else messages
        if system:
            raise MTIError(f"{location} has a 'system' prompt beside plain text; give the text as 'messages'")
    text = records.validate_text(location, "text", value)
    return text if text.strip() else None


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and (
        value.keys() >= {"role", "content"} or value.keys() >= {"from", "value"}
    )


def _validate_messages(location: str, messages: Any) -> list:
    if not (isinstance(messages, list) and messages and all(isinstance(item, Mapping) for item in messages)):
        raise MTIError(
            f"{location} has {messages!r:.60} as its messages; give a list such as "
            '[{"role": "user", "content": "..."}]'
        )
    return messages
