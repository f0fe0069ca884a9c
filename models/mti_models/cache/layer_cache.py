"""One attention layer's entries, and which queries read them.

Each row fills its slots from the left and never moves an entry, so slot i holds the token whose ordinal
(the count of tokens before it) is i. Padding is never stored.
"""

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from mti_models.cache.indexing import NO_EXPIRY, gather_slots, pad_axis, scatter_slots, scatter_vectors
from mti_models.cache.recorded_queries import RecordedQueries
from mti_models.cache.token_batch import TokenBatch
from mti_models.config import LayerConfig
from mti_models.ops.attention_step import StepOperands
from mti_models.ops.attention_types import AttentionSource, PerHead, Sinks
from mti_models.ops.backend import get_backend
from mti_models.ops.fused_attention import run_fused_step
from mti_models.sharding import DeviceMesh

Ordinals = Int[Array, "#batch entries"]


class LayerState(Protocol):
    """What a token mixer keeps between passes: a pytree whose arrays have the batch as their first axis."""

    attackable_arrays: ClassVar[tuple[str, ...]]  # field names; the index of each addresses its random draws

    def grow_capacity(self, capacity: int) -> Self:
        """Return a copy that can hold `capacity` tokens."""

    def count_row_bytes(self, capacity: int) -> int:
        """Return the size of one row at that capacity."""


class KeyValues(NamedTuple):
    """The keys and values of some tokens, as a cache stores them."""

    keys: Float[Array, "batch kv_heads tokens key_dim"]
    values: Float[Array, "batch kv_heads tokens value_dim"]


