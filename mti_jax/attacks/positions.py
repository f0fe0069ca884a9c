"""Which stored entries an attack selects. Positions are ordinals: token indices without padding, from 0."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Key

from mti_jax.core.limits import collect_values
from mti_jax.core.prng import fold_in_indices, sample_uniform
from mti_jax.core.shapes import check_shape
from mti_jax.core.spec import MAX_INT32, Spec, number, static, validate_number
from mti_jax.core.user_code import call_pure_method
from mti_jax.interventions.context import Spans, build_unknown_span_error
from mti_models.cache.indexing import NO_EXPIRY, gather_slots, gather_vectors, scatter_vectors
from mti_models.errors import MTIError


class Candidates(NamedTuple):
    """The input of a position selector, in one layer."""

    visible: Bool[Array, "batch slots"]  # the entries that this step's query can read
    attention: Float[Array, "batch slots"]  # the previous step's weights, averaged over heads
    key: Key[Array, "batch"]
    spans: Mapping[str, Int[Array, "batch ordinals"]]
    example_key: Key[Array, "batch"] | None = None  # from `HookContext`

    @property
    def ordinals(self) -> Int[Array, "batch slots"]:
        return jnp.broadcast_to(jnp.arange(self.visible.shape[1]), self.visible.shape)


class SlotSelection(struct.PyTreeNode):
    """The selected entries, padded to a fixed count. `mask` marks the valid ones."""

    ordinals: Int[Array, "batch selected"]
    mask: Bool[Array, "batch selected"]
    # If true, `ordinals` lists every slot in order, so no gather is needed.
    is_whole: bool = struct.field(pytree_node=False, default=False)

    def gather(self, vectors: Array) -> Array:
        return vectors if self.is_whole else gather_vectors(vectors, self.ordinals)

    def scatter(self, vectors: Array, updates: Array) -> Array:
        if self.is_whole:
            return updates
        return scatter_vectors(vectors, jnp.where(self.mask, self.ordinals, NO_EXPIRY), updates)


class Positions(Spec):
    """A policy that selects slots."""

    reads_attention: ClassVar[bool] = False  # whether `select_slots` uses `Candidates.attention`

    def select_slots(self, candidates: Candidates) -> SlotSelection:
        raise MTIError(f"{type(self).__name__} must define select_slots(candidates)")

    def get_ordinal_range(self, spans: Spans) -> tuple[int, int]:
        """Return the range [start, stop) of the ordinals that it can select."""
        return 0, MAX_INT32

    @property
    def span_names(self) -> tuple[str, ...]:
        return ()

    @property
    def max_slot_count(self) -> int:
        return MAX_INT32


def select_checked_slots(positions: Positions, candidates: Candidates) -> SlotSelection:
    """Call `select_slots`, and raise `MTIError` if it isn't pure or its result has the wrong shapes."""
    remedy = "draw random numbers from candidates.key, which has a key for each row"
    slots = call_pure_method(positions, "select_slots", candidates, remedy=remedy)
    prefix = f"{type(positions).__name__}.select_slots returned"
    if not isinstance(slots, SlotSelection):
        raise MTIError(f"{prefix} a {type(slots).__name__}; return SlotSelection(ordinals, mask)")
    row_count, slot_count = candidates.visible.shape
    shape = row_count, slot_count if slots.is_whole else (1, *jnp.shape(slots.ordinals))[-1]
    check_shape(f"{prefix} ordinals", slots.ordinals, shape)
    check_shape(f"{prefix} a mask", slots.mask, shape)
    return slots


class All(Positions):
    """Select every entry."""

    def select_slots(self, candidates: Candidates) -> SlotSelection:
        return SlotSelection(candidates.ordinals, candidates.visible, is_whole=True)


class _BoundedPositions(Positions):
    """Pads the selection to a power of two, so that similar counts share compiled code."""

    # Never shrinks under `dataclasses.replace`, which lets all the settings of a sweep share one capacity.
    capacity: int = static(default=1, kw_only=True, repr=False, compare=False)

    @property
    def max_slot_count(self) -> int:
        return self.capacity

    def _reserve_capacity(self, count: int) -> None:
        required_capacity = 1 << (count - 1).bit_length() if isinstance(count, int) else MAX_INT32
        self.set_fields(capacity=max(self.capacity, required_capacity))

    def _get_selection_size(self, candidates: Candidates) -> int:
        return min(self.capacity, candidates.visible.shape[1])


