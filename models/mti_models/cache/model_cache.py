"""The states of all layers, with the tokens that they were computed from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from mti_models.cache.indexing import NO_EXPIRY, pad_axis, scatter_slots
from mti_models.cache.input_overrides import InputOverrides
from mti_models.cache.layer_cache import KeyValues, LayerCache
from mti_models.cache.recurrent_state import NO_ENTRIES_REASON
from mti_models.cache.token_batch import TokenBatch
from mti_models.cache.transformers_writer import convert_to_transformers
from mti_models.errors import MTIError
from mti_models.html_tables import render_html_table

if TYPE_CHECKING:
    from mti_models.language_model import LanguageModel

_pad_axis = jax.jit(pad_axis, static_argnums=(1, 2))
_CROSS_PREFIX = "cross_"

LayerArrays = dict[str, Float[Array, "batch ..."]]  # the float arrays that one layer stores, by name


def get_layer_arrays(layer: Any) -> LayerArrays:
    """Return one layer's part of `Cache.get_arrays`."""
    names = layer.recurrent_arrays if layer.config.is_recurrent else KeyValues._fields
    cross_arrays = get_layer_arrays(layer.cross) if layer.cross else {}
    return {name: getattr(layer, name) for name in names} | {
        _CROSS_PREFIX + name: array for name, array in cross_arrays.items()
    }


def replace_layer_arrays(arrays: Mapping[str, Any], layer: Any) -> Any:
    """Invert `get_layer_arrays`, for all or some of its names. Arrays are cast to the stored dtype."""
    stored = get_layer_arrays(layer)
    fields = {name: jnp.asarray(array, stored[name].dtype) for name, array in arrays.items()}
    if cross_names := [name for name in fields if name.startswith(_CROSS_PREFIX)]:
        cross_fields = {name.removeprefix(_CROSS_PREFIX): fields.pop(name) for name in cross_names}
        layer = replace(layer, cross=replace(layer.cross, **cross_fields))
    return replace(layer, **fields)


class EncoderOutput(NamedTuple):
    """An encoder's output, from which the cross-attention entries can be rebuilt."""

    hidden: Float[Array, "batch tokens hidden"]
    token_mask: Bool[Array, "batch tokens"]


