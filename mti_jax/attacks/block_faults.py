"""Corruptions that simulate the faults of a paged cache: zeroed, stale, swapped and foreign blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, replace
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Key

from mti_jax.attacks.corruptions import Corruption
from mti_jax.attacks.donors import Donors
from mti_jax.attacks.positions import Candidates, SlotSelection
from mti_jax.attacks.selection import Selection
from mti_jax.core.numerics import Vectors
from mti_jax.core.prng import fold_in_indices, sample_uniform
from mti_jax.core.spec import MAX_INT32, normalize_indices, number
from mti_models.cache.indexing import NO_EXPIRY, gather_slots, gather_vectors, scatter_slots
from mti_models.cache.recurrent_state import NO_ENTRIES_REASON
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.ops.control_flow import contains_tracer

RowKeys = Key[Array, "batch"]
SlotMask = Bool[Array, "batch slots"]
Indices = Int[Array, "batch slots"]

_NO_BLOCK = -1


class _BlockFault(Corruption):
    """Overwrites the entries of faulty blocks. Block `b` has the ordinals from `b * block_size` on.

    Whether a block is faulty depends on the seed, the attack, the example and `b`, but not on the step or the
    layer. So a partial block keeps its fault as it grows, and all layers share one block table.
    """

    rate: float = number(default=1.0, high=1)
    _: KW_ONLY
    blocks: Any = None
    block_size: int = number(default=16, low=1)

    needs_example_key: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        blocks = normalize_indices("block", self.blocks)
        if blocks is not None and not contains_tracer(blocks):
            blocks = tuple(sorted(set(blocks)))
        self.set_fields(blocks=blocks)

    def iterate_number_paths(self) -> Iterator[tuple[str, ...]]:
        yield from super().iterate_number_paths()
        yield ("blocks",)  # a sweep sets it to one index

    @property
    def attack_defaults(self) -> dict[str, Any]:
        return {"target": "both", "mode": "once"}

    def check_target(self, lm: LanguageModel, target: str) -> None:
        if target == "state":
            raise MTIError(
                f'target="state" is not allowed with {type(self).__name__}: {NO_ENTRIES_REASON}; '
                'use "keys", "values" or "both"'
            )

    def bind(self, lm: LanguageModel) -> Self:
        raise MTIError(
            f"{type(self).__name__} acts on blocks of a cache, and can't corrupt weights; use it in an Attack"
        )

    def bind_layers(self, lm: LanguageModel, layers: Sequence[int]) -> Self:
        return self

    def check_ranges(self, starts: np.ndarray, stops: np.ndarray) -> None:
        if contains_tracer(self):
            return
        first, last = self._get_first_block(), self.blocks[-1] if self.blocks else MAX_INT32
        first_blocks, last_blocks = starts // self.block_size, (stops - 1) // self.block_size
        if not ((starts < stops) & (first_blocks <= last) & (last_blocks >= first)).any():
            required = f"blocks={list(self.blocks)}" if self.blocks else f"block {first} or a later one"
            raise MTIError(
                f"the attack is never read: {type(self).__name__} needs {required}, but with block_size="
                f"{self.block_size} it finds only blocks {first_blocks.min()} to {last_blocks.max()}; "
                "change blocks= or block_size=, or give more text"
            )

    def _get_first_block(self) -> int:
        """Return the lowest block that must have an entry for the fault to change anything."""
        return self.blocks[0] if self.blocks else 0

    def restrict_slots(self, slots: SlotSelection, candidates: Candidates) -> SlotSelection:
        """The result lists every slot, so that `apply` can read a source outside the attack's positions."""
        mask = slots.mask
        if not slots.is_whole:
            ordinals = jnp.where(mask, slots.ordinals, NO_EXPIRY)
            mask = scatter_slots(jnp.zeros_like(candidates.visible), ordinals, mask)
        return SlotSelection(
            candidates.ordinals, mask & self._select_entries(mask, candidates), is_whole=True
        )

    def _select_entries(self, position_mask: SlotMask, candidates: Candidates) -> SlotMask:
        return self._is_faulty(candidates.ordinals // self.block_size, candidates.example_key)

    def _is_faulty(self, block_indices: Indices, example_key: RowKeys | None) -> SlotMask:
        assert example_key is not None
        is_drawn = sample_uniform(fold_in_indices(example_key[:, None], block_indices)) < self.rate
        return is_drawn if self.blocks is None else is_drawn & jnp.isin(block_indices, jnp.array(self.blocks))


class ZeroedBlocks(_BlockFault):
    """Zero whole blocks of entries, as when a server clears a block that is still in use.

    Block `b` has the ordinals from `b * block_size` on. An example has the same faulty blocks in all layers
    and steps. With any block fault, an `Attack` has the defaults `target="both"` and `mode="once"`, so each
    entry is overwritten once, at the first step that can read it.

    Args:
        rate: The probability that a block is faulty.
        blocks: The indices of the blocks that can be faulty, from 0. By default, all.
        block_size: The number of tokens in a block.

    Raises:
        MTIError: If an argument is invalid. From a call, if no example reaches any of `blocks`, or with
            `target="state"`.

    Examples:
        >>> cache = mti.prefill(lm, [[464, 26450, 1364]], capacity=8)
        >>> fault = mti.Attack(mti.ZeroedBlocks(blocks=[0], block_size=2), layers=[3])
        >>> mti.corrupt(lm, cache, fault).layers[3].values[0, 0, :3].any(-1).tolist()
        [False, False, True]
    """

    def apply(self, selection: Selection) -> Vectors:
        return jnp.zeros_like(selection.stored)


class _CopiedBlocks(_BlockFault):
    """Each entry of a faulty block gets the entry at the same offset in another block of its row."""

    def _find_source_blocks(self, ordinals: Indices, example_key: RowKeys | None) -> Indices:
        """Return the block that each of a layer's slots copies from, or `_NO_BLOCK`."""
        raise NotImplementedError

    def _find_sources(self, ordinals: Indices, example_key: RowKeys | None) -> Indices:
        """Return the ordinal that each slot copies from, or a negative number."""
        return self._find_source_blocks(ordinals, example_key) * self.block_size + ordinals % self.block_size

    def _has_source(self, source_mask: SlotMask, candidates: Candidates) -> SlotMask:
        sources = self._find_sources(candidates.ordinals, candidates.example_key)
        return (sources >= 0) & (sources < sources.shape[1]) & gather_slots(source_mask, sources)

    def apply(self, selection: Selection) -> Vectors:
        sources = self._find_sources(selection.ordinals, selection.example_key)
        return gather_vectors(selection.stored, jnp.clip(sources, 0, sources.shape[1] - 1))


class StaleBlocks(_CopiedBlocks):
    """Replace blocks with earlier blocks of the same row, as when a recycled block is never overwritten.

    Faulty block `b` gets what block `b - age` holds before the firing, with that block's RoPE positions.
    An entry is left unchanged if the step can't read its source, so the first `age` blocks never change.
    For the entries of a previous request, or of an earlier version of the text, use `ForeignBlocks`.

    Args:
        rate: The probability that a block is faulty, as in `ZeroedBlocks`.
        blocks: The indices of the blocks that can be faulty, from `age`. By default, all.
        block_size: The number of tokens in a block.
        age: The distance to the source, in blocks.

    Raises:
        MTIError: As `ZeroedBlocks` does, or if one of `blocks` is less than `age`.

    Examples:
        >>> cache = mti.prefill(lm, [[464, 26450, 1364]], capacity=8)
        >>> stale = mti.corrupt(lm, cache, mti.Attack(mti.StaleBlocks(block_size=2), layers=[3]))
        >>> bool((stale.layers[3].keys[:, :, 2] == cache.layers[3].keys[:, :, 0]).all())
        True
    """

    _: KW_ONLY
    age: int = number(default=1, low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.blocks and not contains_tracer((self.blocks, self.age)) and self.blocks[0] < self.age:
            raise MTIError(
                f"blocks={list(self.blocks)} is not allowed with age={self.age}: block {self.blocks[0]} has "
                f"no source; use indices of at least {self.age}"
            )

    def _get_first_block(self) -> int:
        return self.blocks[0] if self.blocks else self.age

    def _select_entries(self, position_mask: SlotMask, candidates: Candidates) -> SlotMask:
        return self._has_source(candidates.visible, candidates)

    def _find_source_blocks(self, ordinals: Indices, example_key: RowKeys | None) -> Indices:
        block_indices = ordinals // self.block_size
        has_source = self._is_faulty(block_indices, example_key) & (block_indices >= self.age)
        return jnp.where(has_source, block_indices - self.age, _NO_BLOCK)


class SwappedBlocks(_CopiedBlocks):
    """Exchange blocks within a row, as when two entries of a block table are swapped.

    The faulty blocks are paired in ascending order: the first with the second, and so on. Two entries are
    exchanged once both are selected, so a partial block exchanges only the offsets that it has.

    Keys hold their position, and attention ignores the order of its entries. So swapping keys and values
    together changes the output only where a mask or a bias depends on the slot, as a sliding window does.
    `target="values"` separates them from their keys.

    Args:
        rate: The probability that a block is faulty, as in `ZeroedBlocks`.
        blocks: The indices of the blocks that can be faulty: an even number of them. By default, all.
        block_size: The number of tokens in a block.

    Raises:
        MTIError: As `ZeroedBlocks` does, or if `blocks` has an odd number of distinct indices.

    Examples:
        >>> cache = mti.prefill(lm, [[464, 26450, 1364]], capacity=8)
        >>> swap = mti.Attack(mti.SwappedBlocks(blocks=[0, 2], block_size=1), layers=[3])
        >>> keys = mti.corrupt(lm, cache, swap).layers[3].keys
        >>> bool((keys[:, :, :3] == cache.layers[3].keys[:, :, 2::-1]).all())
        True
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.blocks and len(self.blocks) % 2:
            raise MTIError(
                f"blocks={list(self.blocks)} is not allowed; a swap needs an even number of distinct "
                "indices, such as [1, 3]"
            )

    def _get_first_block(self) -> int:
        return self.blocks[1] if self.blocks else 1

    def _select_entries(self, position_mask: SlotMask, candidates: Candidates) -> SlotMask:
        return self._has_source(position_mask, candidates)

    def _find_source_blocks(self, ordinals: Indices, example_key: RowKeys | None) -> Indices:
        # `block_size` is traced, so these arrays have an element for each slot: the most blocks there can be.
        block_indices, slot_count = ordinals, ordinals.shape[1]
        is_allocated = block_indices <= (slot_count - 1) // self.block_size
        is_faulty = is_allocated & self._is_faulty(block_indices, example_key)
        ranks = jnp.cumsum(is_faulty, axis=1) - 1
        blocks_by_rank = scatter_slots(
            jnp.full((len(ordinals), slot_count + 1), _NO_BLOCK, ordinals.dtype),
            jnp.where(is_faulty, ranks, NO_EXPIRY),
            block_indices,
        )
        partners = jnp.where(is_faulty, gather_slots(blocks_by_rank, ranks ^ 1), _NO_BLOCK)
        return gather_slots(partners, ordinals // self.block_size)


class _DonorArgument(Corruption):
    """As a dataclass's last base, it makes `donor` the first argument."""

    donor: Any


class ForeignBlocks(_BlockFault, _DonorArgument):
    """Replace blocks with another row's, as when a block table points into another request.

    The entry at ordinal `i` gets the donor's entry at `i` modulo the donor's length, in the same layer and
    head. It is left unchanged if the donor has hidden or evicted that entry.

    Args:
        donor: The other row, as in `Patch`: one prompt for all examples or one for each, or a `Cache` with
            as many rows. `prompts[1:] + prompts[:1]` gives each example the next one's blocks.
        rate: The probability that a block is faulty, as in `ZeroedBlocks`.
        blocks: The indices of the blocks that can be faulty, from 0. By default, all.
        block_size: The number of tokens in a block.
        chat: Render each string of `donor` as a user turn, as in `generate`.

    Raises:
        MTIError: As `ZeroedBlocks` does. From a call, also if the model isn't a decoder, an example has no
            donor, or the donors' entries don't fit in memory.

    Examples:
        >>> foreign = mti.Attack(mti.ForeignBlocks("I am Anna. My name is", blocks=[0], block_size=4))
        >>> mti.generate(lm, "I am Peter. My name is", foreign, max_new_tokens=1).texts
        [' Anna']
    """

    _: KW_ONLY
    chat: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.set_fields(donor=Donors.from_argument("donor", self.donor))

    def bind_layers(self, lm: LanguageModel, layers: Sequence[int]) -> Self:
        lm.require("ForeignBlocks", "decoder")
        if not isinstance(self.donor, Donors):
            return self
        return replace(self, donor=self.donor.get_table("donor", lm, "attention", self.chat))

    def check_selection(self, example_ids: Any, first_ordinal: int) -> None:
        if not contains_tracer(self.donor):
            self.donor.check_examples("ForeignBlocks", "donor", example_ids)

    def apply(self, selection: Selection) -> Vectors:
        vectors, mask = self.donor.gather(selection, selection.ordinals, wraps=True)
        return jnp.where(mask, vectors, selection.stored.astype(jnp.float32))