class _TopPositions(_BoundedPositions):
    m: int = number(low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._reserve_capacity(self.m)

    def _select_top(self, scores: Float[Array, "batch slots"], candidates: Candidates) -> SlotSelection:
        scores = jnp.where(candidates.visible, jax.lax.stop_gradient(scores), -jnp.inf)
        top_scores, ordinals = jax.lax.top_k(scores, self._get_selection_size(candidates))
        return SlotSelection(
            ordinals, (top_scores > -jnp.inf) & (jnp.arange(top_scores.shape[1])[None] < self.m)
        )


class Last(_TopPositions):
    """Select the newest entries.

    Args:
        m: The entry count. If there are fewer, all are selected.
    """

    def select_slots(self, candidates: Candidates) -> SlotSelection:
        return self._select_top(candidates.ordinals.astype(jnp.float32), candidates)


class Random(_TopPositions):
    """Select distinct random entries, resampled for each firing and layer.

    Args:
        m: The entry count.
    """

    def select_slots(self, candidates: Candidates) -> SlotSelection:
        return self._select_top(
            sample_uniform(fold_in_indices(candidates.key[:, None], candidates.ordinals)), candidates
        )


class MostAttended(_TopPositions):
    """Select the entries with the most attention in this layer at the previous step.

    Args:
        m: The entry count.
        skip_first: Exclude the first token, which is usually an attention sink and ranks first.
    """

    skip_first: bool = False

    reads_attention: ClassVar[bool] = True

    def select_slots(self, candidates: Candidates) -> SlotSelection:
        scores = jnp.nan_to_num(candidates.attention)
        return self._select_top(scores.at[:, 0].set(-jnp.inf) if self.skip_first else scores, candidates)

    def get_ordinal_range(self, spans: Spans) -> tuple[int, int]:
        return int(self.skip_first), MAX_INT32


class Span(_BoundedPositions):
    """Select a range of entries.

    Args:
        start: The first ordinal.
        stop: The ordinal after the last.
    """

    start: int = number()
    stop: int = number(low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        count = self.stop - self.start
        if isinstance(count, int) and count < 1:
            raise MTIError(f"Span({self.start}, {self.stop}) is empty; stop must be greater than start")
        self._reserve_capacity(count)

    def select_slots(self, candidates: Candidates) -> SlotSelection:
        ordinals = self.start + candidates.ordinals[:, : self._get_selection_size(candidates)]
        is_selected = (ordinals < self.stop) & (ordinals < candidates.visible.shape[1])
        return SlotSelection(ordinals, is_selected & gather_slots(candidates.visible, ordinals))

    def get_ordinal_range(self, spans: Spans) -> tuple[int, int]:
        return self.start, self.stop


class Ordinals(Positions):
    """Select the listed entries. `Attack` wraps a list in it.

    Args:
        ordinals: Stored as a sorted array, padded to a power of two so that similar counts share a program.
    """

    ordinals: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        values = [
            validate_number("position", value, int) for value in collect_values("positions", self.ordinals)
        ]
        if not values:
            raise MTIError(
                f"positions={self.ordinals!r} selects nothing; list at least one ordinal, or use All()"
            )
        if any(isinstance(value, jax.core.Tracer) for value in values):
            self.set_fields(ordinals=jnp.unique(jnp.array(values), size=len(values), fill_value=MAX_INT32))
            return
        distinct = sorted(set(values))
        padding = [MAX_INT32] * ((1 << (len(distinct) - 1).bit_length()) - len(distinct))
        self.set_fields(ordinals=np.array(distinct + padding, np.int32))

    @property
    def max_slot_count(self) -> int:
        return self.ordinals.shape[-1]

    def select_slots(self, candidates: Candidates) -> SlotSelection:
        row_count, slot_count = candidates.visible.shape
        ordinals = jnp.tile(self.ordinals[None, :slot_count], (row_count, 1))
        is_selected = (ordinals < slot_count) & gather_slots(candidates.visible, ordinals)
        return SlotSelection(jnp.minimum(ordinals, slot_count - 1), is_selected)

    def get_ordinal_range(self, spans: Spans) -> tuple[int, int]:
        ordinals = self.list_ordinals()
        return min(ordinals, default=0), max(ordinals, default=-1) + 1

    def list_ordinals(self) -> list[int]:
        return [ordinal for ordinal in np.ravel(self.ordinals).tolist() if ordinal != MAX_INT32]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ordinals) and self.list_ordinals() == other.list_ordinals()

    def __hash__(self) -> int:
        return hash(tuple(self.list_ordinals()))

    def __repr__(self) -> str:
        return repr(self.ordinals if isinstance(self.ordinals, jax.core.Tracer) else self.list_ordinals())


def normalize_positions(positions: Any) -> Positions:
    """Return `positions` as a `Positions`. A list, a range or an array holds ordinals."""
    if isinstance(positions, Positions):
        return positions
    if not np.iterable(positions) or isinstance(positions, str | bytes | Mapping):
        raise MTIError(
            f"positions={positions!r} is not allowed; use a list of ordinals such as [0, 4], "
            "or a selector such as All() or Last(4)"
        )
    return Ordinals(positions)


class Named(Positions):
    """Select named spans of a conversation, an agent's episode or a task's prompt.

    A task's prompts have the spans "context", "question" and "system", where they have such parts.
    In `generate`, `score` and `sweep`, each image is a span called "image".

    Args:
        name: The name of the spans.
        index: Selects one of them, from 0: `Named("passage", 0)` is the best-ranked passage.
    """

    name: str
    index: int | None = number(default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.name, str):
            raise MTIError(f'name={self.name!r} is not allowed; use a span\'s name, such as "question"')

    @property
    def span_names(self) -> tuple[str, ...]:
        return (self.name,)

    def select_slots(self, candidates: Candidates) -> SlotSelection:
        if self.name not in candidates.spans:
            raise build_unknown_span_error(self.name, {})
        span_indices = gather_slots(candidates.spans[self.name], candidates.ordinals)
        is_selected = span_indices >= 0 if self.index is None else span_indices == self.index
        return SlotSelection(candidates.ordinals, is_selected & candidates.visible, is_whole=True)

    def get_ordinal_range(self, spans: Spans) -> tuple[int, int]:
        if self.name not in spans:
            raise build_unknown_span_error(self.name, spans)
        named_spans = spans[self.name]
        if isinstance(self.index, int) and self.index >= len(named_spans):
            raise MTIError(f"{self} is out of range; there are {len(named_spans)} such spans, counted from 0")
        return named_spans[0].start, named_spans[-1].stop