class Cache(struct.PyTreeNode):
    """Every layer's keys and values for a batch of rows, with the tokens that they came from."""

    layers: tuple[LayerCache, ...]  # a recurrent layer has a `RecurrentState` instead
    tokens: Int[Array, "batch slots"]
    length: Int[Array, "batch"]  # the entry count, and so the next token's ordinal
    long_rope: Bool[Array, "batch"]  # the rows that use longrope's long frequencies
    soft: InputOverrides | None = None  # of the stored tokens, and of any that are known to follow
    source: EncoderOutput | None = None

    @staticmethod
    def from_transformers(
        lm: "LanguageModel", cache: Any, tokens: Any, attention_mask: Any = None
    ) -> "Cache":
        """Copy a transformers `DynamicCache` or `StaticCache`.

        Entries that a sliding window dropped are recomputed from `tokens`, since a repair reads them.

        Args:
            lm: The decoder whose checkpoint filled `cache`, from text.
            cache: The transformers cache. It isn't modified.
            tokens: Each row's token ids, as lists without padding or as a tensor. The sequences that
                transformers' `generate` returns have one token more than its cache; that token is then read.
            attention_mask: The mask of a padded tensor. After `generate`, that of the prompts suffices.

        Returns:
            A cache of all of `tokens`, in the dtype of `lm`, with at least 32 free slots.

        Raises:
            MTIError: If `cache` is quantized or doesn't match `lm` or `tokens`, or its padding is ambiguous
                or has changed its entries.
        """
        from mti_models.from_transformers import convert_from_transformers  # which imports this module

        return convert_from_transformers(lm, cache, tokens, attention_mask)

    def to_transformers(self) -> Any:
        """Copy this cache for transformers.

        Returns:
            A `DynamicCache` on the CPU. Shorter rows are padded on the left: give transformers' `generate`
            the attention mask, and a forward pass also `position_ids` that skip the padding.

        Raises:
            MTIError: If an entry is hidden or evicted, images shift the positions, or the cache is an
                encoder-decoder's.
        """
        return convert_to_transformers(self)

    @property
    def capacity(self) -> int:
        return self.tokens.shape[-1]

    @property
    def ordinals(self) -> Int[Array, "batch slots"]:
        """Each slot's ordinal, or -1 while it is empty."""
        slots = jnp.arange(self.capacity)[None]
        return jnp.where(slots < self.length[:, None], slots, -1)

    @property
    def positions(self) -> Int[Array, "batch slots *axes"]:
        """For RoPE or the position table. After an image, Qwen3-VL's have three axes."""
        return self.build_token_batch(self.capacity, self.length, jnp.zeros_like(self.length)).positions

    def build_token_batch(
        self, width: int, token_counts: Int[Array, "batch"], starts: Int[Array, "batch"] | None = None
    ) -> TokenBatch:
        """Describe `width` tokens per row from the ordinals `starts`, by default the next ones."""
        offsets = jnp.arange(width, dtype=jnp.int32)[None]
        ordinals = (self.length if starts is None else starts)[:, None] + offsets
        return TokenBatch.build(ordinals, offsets < token_counts[:, None], self.long_rope, self.soft)

    def drop_layers(self) -> Self:
        """Return the rest, so that a compiled function of it serves a model of any depth."""
        return replace(self, layers=(), source=None)

    def grow_capacity(self, capacity: int) -> Self:
        """Return a cache of `capacity` slots, whose layers share no buffer with these."""
        layers = tuple(layer.grow_capacity(capacity) for layer in self.layers)
        return replace(self, layers=layers, tokens=_pad_axis(self.tokens, 1, capacity))

    def append_tokens(self, token_batch: TokenBatch, tokens: Int[Array, "batch tokens"]) -> Self:
        """Record the tokens of a pass, from which its entries can be rebuilt."""
        all_tokens = scatter_slots(self.tokens, token_batch.slots, tokens)
        return replace(self, tokens=all_tokens, length=self.length + token_batch.token_counts)

    def get_arrays(self) -> list[LayerArrays]:
        """Return the stored float arrays, as a pytree that `jax.grad` accepts.

        Returns:
            A dictionary for each layer: "keys" and "values", with "cross_keys" and "cross_values" in an
            encoder-decoder, or a recurrent layer's "state" and "convolution_tail".
        """
        return [get_layer_arrays(layer) for layer in self.layers]

    def replace_arrays(self, arrays: Sequence[Mapping[str, Any]]) -> Self:
        """Put back what `get_arrays` returned, with other numbers.

        Args:
            arrays: A dictionary for each layer. An array that it omits is kept.

        Returns:
            A new cache that stores `arrays`, in this cache's dtypes.

        Raises:
            MTIError: If the layer count, a name or a shape differs from those of `get_arrays`.
        """
        is_list = isinstance(arrays, Sequence) and all(isinstance(item, Mapping) for item in arrays)
        if not is_list or len(arrays) != len(self.layers):
            raise MTIError(
                f"arrays must be a list of {len(self.layers)} dictionaries, one for each layer, as "
                f"get_arrays returns; got {arrays!r:.80}"
            )
        for index, (given, stored) in enumerate(zip(arrays, self.get_arrays(), strict=True)):
            shapes = {name: array.shape for name, array in stored.items()}
            for name, array in given.items():
                if np.shape(array) != shapes.get(name):
                    raise MTIError(
                        f"arrays[{index}][{name!r}] has the shape {np.shape(array)}, but layer {index} "
                        f"stores {shapes}"
                    )
        return replace(self, layers=tuple(map(replace_layer_arrays, arrays, self.layers)))

    def hidden(self, start: ArrayLike, stop: ArrayLike, layers: Iterable[int] | None = None) -> Self:
        """Hide the ordinals [start, stop) from all later queries. Their influence on other entries remains.

        Args:
            start: The first ordinal, for all rows or per row.
            stop: The ordinal after the last, for all rows or per row.
            layers: The layer indices. By default, all.

        Returns:
            A new cache with the same entries and positions.

        Raises:
            MTIError: If a layer index is out of range, or that of a recurrent layer.
        """
        ordinals = self.ordinals
        in_span = (ordinals >= jnp.reshape(start, (-1, 1))) & (ordinals < jnp.reshape(stop, (-1, 1)))
        until = jnp.where(in_span, self.length[:, None], NO_EXPIRY)
        updated = list(self.layers)
        for index in range(len(updated)) if layers is None else layers:
            if index not in range(len(updated)):
                raise MTIError(
                    f"layer {index} is out of range; this cache has layers 0 to {len(updated) - 1}"
                )
            if updated[index].config.is_recurrent:
                raise MTIError(
                    f"can't hide a span in layer {index}: {NO_ENTRIES_REASON}; prefill the text without it, "
                    "use Conversation.remove, or list only attention layers as layers="
                )
            updated[index] = replace(updated[index], until=jnp.minimum(updated[index].until, until))
        return replace(self, layers=tuple(updated))

    def __repr__(self) -> str:
        keys = next((layer.keys for layer in self.layers if hasattr(layer, "keys")), None)
        shape = getattr(keys, "shape", keys)  # JAX also fills pytrees with placeholders
        return f"Cache({len(self.layers)} layers, keys of shape {shape}, length={self.length})"

    def _repr_html_(self) -> str:
        def describe_layer(layer: LayerCache) -> dict[str, Any]:
            visible = np.asarray(layer.visible(self.length[:, None]))[:, 0]
            row = {"visible state rows" if layer.config.is_recurrent else "visible entries": visible.sum()}
            if layer.head_until is not None:
                row["per KV head"] = np.asarray(layer.compute_head_mask(self.length[:, None])).mean(1).sum()
            for name in layer.attackable_arrays:
                norms = np.linalg.norm(np.asarray(getattr(layer, name), np.float64), axis=-1)
                row[f"mean norm of {name}"] = norms.mean(1)[visible].sum() / max(1, visible.sum())
            return row

        return render_html_table(f"{self}. A row for each layer:", map(describe_layer, self.layers))
