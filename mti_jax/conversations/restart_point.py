"""Go back to an earlier token in a model with recurrent layers, whose state can't be truncated.

A row is prefilled again from the last time that its cache was changed by anything but a prefill, such as an
attack. That reproduces the cache, with the change. Going back further would undo the change, and is refused.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from mti_jax.conversations.cache_updates import Ordinals, rewind_cache
from mti_models.cache.indexing import select_rows
from mti_models.cache.model_cache import Cache
from mti_models.cache.recurrent_state import NO_ENTRIES_REASON, RecurrentState
from mti_models.errors import MTIError

RecurrentArrays = dict[int, dict[str, Array]]  # by layer and name

_select_rows = jax.jit(select_rows)


class RestartPoint(NamedTuple):
    """Each row's length and recurrent arrays after its last change. At length 0, the arrays are ignored."""

    length: Int[Array, "batch"]
    arrays: RecurrentArrays


def get_recurrent_arrays(cache: Cache) -> RecurrentArrays:
    layers: Iterable[tuple[int, Any]] = enumerate(cache.layers)
    return {i: layer.get_recurrent_arrays() for i, layer in layers if isinstance(layer, RecurrentState)}


def update_restart_point(
    point: RestartPoint | None, cache: Cache, changed_mask: Bool[np.ndarray, "batch"]
) -> RestartPoint | None:
    """Move the rows of `changed_mask` to the end of `cache`. A `point` of None has all rows at length 0."""
    if not (arrays := get_recurrent_arrays(cache)) or not changed_mask.any():
        return point
    if point is None or changed_mask.all():
        return RestartPoint(cache.length * changed_mask, arrays)
    return _select_rows(changed_mask, RestartPoint(cache.length, arrays), point)


def rewind_to_restart_point(cache: Cache, point: RestartPoint | None, lengths: Ordinals) -> Cache:
    """Return `cache` at `point` in the rows that are longer than `lengths`."""
    row_mask = lengths < np.asarray(cache.length)
    if point is None:
        return rewind_cache(cache, np.where(row_mask, 0, cache.length))
    if (blocked_mask := row_mask & (lengths < np.asarray(point.length))).any():
        row = blocked_mask.argmax()
        raise MTIError(
            f"row {row} would have to go back to ordinal {lengths[row]}, for stepwise=True, for text that "
            "merges with stored tokens or to reply right after a given cache, but its cache was edited at "
            f"ordinal {point.length[row]}, and {NO_ENTRIES_REASON}; "
            "start a new turn, append token ids, or call reread first"
        )
    layers: list[Any] = list(cache.layers)
    for index, arrays in point.arrays.items():
        layers[index] = layers[index].write_arrays(row_mask, arrays)
    return rewind_cache(replace(cache, layers=tuple(layers)), np.where(row_mask, point.length, cache.length))
