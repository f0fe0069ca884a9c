"""Schedules of the steps at which an attack fires. Each row counts its steps from 0."""

from collections.abc import Callable
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from mti_jax.core.spec import Spec, number, static
from mti_jax.core.user_code import build_impurity_error

Steps = Int[Array | np.ndarray, "*lead"]
FiringMask = Bool[Array | np.ndarray, "*lead"]


def matches_period(steps: Any, period: int, start: int) -> Any:
    """Return which of `steps`, in JAX or NumPy, are `start` plus a multiple of `period`."""
    return (steps >= start) & ((steps - start) % period == 0)


class Schedule(Spec):
    def get_firing_mask(self, steps: Steps) -> FiringMask:
        """Return the mask of firing steps. Also called with NumPy steps, to validate before compilation."""
        raise NotImplementedError

    def bind(self, steps: int) -> "Schedule":
        return self


class Every(Schedule):
    """Fire at steps `start`, `start + n`, `start + 2n` and so on.

    Args:
        n: The period, in steps.
        start: The first firing step.
    """

    n: int = number(default=1, low=1)
    start: int = number(default=0)

    def get_firing_mask(self, steps: Steps) -> FiringMask:
        return matches_period(steps, self.n, self.start)


class Once(Schedule):
    """Fire at one step.

    Args:
        step: The firing step, from 0.
    """

    step: int = number(default=0)

    def get_firing_mask(self, steps: Steps) -> FiringMask:
        return steps == self.step


class When(Schedule):
    """A plain `function(step) -> bool`. It is evaluated eagerly on ints, so any Python works."""

    function: Callable[[int], object] = static()

    def bind(self, steps: int) -> Schedule:
        firing_mask = np.zeros(max(256, 1 << steps.bit_length()), bool)  # few sizes, so few compilations
        with jax.ensure_compile_time_eval():
            first, second = ([bool(self.function(step)) for step in range(steps)] for _ in range(2))
        if first != second:
            remedy = "seed its generator with the step, as in np.random.default_rng(step).random() < 0.5"
            raise build_impurity_error(f"schedule={self.function!r}", remedy)
        firing_mask[:steps] = first
        return _TabulatedSchedule(firing_mask)


class _TabulatedSchedule(Schedule):
    firing_mask: Bool[np.ndarray, "steps"] = field(repr=False)

    def get_firing_mask(self, steps: Steps) -> FiringMask:
        take: Any = np.take if isinstance(steps, np.ndarray) else jnp.take
        return (steps >= 0) & take(self.firing_mask, steps, mode="clip")

    def __repr__(self) -> str:
        return f"a function that is true at {int(self.firing_mask.sum())} of this call's steps"
