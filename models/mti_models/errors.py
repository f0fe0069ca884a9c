"""The exception for invalid input, and helpers for its messages."""

import difflib
from collections.abc import Iterable


class MTIError(ValueError):
    """An invalid input. The message names the value and what is allowed."""


def get_first_line(error: BaseException) -> str:
    """Return the first non-empty line of `error`, for use in a one-line message."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


def suggest_alternatives(name: object, valid_names: Iterable[str]) -> str:
    """Return the hint for an unknown `name`: the closest of `valid_names`, or all of them."""
    names = list(valid_names)
    matches = difflib.get_close_matches(str(name), names, n=1)
    return f"did you mean {matches[0]!r}?" if matches else f"use one of {', '.join(names)}"