class LayerCache(struct.PyTreeNode):
    """The `LayerState` of attention.

    Latent attention has one KV head: `keys` holds the latents and `values` the RoPE keys, as in transformers.
    """

    keys: Float[Array, "batch kv_heads slots key_dim"]  # after RoPE and any key norm
    values: Float[Array, "batch kv_heads slots value_dim"]
    until: Int[Array, "batch slots"]  # queries from this ordinal on no longer read the slot
    attention: Float[Array, "batch slots"]  # the newest query's weights, averaged over heads
    config: LayerConfig = struct.field(pytree_node=False)
    cross: "LayerCache | None" = None  # the entries of the encoder's output, in an encoder-decoder
    # The first slots, stored once if all rows agree on them. `keys` and `values` then hold the rest.
    # Only a conversation sets this, and never in a layer that an intervention or a user sees.
    shared_prefix: KeyValues | None = None
    # As `until`, for each KV head. A head reads a slot only while both allow it.
    head_until: Int[Array, "batch kv_heads slots"] | None = None
    queries: RecordedQueries | None = None

    attackable_arrays: ClassVar[tuple[str, ...]] = KeyValues._fields

    @classmethod
    def from_entries(
        cls, config: LayerConfig, entries: KeyValues, token_mask: Bool[Array, "#batch tokens"]
    ) -> Self:
        """Store a whole sequence: an encoder's entries, or those that cross-attention reads."""
        token_mask = jnp.broadcast_to(token_mask, (len(entries.keys), token_mask.shape[1]))
        until = jnp.where(token_mask, jnp.int32(NO_EXPIRY), 0)
        return cls(*entries, until, jnp.zeros(token_mask.shape, jnp.float32), config)

    @classmethod
    def create_empty(cls, config: LayerConfig, batch_size: int, dtype: DTypeLike) -> Self:
        """Create a layer without slots, from NumPy arrays, since `jnp.zeros` compiles for each shape."""
        shapes = [(batch_size, config.kv_heads, 0, config.get_vector_dim(name)) for name in KeyValues._fields]
        keys, values = jax.device_put([np.zeros(shape, dtype) for shape in shapes])
        until = jax.device_put(np.zeros((batch_size, 0), np.int32))
        attention = jax.device_put(np.zeros((batch_size, 0), np.float32))
        return cls(keys, values, until, attention, config)

    @property
    def capacity(self) -> int:
        return self.until.shape[-1]

    @property
    def prefix_length(self) -> int:
        return self.capacity - self.keys.shape[-2]

    @property
    def slots(self) -> Int[Array, "1 slots"]:
        return jnp.arange(self.capacity, dtype=jnp.int32)[None]

    def count_row_bytes(self, capacity: int) -> int:
        channel_count = self.config.kv_heads * sum(map(self.config.get_vector_dim, KeyValues._fields))
        vector_bytes = channel_count * self.keys.dtype.itemsize
        until_bytes = self.until.dtype.itemsize * (1 if self.head_until is None else 1 + self.config.kv_heads)
        query_bytes = 0 if self.queries is None else self.queries.count_row_bytes(capacity)
        return capacity * (vector_bytes + until_bytes + self.attention.dtype.itemsize) + query_bytes

    def allocate_head_until(self) -> Self:
        """Return a layer that can evict per KV head. It keeps any `head_until` that this one has."""
        if self.head_until is not None:
            return self
        shape = len(self.until), self.config.kv_heads, self.capacity
        return replace(self, head_until=jax.device_put(np.full(shape, NO_EXPIRY, np.int32)))

    def allocate_queries(self, count: int | None) -> Self:
        """Return a layer that records the queries of the newest `count` tokens written to it; None means all.

        It keeps any record of that size. A `count` of 0 drops the record.
        """
        if count == 0:
            return replace(self, queries=None)
        if self.queries is not None and self.queries.limit == count:
            return self
        config, batch_size, size = self.config, len(self.until), count or self.capacity
        dim = config.head_dim + (config.get_vector_dim("values") if config.is_latent else 0)
        vectors: Any = np.zeros((batch_size, config.heads, size, dim), self.keys.dtype)
        sinks: Any = np.zeros((batch_size, config.heads), np.float32) if config.has_sinks else None
        vectors, ordinals, sinks = jax.device_put((vectors, np.full((batch_size, size), -1, np.int32), sinks))
        return replace(self, queries=RecordedQueries(vectors, ordinals, sinks, count))

    def select_kind(self, cache_kind: str) -> "LayerCache":
        """Return the "self" or the "cross" entries."""
        return self.cross if cache_kind == "cross" and self.cross else self

    def replace_kind(self, entries: "LayerCache") -> "LayerCache":
        """Put back what `select_kind` returned."""
        return entries if entries.config == self.config else replace(self, cross=entries)

    @jax.jit(static_argnames="capacity")
    def grow_capacity(self, capacity: int) -> Self:
        return replace(
            self,
            keys=pad_axis(self.keys, 2, capacity - self.prefix_length),
            values=pad_axis(self.values, 2, capacity - self.prefix_length),
            until=pad_axis(self.until, 1, capacity, NO_EXPIRY),
            attention=pad_axis(self.attention, 1, capacity),
            head_until=None if self.head_until is None else pad_axis(self.head_until, 2, capacity, NO_EXPIRY),
            queries=self.queries and self.queries.grow_capacity(capacity),
        )

    def share_prefix(self, length: int) -> Self:
        """Store the first `length` slots once, with the first row's entries."""
        prefix = KeyValues(self.keys[:1, :, :length], self.values[:1, :, :length])
        keys, values = self.keys[:, :, length:], self.values[:, :, length:]
        return replace(self, keys=keys, values=values, shared_prefix=prefix)

    @jax.jit
    def unshare_prefix(self) -> Self:
        if self.shared_prefix is None:
            return self
        keys, values = (
            jnp.concatenate([jnp.repeat(prefix, len(suffix), axis=0), suffix], axis=2)
            for prefix, suffix in zip(self.shared_prefix, (self.keys, self.values), strict=True)
        )
        return replace(self, keys=keys, values=values, shared_prefix=None)

    def write_entries(self, token_batch: TokenBatch, entries: KeyValues) -> Self:
        slots, shard_heads = token_batch.slots - self.prefix_length, DeviceMesh.of(entries.keys).shard_heads
        return replace(
            self,
            keys=shard_heads(scatter_vectors(self.keys, slots, entries.keys)),
            values=shard_heads(scatter_vectors(self.values, slots, entries.values)),
        )

    def write_and_attend(
        self, token_batch: TokenBatch, entries: KeyValues, query: PerHead
    ) -> tuple[PerHead, Self] | None:
        """Write one token per row and attend with its `query` in one kernel, or return None without one."""
        if query.shape[2] > 1 or self.shared_prefix is not None or DeviceMesh.of(query) != DeviceMesh():
            return None
        if self.config.is_latent:  # a kernel reads the arrays as they are stored
            return None
        stop = self._limit_to_window(self.slots, self.until)
        query, ordinals, slots = query * self.config.scale, token_batch.ordinals, token_batch.slots
        step = StepOperands(query, self.keys, self.values, *entries, ordinals, slots, stop)
        if self.head_until is not None:
            step = step.fold_head_stops(self.head_until)
        if (kernel := get_backend().select_step_kernel(step.query, step.keys, step.values)) is None:
            return None
        output, keys, values = run_fused_step(kernel, step)
        keys, values = keys.reshape(self.keys.shape), values.reshape(self.values.shape)
        return output.reshape(*query.shape[:3], -1), replace(self, keys=keys, values=values)

    def evict_slots(self, slot_mask: Bool[Array, "batch slots"], token_batch: TokenBatch) -> Self:
        """Mask visible entries from the first token of `token_batch` and from all later ones."""
        return replace(self, until=jnp.where(slot_mask, token_batch.ordinals[:, :1], self.until))

    def evict_head_slots(
        self, head_mask: Bool[Array, "batch kv_heads slots"], token_batch: TokenBatch
    ) -> Self:
        """As `evict_slots`, for each KV head. An entry's `until` is set once all heads have dropped it."""
        assert self.head_until is not None, "call allocate_head_until first"
        ordinals = token_batch.ordinals[:, :1, None]
        head_until = jnp.where(head_mask, jnp.minimum(self.head_until, ordinals), self.head_until)
        until = jnp.where(head_mask.any(1), jnp.minimum(self.until, head_until.max(1)), self.until)
        return replace(self, until=until, head_until=head_until)

    def record_queries(self, token_batch: TokenBatch, query: PerHead, sinks: Sinks | None = None) -> Self:
        """Store the tokens' queries and the mixer's `sinks`, if `allocate_queries` was called."""
        return replace(self, queries=self.queries and self.queries.write_queries(token_batch, query, sinks))

    def record_attention(self, token_batch: TokenBatch, weights: Float[Array, "batch heads slots"]) -> Self:
        """Store the newest query's weights, in the rows that have a token."""
        attention = jnp.where(token_batch.token_mask[:, :1], weights.mean(1), self.attention)
        return replace(self, attention=attention)

    def visible(self, ordinals: Int[Array, "batch queries"]) -> Bool[Array, "batch queries slots"]:
        """Return which entries, of those stored before the first query, each query reads."""
        return ordinals[:, :, None] < self._compute_stops(ordinals[:, :1])[:, None]

    def compute_head_mask(self, ordinals: Int[Array, "batch 1"]) -> Bool[Array, "batch kv_heads slots"]:
        """Return which of the stored entries each KV head reads for one query. `visible` is their union."""
        if self.head_until is None:
            return jnp.repeat(self.visible(ordinals), self.config.kv_heads, axis=1)
        return self.visible(ordinals) & (ordinals[:, :, None] < self.head_until)

    def get_attention_operands(self, entries: KeyValues | None = None) -> KeyValues:
        """Return what attention scores and what it averages, for `entries` or else for the stored arrays."""
        keys, values = entries or (self.keys, self.values)
        if self.config.is_latent:
            return KeyValues(jnp.concatenate([keys, values], axis=-1), keys)
        return KeyValues(keys, values)

    def get_stored_sources(self, token_batch: TokenBatch) -> list[AttentionSource]:
        """Return the entries that precede `token_batch`."""
        stops = self._compute_stops(token_batch.ordinals[:, :1])
        return self._split_sources(jnp.zeros_like(stops), stops)

    def get_new_source(self, token_batch: TokenBatch, entries: KeyValues) -> AttentionSource:
        """Return the unwritten `entries` of `token_batch`."""
        return AttentionSource(
            *self.get_attention_operands(entries), *self._compute_new_intervals(token_batch)
        )

    def get_written_sources(self, token_batch: TokenBatch) -> list[AttentionSource]:
        """Return the entries up to the end of `token_batch`, once they are written."""
        first = token_batch.ordinals[:, :1]
        last = jnp.where(token_batch.token_mask, token_batch.ordinals, -1).max(1, keepdims=True)
        is_new = (first <= self.slots) & (self.slots <= last)  # with any stored entries between them
        starts = jnp.broadcast_to(self.slots, self.until.shape)
        written_stops = jnp.maximum(self._limit_to_window(self.slots, self.until), starts + 1)
        stops = jnp.where(is_new, written_stops, self._compute_stops(first))
        if token_batch.image_starts is not None:
            new_starts, new_stops = self._compute_new_intervals(token_batch)
            starts = scatter_slots(starts, token_batch.slots, new_starts)
            stops = scatter_slots(stops, token_batch.slots, new_stops)
        return self._split_sources(starts, stops)

    def _compute_stops(self, first_ordinal: Int[Array, "batch 1"]) -> Int[Array, "batch slots"]:
        if not self.config.causal:
            return self.until
        return jnp.where(self.slots < first_ordinal, self._limit_to_window(self.slots, self.until), 0)

    def _limit_to_window(self, ordinals: Ordinals, until: Ordinals) -> Ordinals:
        return until if self.config.window is None else jnp.minimum(until, ordinals + self.config.window)

    def _compute_new_intervals(self, token_batch: TokenBatch) -> tuple[Ordinals, Ordinals]:
        """Return the `start` and `stop` of each token's entry. A token always reads its own."""
        ordinals, until, image_starts = token_batch.ordinals, token_batch.until, token_batch.image_starts
        if until is None:
            until = gather_slots(pad_axis(self.until, 1, self.capacity + 1, NO_EXPIRY), ordinals)
        starts, stops = ordinals, self._limit_to_window(ordinals, until)
        if image_starts is not None:
            # The tokens of an image read each other in both directions, whatever the window.
            is_last = jnp.diff(image_starts, append=jnp.full_like(image_starts[:, :1], NO_EXPIRY)) != 0
            image_stops = jax.lax.cummin(jnp.where(is_last, ordinals + 1, NO_EXPIRY), axis=1, reverse=True)
            starts = jnp.where(until > image_starts, image_starts, ordinals)
            stops = jnp.maximum(stops, jnp.minimum(until, image_stops))
        return starts, jnp.where(token_batch.token_mask, jnp.maximum(stops, ordinals + 1), 0)

    def _split_sources(self, starts: Ordinals, stops: Ordinals) -> list[AttentionSource]:
        def build_source(entries: KeyValues | None, slots: slice) -> AttentionSource:
            source = AttentionSource(*self.get_attention_operands(entries), starts[:, slots], stops[:, slots])
            if self.head_until is None:
                return source
            # A token always reads its own entry.
            return source._replace(head_stop=jnp.maximum(self.head_until, self.slots[None] + 1)[:, :, slots])

        suffix = build_source(None, slice(self.prefix_length, None))
        if self.shared_prefix is None:
            return [suffix]
        return [build_source(self.shared_prefix, slice(self.prefix_length)), suffix]
