"""Cache quantization, as in inference servers."""

from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from mti_jax.compression.rounding import (
    FP8_DTYPES,
    MAX_LLOYD_MAX_BITS,
    GroupMask,
    Groups,
    rotate_vectors,
    round_fp8,
    round_lloyd_max,
    round_uniform,
)
from mti_jax.core.numerics import TARGETS, Vectors
from mti_jax.core.spec import number, static
from mti_jax.interventions.base import Intervention, Target, Traits
from mti_jax.interventions.context import CacheChange, Footprint, HookContext
from mti_models.cache.indexing import NO_EXPIRY, gather_vectors, scatter_vectors
from mti_models.cache.layer_cache import KeyValues, LayerCache
from mti_models.config import LayerConfig
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.ops.control_flow import reduce_any_unbatched

_DEFAULT_GROUP_SIZE = 32
_SCALE_BYTES = 4

EntryCounts = Int[Array, "batch"]  # a number of each row's oldest entries
SlotMask = Bool[Array, "batch slots"]
HeadMask = Bool[Array, "batch #kv_heads slots"]
Levels = Literal["uniform", "lloyd-max"]


class Quantize(Intervention):
    """Round each entry once, as it is stored or as it leaves the exact window. The cache keeps its dtype.

    The prompt is read exactly and then rounded; in `Quantize.serving`, it reads rounded entries too.
    Gradients pass straight through the rounding.

    Args:
        bits: Round to 2^bits levels, from 1 to 16 bits.
        fp8: "e4m3" or "e5m2" instead, with each group's largest magnitude scaled to the format's.
        scales: "token" groups channels of one vector, and "channel" groups one channel of successive tokens.
            "kivi" is "channel" for keys and "token" for values.
        group_size: By default the whole vector, or 32 tokens. Tokens stay exact until their group is full.
        window: The number of newest stored entries that stay exact.
        target: "keys", "values" or "both".
        levels: "uniform" levels span each group's minimum to its maximum. "lloyd-max" levels, of at most
            8 bits, are optimal for a normal distribution with mean 0 and the group's mean square.
        rotation: "hadamard" rotates each vector before it is rounded, and back afterwards. For a width that
            isn't a power of two, the matrix is a Kronecker product with the odd factor's Hartley matrix.
    """

    bits: int = number(default=8, low=1, high=16)
    fp8: str | None = static(default=None)
    scales: Literal["token", "channel", "kivi"] = "token"
    group_size: int | None = number(default=None, low=1, traced=False)
    window: int = number(default=0)
    target: Target = "both"
    levels: Levels = "uniform"
    rotation: Literal["hadamard"] | None = None

    local = True

    @property
    def traits(self) -> Traits:
        has_no_window = isinstance(self.window, int) and self.window == 0
        return Traits("storage", reads_attention=False, is_entrywise=self.scales == "token" and has_no_window)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_choice("fp8", (None, *FP8_DTYPES))
        if self.fp8 and isinstance(self.bits, int) and self.bits != 8:
            raise MTIError(f"bits={self.bits} and fp8={self.fp8!r} conflict; specify one of them")
        if self.fp8 and self.levels != "uniform":
            raise MTIError(f"levels={self.levels!r} and fp8={self.fp8!r} conflict; specify one of them")
        if self.levels == "lloyd-max" and isinstance(self.bits, int) and self.bits > MAX_LLOYD_MAX_BITS:
            raise MTIError(
                f"bits={self.bits} is not allowed with levels='lloyd-max'; use 1 to {MAX_LLOYD_MAX_BITS}, "
                "or levels='uniform'"
            )

    @classmethod
    def serving(cls, bits: int = 8, *, fp8: str | None = None, group_size: int | None = None) -> Self:
        """Every layer's keys and values are rounded on write, from the prompt's first token on.

        Each token reads the earlier entries rounded, and its own exactly. The prompt still takes one pass.
        """
        return cls(bits, fp8, group_size=group_size, during_prompt=True)

    @classmethod
    def kivi(
        cls, bits: int = 2, *, group_size: int | None = None, window: int = 32, layers: Any = None
    ) -> Self:
        """KIVI (arXiv:2402.02750): keys are grouped by channel and values by token.

        The authors' code has no exact window for keys, which it rounds once 32 have gathered. For that rule,
        list `Quantize(2, scales="channel", target="keys")` and
        `Quantize(2, group_size=32, window=32, target="values")`.

        Args:
            bits: Round to 2^bits uniform levels.
            group_size: The tokens in a group of keys, and the channels in a group of values. By default 32;
                for values, the largest divisor of the head's width up to 32.
            window: The number of newest stored entries that stay exact.
            layers: The layer indices. By default, all attention layers.

        Returns:
            A `Quantize` with `scales="kivi"`.

        Raises:
            MTIError: If a number is out of range.

        Examples:
            >>> mti.Quantize.kivi(2) == mti.Quantize(2, scales="kivi", window=32)
            True
        """
        return cls(bits, scales="kivi", group_size=group_size, window=window, layers=layers)

    @classmethod
    def rotated(cls, bits: int = 4, levels: Levels = "lloyd-max", **options: Any) -> Self:
        """Round after a Hadamard rotation, which spreads outlier channels over the whole vector.

        Keys are rotated after RoPE. Unlike TurboQuant, it has a fixed matrix and no residual sign bit.

        Args:
            bits: Round to 2^bits levels.
            levels: "lloyd-max" as in TurboQuant, or "uniform" as in QuaRot.
            **options: Other fields of `Quantize`, such as `target`, `window` and `layers`.

        Returns:
            A `Quantize` with `rotation="hadamard"`.

        Raises:
            MTIError: If a number is out of range, or `levels` is unknown.

        Examples:
            >>> mti.Quantize.rotated(3, "uniform") == mti.Quantize(3, rotation="hadamard")
            True
        """
        return cls(bits, levels=levels, rotation="hadamard", **options)

    def bind(self, lm: LanguageModel, steps: int) -> Self:
        bound = super().bind(lm, steps)
        for index, target in product(bound.layers, TARGETS[self.target]):
            dim = lm.config.layers[index].get_vector_dim(target)
            if dim % self._count_group_channels(target, dim):
                raise MTIError(
                    f"group_size={self.group_size} doesn't divide {lm.name}'s {dim} channels per head "
                    f"in the {target} of layer {index}"
                )
        return bound

    def footprint(self, target: str, config: LayerConfig, so_far: Footprint) -> Footprint:
        if target not in TARGETS[self.target]:
            return so_far
        dim = config.get_vector_dim(target)
        group_length = self._count_group_tokens(target)
        group_size = group_length * self._count_group_channels(target, dim)
        has_offset = not self.fp8 and self.levels == "uniform"
        bytes_per_value = self.bits / 8 + _SCALE_BYTES * (1 + has_offset) / group_size
        exact_count = so_far.written - (so_far.written - self.window).clip(0) // group_length * group_length
        return so_far.compress_vectors(bytes_per_value * dim, exact_count)

    def init(self, layer: LayerCache, recording: bool) -> SlotMask:
        """The state marks the entries that have left the exact window, which are each row's oldest."""
        return jnp.zeros(layer.until.shape, bool)

    def accept(self, state: SlotMask, change: CacheChange) -> SlotMask:
        if change.by.traits.edit_kind != "rebuild":
            return state
        for name in filter(change.replaces_field, TARGETS[self.target]):
            slots = change.after.slots
            state &= (
                slots < jnp.where(change.find_changed_vectors(name).any(1), slots, NO_EXPIRY).min(1)[:, None]
            )
        return state

    def edit(
        self, state: SlotMask, layer: LayerCache, site: HookContext
    ) -> tuple[SlotMask, LayerCache, None]:
        start = state.sum(1, dtype=jnp.int32)
        stop = jnp.where(site.started_mask, (site.feed.ordinals[:, 0] - self.window).clip(0), start)
        # A pass leaves entries unrounded that were read in it, and are hidden by now.
        rounds_hidden = self.during_prompt and self.scales == "token"
        visible = site.compute_head_mask(layer) | rounds_hidden
        quantized = {
            name: _quantize_range(self, name, getattr(layer, name), visible, start, stop)
            for name in TARGETS[self.target]
        }
        return layer.slots < stop[:, None], replace(layer, **quantized), None

    def preview_edit(self, state: SlotMask, entries: KeyValues) -> KeyValues:
        names = TARGETS[self.target]
        return entries._replace(
            **{name: self._quantize_groups(name, getattr(entries, name), ~state[:, None]) for name in names}
        )

    def _groups_by_channel(self, target: str) -> bool:
        return self.scales == "channel" or (self.scales == "kivi" and target == "keys")

    def _count_group_tokens(self, target: str) -> int:
        return (self.group_size or _DEFAULT_GROUP_SIZE) if self._groups_by_channel(target) else 1

    def _count_group_channels(self, target: str, dim: int) -> int:
        if self._groups_by_channel(target):
            return 1
        if self.scales == "kivi" and not self.group_size:
            return max(size for size in range(1, _DEFAULT_GROUP_SIZE + 1) if dim % size == 0)
        return self.group_size or dim

    def _quantize_groups(self, target: str, vectors: Vectors, visible: HeadMask) -> Vectors:
        """Round whole groups. Entries that aren't `visible` stay as they are, and don't affect the scales."""
        batch, heads, count, dim = vectors.shape
        tokens, channels = self._count_group_tokens(target), self._count_group_channels(target, dim)
        exact = jax.lax.stop_gradient(vectors)
        rotate = rotate_vectors if self.rotation else lambda vectors: vectors
        groups = rotate(exact.astype(jnp.float32))
        groups = groups.reshape(batch, heads, count // tokens, tokens, dim // channels, channels)
        # Either `tokens` or `channels` is 1, so a group lies along one axis.
        axis = 3 if self._groups_by_channel(target) else 5
        mask = visible.reshape(batch, -1, count // tokens, tokens, 1, 1)
        rounded = self._round_groups(groups.swapaxes(axis, 5), mask.swapaxes(axis, 5)).swapaxes(axis, 5)
        rounded = rotate(rounded.reshape(vectors.shape)).astype(vectors.dtype)
        return jnp.where(visible[..., None], rounded, exact) + (vectors - exact)

    def _round_groups(self, groups: Groups, mask: GroupMask) -> Groups:
        if self.fp8:
            return round_fp8(groups, mask, self.fp8)
        return (round_uniform if self.levels == "uniform" else round_lloyd_max)(groups, mask, self.bits)


@jax.jit(static_argnums=1)
def _quantize_range(
    quantize: Quantize,
    target: str,
    vectors: Vectors,
    visible: HeadMask,
    start: EntryCounts,
    stop: EntryCounts,
) -> Any:
    """Round the groups that are complete among the first `stop` entries, but not among the first `start`."""
    group_length, capacity = quantize._count_group_tokens(target), visible.shape[2]
    start, stop = (count // group_length * group_length for count in (start, stop))

    def quantize_slots(count: int, start: EntryCounts, vectors: Vectors) -> Vectors:
        slots = start[:, None] + jnp.arange(count)[None]
        rounded = quantize._quantize_groups(
            target, gather_vectors(vectors, slots), gather_vectors(visible[..., None], slots)[..., 0]
        )
        return scatter_vectors(vectors, jnp.where(slots < stop[:, None], slots, NO_EXPIRY), rounded)

    if group_length > capacity:
        return vectors
    # Only a prompt or a rebuild leaves more than one group to round.
    has_multiple_groups = reduce_any_unbatched(stop - start > group_length)
    quantize_all = partial(quantize_slots, capacity // group_length * group_length, start)
    vectors = jax.lax.cond(has_multiple_groups, quantize_all, lambda vectors: vectors, vectors)
    return quantize_slots(group_length, jnp.where(has_multiple_groups, stop, start), vectors)
