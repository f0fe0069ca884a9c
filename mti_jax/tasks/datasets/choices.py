"""Read the question, choices and answer of multiple-choice rows, in the layouts of common data sets."""

import reprlib
import string
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from mti_jax.tasks.datasets.records import (
    NESTED_CELL_PATTERN,
    UNLABELLED_HINT,
    Row,
    normalize_integer_text,
    parse_nested_cell,
)
from mti_models.errors import MTIError

AnswerFormat = Literal["index", "letter", "text"]

_QUESTION_COLUMNS = ("question", "question_stem", "query", "ctx")
_CHOICE_COLUMNS = ("choices", "options", "endings")
_ANSWER_COLUMNS = ("answer", "answerkey", "gold", "label", "correct answer", "correct_answer")
_LETTER_PREFIXES = ("", "option ", "option_", "choice ", "choice_")  # as in the header "Option A"
_FIRST_LETTER_COLUMNS = tuple(f"{prefix}a" for prefix in _LETTER_PREFIXES)
COLUMNS = (*_QUESTION_COLUMNS, *_CHOICE_COLUMNS, *_ANSWER_COLUMNS, *"abcd")


class Choices(NamedTuple):
    texts: list[str]
    own_labels: list[str] | None = None  # as in ARC, where they are letters or count from 1

    @property
    def labels(self) -> list[str]:
        return self.own_labels or [_format_letters(index) for index in range(len(self.texts))]


class Answer(NamedTuple):
    """One row's answer, before its format is known."""

    description: str  # names the row, the column and the value
    indices: dict[AnswerFormat, int]  # of the choice that it means, in each format that it fits
    has_custom_labels: bool


def read_question(row: Row) -> str:
    if nested := _find_nested_question(row):
        return nested.get_text("stem")
    return row.get_text(row.find_column(*_QUESTION_COLUMNS))


def read_choices(row: Row) -> Choices:
    """Accept a list, ARC's "text" and "label" in either nesting, texts by label, or columns A, B, ..."""
    row = _find_nested_question(row) or row
    name = row.find_column(*_CHOICE_COLUMNS)
    if row.match_columns(*_FIRST_LETTER_COLUMNS) and not row.match_columns(name):
        prefix = row.find_column(*_FIRST_LETTER_COLUMNS).removesuffix("a")
        columns = list(takewhile(row.match_columns, (prefix + letter for letter in string.ascii_lowercase)))
        texts = [row.format_optional_cell(column) for column in columns]
        while texts and not texts[-1]:  # this row has fewer choices than the table has columns
            texts.pop()
        return _validate_choices(row, f"the columns A to {columns[-1][-1].upper()}", Choices(texts))
    cell = row.get(name, hint="add it as a list, or use a header such as question,A,B,C,D,answer")
    values, labels = parse_nested_cell(row.location, name, cell), None
    if isinstance(values, Mapping) and "text" not in values:
        values, labels = list(values.values()), list(values)
    elif isinstance(values, Mapping):
        values, labels = values["text"], values.get("label")
    elif isinstance(values, list | tuple) and all(isinstance(entry, Mapping) for entry in values):
        entries = [Row(f"{row.location}, column {name!r},", entry) for entry in values]
        values, labels = [e.get("text") for e in entries], [e.get_optional("label") for e in entries]
    if not isinstance(values, list | tuple) or not isinstance(labels, list | tuple | None):
        raise MTIError(
            f"{row.location} has {reprlib.repr(cell)} as {name!r}; use a list, as JSON in CSV and TSV"
        )
    texts, labels = ([_format_value(row, name, value) for value in part or ()] for part in (values, labels))
    return _validate_choices(row, f"the column {name!r}", Choices(texts, labels if any(labels) else None))


def read_answer(row: Row, choices: Choices) -> Answer:
    name = row.find_column(*_ANSWER_COLUMNS)
    value = row.get(name, hint=UNLABELLED_HINT)
    text = _format_value(row, name, value)
    number = normalize_integer_text(text)
    candidates: dict[AnswerFormat, tuple[str, list[str]]] = {
        "index": (number, [str(index) for index in range(len(choices.texts))]),
        "letter": (number.strip("()."), [normalize_integer_text(label) for label in choices.labels]),
        "text": (text, choices.texts),
    }
    indices = {key: options.index(item) for key, (item, options) in candidates.items() if item in options}
    description = f"{row.location} has {reprlib.repr(value)} in the column {name!r}"
    if not indices and number in ("", "-1"):
        raise MTIError(f"{description}, so it has no answer; {UNLABELLED_HINT}")
    if not indices:
        raise MTIError(
            f"{description}, which is none of its choices; use an index from 0 to {len(choices.texts) - 1}, "
            f"a label from {choices.labels[0]} to {choices.labels[-1]}, or a choice's exact text"
        )
    return Answer(description, indices, choices.own_labels is not None)


def resolve_answers(answers: Sequence[Answer], answer_format: AnswerFormat | None) -> list[int]:
    """Return the index of each correct choice.

    Without `answer_format`, the candidates are the formats that every row fits, or all if there is none.
    Among them, the data's own labels take precedence. The candidates must agree on each row.
    """
    formats = {answer_format} if answer_format else set.intersection(*(set(a.indices) for a in answers))
    if "letter" in formats and all(answer.has_custom_labels for answer in answers):
        formats = {"letter"}
    resolved = []
    for answer in answers:
        indices = {key: index for key, index in answer.indices.items() if key in formats or not formats}
        if not indices:
            raise MTIError(
                f"{answer.description}, which is a choice's {' or '.join(answer.indices)}, "
                f"but answer_format={answer_format!r}"
            )
        if len(set(indices.values())) > 1:
            meanings = " and ".join(f"the {key} of choice {index}" for key, index in indices.items())
            raise MTIError(
                f"{answer.description}, which is {meanings}; "
                f"pass answer_format={' or '.join(map(repr, indices))}"
            )
        resolved.append(next(iter(indices.values())))
    return resolved


def _find_nested_question(row: Row) -> Row | None:
    """Return the `{"stem": ..., "choices": ...}` that ARC's original files have as the question."""
    value = row.get_optional("question")
    if (
        isinstance(value, str)
        and NESTED_CELL_PATTERN.match(value)
        and not row.match_columns(*_CHOICE_COLUMNS, *_FIRST_LETTER_COLUMNS)
    ):
        value = parse_nested_cell(row.location, "question", value)
    return Row(f"{row.location}, column 'question',", value) if isinstance(value, Mapping) else None


def _validate_choices(row: Row, source: str, choices: Choices) -> Choices:
    texts, labels = choices.texts, choices.labels
    if len(texts) < 2 or not all(texts):
        raise MTIError(
            f"{row.location} has {reprlib.repr(texts)} in {source}; use two or more non-empty choices"
        )
    if not len(texts) == len(labels) == len({label.lower() for label in labels} - {""}):
        raise MTIError(
            f"{row.location} has the labels {reprlib.repr(labels)} in {source}; "
            f"use a different one for each of its {len(texts)} choices"
        )
    return choices


def _format_value(row: Row, name: str, value: Any) -> str:
    return Row(row.location, {name: value}).format_optional_cell(name)


def _format_letters(index: int) -> str:
    """Return A to Z, then AA, AB and so on."""
    prefix, letter = divmod(index, len(string.ascii_uppercase))
    return (_format_letters(prefix - 1) if prefix else "") + string.ascii_uppercase[letter]
