"""Format values for terminals, pages and JSON files."""

import json
import math
import unicodedata
from typing import Any

MISSING_CELL = "-"
_CONTROL_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that a model's or a user's text can't control the terminal."""
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in _CONTROL_CATEGORIES else character
        for character in text
    )


def format_cell(value: Any) -> str:
    """Return `value` as the text of a table cell."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return MISSING_CELL
    return f"{value:.4g}" if isinstance(value, float) else escape_control_characters(str(value))


def serialize_json(content: Any) -> str:
    """Return `content` as JSON, which has no infinity or NaN, so those become null."""
    finite_content = json.loads(json.dumps(content), parse_constant=lambda _: None)
    return json.dumps(finite_content, indent=2)
