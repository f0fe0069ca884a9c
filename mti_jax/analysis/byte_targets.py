"""Find the ratio, budget or bits at which a compression method fits a share of the exact cache's bytes."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from mti_jax.analysis.requests import CacheLengths, Requests, count_cache_bytes
from mti_jax.core.arguments import ensure_list
from mti_jax.core.spec import validate_number
from mti_jax.engine.plan import Plan
from mti_jax.interventions.base import Intervention
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

SHARE_AXIS = "cache_share"  # in an experiment's `over`

_PARAMETERS = ("ratio", "budget", "bits")  # the first that a method sets is adjusted
_RATIO_STEP_COUNT, _MAX_BITS = 1000, 16


class ByteFit(NamedTuple):
    """A method at its least compression within a target share, or else at its greatest compression."""

    defense: list[Intervention]
    parameter: str | None  # None if the method has none of `_PARAMETERS`
    value: float | None
    target_share: float
    share: float  # its bytes over those of the exact cache, each summed over the examples

    @property
    def is_reached(self) -> bool:
        return self.share <= self.target_share


def validate_shares(name: str, shares: Any) -> list[float]:
    values = [validate_number(name, share, float, high=1) for share in ensure_list(shares)]
    if not values or 0 in values or len(set(values)) < len(values):
        raise MTIError(f"{name}={values} is not allowed; list distinct numbers above 0 and at most 1")
    return values


def fit_shares(
    lm: LanguageModel,
    requests: Requests,
    lengths: Sequence[CacheLengths],
    defense: list[Intervention],
    target_shares: Sequence[float],
) -> list[ByteFit]:
    """Fit `defense` to each of `target_shares` for examples of these `lengths`. `lm` needs no weights."""
    parameter = next((name for name in _PARAMETERS if any(_has_field(item, name) for item in defense)), None)
    candidates = _list_candidates(defense, parameter, max(item.token_count for item in lengths))
    exact_bytes = count_cache_bytes(lm, Plan(()), lengths).sum()

    @cache
    def compute_share(index: int) -> float:
        plan = requests.build_plan(lm, [], candidates[index][1], 0)
        return float(count_cache_bytes(lm, plan, lengths).sum() / exact_bytes)

    def fit_share(target: float) -> ByteFit:
        index = bisect_left(range(len(candidates) - 1), True, key=lambda i: compute_share(i) <= target)
        value, fitted = candidates[index]
        return ByteFit(fitted, parameter, value, target, compute_share(index))

    return list(map(fit_share, target_shares))


def _has_field(intervention: Intervention, name: str) -> bool:
    return (name,) in intervention.iterate_number_paths() and getattr(intervention, name) is not None


def _list_candidates(
    defense: list[Intervention], parameter: str | None, max_token_count: int
) -> list[tuple[float | None, list[Intervention]]]:
    """Return each value that the constructors accept with its interventions, the least compression first."""
    if parameter is None:
        return [(None, defense)]
    current = next(getattr(item, parameter) for item in defense if _has_field(item, parameter))
    values = {
        "ratio": np.arange(_RATIO_STEP_COUNT) / _RATIO_STEP_COUNT,
        "budget": np.arange(max_token_count, 0, -1),
        "bits": np.arange(_MAX_BITS, 0, -1),
    }[parameter]
    candidates: list[tuple[float | None, list[Intervention]]] = []
    for value in values.tolist():
        with suppress(MTIError):  # such as a budget below the number of attention sinks
            change: dict[str, Any] = {parameter: value}
            fitted = [replace(item, **change) if _has_field(item, parameter) else item for item in defense]
            candidates.append((value, fitted))
    return candidates or [(current, defense)]
