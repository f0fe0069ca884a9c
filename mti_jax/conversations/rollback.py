"""Undo the changes of a method that raises."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def restore_on_error(method: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make a method atomic. It must rebind its object's attributes, and never mutate their values."""

    @wraps(method)
    def call_atomically(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        attributes = vars(args[0])
        snapshot = dict(attributes)
        try:
            return method(*args, **kwargs)
        except BaseException:
            attributes.update(snapshot)
            raise

    return call_atomically
