"""What the CPU's attention kernels share: a loop over tiles of entries, and a softmax across them."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

State = TypeVar("State")


class EntryRange(NamedTuple):
    """The entries from `start` up to `stop`, which is exclusive. It is empty if `stop <= start`."""

    start: Int[Array, "*lead"]
    stop: Int[Array, "*lead"]


class OnlineSoftmax(NamedTuple):
    """Sums over the tiles so far, in which a score has the weight `exp(score - maximum)`."""

    weighted_values: Float[Array, "heads queries dim"]
    total_weight: Float[Array, "heads queries 1"]
    maximum: Float[Array, "heads queries 1"]

    @classmethod
    def create(cls, query: Float[Array, "heads queries key_dim"], value_dim: int) -> "OnlineSoftmax":
        zeros = jnp.zeros((*query.shape[:2], 1), jnp.float32)
        # A maximum of -inf would make `score - maximum` NaN for a masked score.
        lowest = jnp.full_like(zeros, jnp.finfo(jnp.float32).min)
        return cls(jnp.zeros((*query.shape[:2], value_dim), jnp.float32), zeros, lowest)

    def add_tile(
        self, scores: Float[Array, "heads queries entries"], aggregate_values: Callable[[Array], Array]
    ) -> "OnlineSoftmax":
        maximum = jnp.maximum(self.maximum, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - maximum), jnp.exp(self.maximum - maximum)
        return OnlineSoftmax(
            self.weighted_values * decay + aggregate_values(weights),
            self.total_weight * decay + weights.sum(-1, keepdims=True),
            maximum,
        )

    def normalize(self) -> tuple[Float[Array, "heads queries dim"], Float[Array, "heads queries 1"]]:
        """Return the output and the log normalizer."""
        divisor = jnp.where(self.total_weight == 0, 1, self.total_weight)
        return self.weighted_values / divisor, self.maximum + jnp.log(self.total_weight)


def find_entry_range(is_read: Bool[Array, "*lead rows entries"]) -> EntryRange:
    """Find the smallest range that contains the flagged entries of all rows."""
    entry_count = is_read.shape[-1]
    entries = jax.lax.broadcasted_iota(jnp.int32, is_read.shape, is_read.ndim - 1)
    start, stop = jax.lax.reduce(
        (jnp.where(is_read, entries, entry_count), jnp.where(is_read, entries + 1, 0)),
        (jnp.int32(entry_count), jnp.int32(0)),
        lambda left, right: (jnp.minimum(left[0], right[0]), jnp.maximum(left[1], right[1])),
        (is_read.ndim - 2, is_read.ndim - 1),
    )
    return EntryRange(start, stop)


def fold_entry_tiles(
    add_tile: Callable[[State, Array, Bool[Array, " tile"]], State],
    state: State,
    entry_range: EntryRange,
    tile_size: int,
    entry_count: int,
) -> State:
    """Apply `add_tile(state, offset, is_new)` to tiles that cover `entry_range`.

    A tile that would pass `entry_count` starts earlier instead, and `is_new` is false for the overlap.
    """
    if tile_size == entry_count:
        return add_tile(state, jnp.int32(0), jnp.ones(tile_size, bool))

    def advance(carry: tuple[Array, State]) -> tuple[Array, State]:
        start, state = carry
        offset = jnp.minimum(start, entry_count - tile_size)
        return start + tile_size, add_tile(state, offset, offset + jnp.arange(tile_size) >= start)

    return jax.lax.while_loop(lambda carry: carry[0] < entry_range.stop, advance, (entry_range.start, state))[
        1
    ]


def flatten_heads(entries: Float[Array, "batch kv_heads entries dim"]) -> Array:
    """Merge the first two axes, and view bfloat16 as integers for `load_vectors`.

    XLA would convert all of a bfloat16 array to float32 before a loop that slices it.
    """
    return jax.lax.collapse(entries.view(jnp.uint16) if entries.dtype == jnp.bfloat16 else entries, 0, 2)


def load_vectors(
    flattened: Array, first_head: Array | int, offset: Array | int, shape: tuple[int, int]
) -> Float[Array, "heads entries dim"]:
    """Slice `shape` (heads, entries) from a result of `flatten_heads`, as float32."""
    tile = slice_tile(flattened, (first_head, offset, 0), (*shape, flattened.shape[-1]))
    if tile.dtype == jnp.uint16:
        return (tile.astype(jnp.uint32) << 16).view(jnp.float32)
    return tile.astype(jnp.float32)


def slice_tile(array: Array, origin: tuple[Array | int, ...], shape: tuple[int, ...]) -> Array:
    indices = [jnp.asarray(index, jnp.int32) for index in origin]
    return jax.lax.dynamic_slice(array, indices, shape, allow_negative_indices=False)
