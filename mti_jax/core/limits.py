"""Bound the lists of values that a user gives, before they take any memory."""

import reprlib
from collections.abc import Iterable
from itertools import islice
from typing import TypeVar

from mti_models.errors import MTIError

Item = TypeVar("Item")

MAX_VALUE_COUNT = 100_000  # in a sweep axis, a list of seeds or a list of indices
_MAX_SETTING_COUNT = 100_000


def collect_values(description: str, values: Iterable[Item]) -> list[Item]:
    """Return `values` as a list. A long or endless iterable is refused without being consumed."""
    items = list(islice(values, MAX_VALUE_COUNT + 1))
    if len(items) > MAX_VALUE_COUNT:
        shown = repr(values) if isinstance(values, range) else reprlib.repr(items)
        raise MTIError(f"{description} has over {MAX_VALUE_COUNT:,} values ({shown}), which is the limit")
    return items


def validate_setting_count(description: str, setting_count: int) -> None:
    if setting_count > _MAX_SETTING_COUNT:
        raise MTIError(
            f"{description} has {setting_count:,} settings; use from 1 to {_MAX_SETTING_COUNT}, or split it"
        )
