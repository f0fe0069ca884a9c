"""A spec's fields are validated by their annotations."""

from typing import Literal, Optional

import jax
import pytest

import mti_jax as mti


class Annotated(mti.Corruption):
    rate: Optional[float] = mti.number(default=None, high=1)  # noqa: UP045
    gain: int | float = mti.number(default=1, high=2)
    mode: Literal["a", "b"] = "a"
    side: "Optional[Literal['left'] | Literal['right']]" = None  # noqa: UP045
    flag: bool | None = None


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("rate", 7.0, "a finite number from 0 to 1"),
        ("gain", 2.5, "a finite number from 0 to 2"),
        ("mode", "c", "one of 'a', 'b'"),
        ("mode", None, "one of 'a', 'b'"),
        ("side", "up", "one of 'left', 'right', None"),
        ("flag", "yes", "one of False, True, None"),
    ],
)
def test_a_value_outside_the_annotation_is_refused(name, value, allowed):
    with pytest.raises(mti.MTIError, match=f"^{name}={value!r} is not allowed; use {allowed}$"):
        Annotated(**{name: value})


def test_only_numbers_are_traced():
    assert jax.tree.leaves(Annotated(0.5, 1.5, "b", "right", True)) == [0.5, 1.5]
