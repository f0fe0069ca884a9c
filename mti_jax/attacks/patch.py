"""A corruption that takes entries from another prompt's cache."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from mti_jax.attacks.corruptions import Corruption
from mti_jax.attacks.donors import Donors
from mti_jax.attacks.selection import Selection
from mti_jax.core.numerics import Vectors
from mti_jax.core.spec import MAX_INT32, number
from mti_models.cache.recurrent_state import NO_ENTRIES_REASON
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.ops.control_flow import contains_tracer


class Patch(Corruption):
    """Move each selected vector towards a donor's, in the same layer and head and at the same position.

    The result is `stored + scale * (donor - stored)`, or with a baseline `stored + scale * (donor -
    baseline)`. An entry that the donor or the baseline lacks, or has hidden, is left unchanged. With a
    `Patch`, an `Attack` has the defaults `target="both"` and `mode="once"`.

    Args:
        donor: One prompt for all examples or one for each, as in `generate`, or a `Cache` with as many rows.
            Example `i` gets donor `i`, however the examples are batched.
        scale: With 1 and no baseline, the donor's vector replaces the stored one.
        baseline: The other half of a contrast pair, in the format of `donor`, with equal token counts.
        donor_position: Use the donor's and the baseline's entry at this ordinal for every selected entry.
            -1 is the last. Their token counts may then differ. Keys hold their RoPE position, so it suits
            values.
        chat: Render each string as a user turn, as in `generate`. The call's own `chat` doesn't apply to it.

    Raises:
        MTIError: If an argument is invalid. From a call, if the model isn't a decoder, an example has no
            donor, the donor has none of the selected positions, or its entries don't fit in memory.

    Examples:
        >>> swap = mti.Attack(mti.Patch("I am Anna. My name is"))
        >>> mti.generate(lm, "I am Peter. My name is", swap, max_new_tokens=1).texts
        [' Anna']
    """

    donor: Any
    scale: float = number(default=1.0, low=-np.inf)
    _: KW_ONLY
    baseline: Any = None
    donor_position: int | None = number(default=None, low=-MAX_INT32)
    chat: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.set_fields(**{name: Donors.from_argument(name, value) for name, value in self._list_sources()})

    def _list_sources(self) -> list[tuple[str, Any]]:
        return [("donor", self.donor), *([] if self.baseline is None else [("baseline", self.baseline)])]

    @property
    def attack_defaults(self) -> dict[str, Any]:
        """With "accumulate", the number of steps would change what `scale` means."""
        return {"target": "both", "mode": "once"}

    def bind(self, lm: LanguageModel) -> Self:
        raise MTIError("Patch takes entries from a cache, and can't corrupt weights; use it in an Attack")

    def bind_layers(self, lm: LanguageModel, layers: Sequence[int]) -> Self:
        """Replace the prompts and caches with tables, so that no donor is a constant of a program."""
        lm.require("Patch", "decoder")
        is_recurrent = lm.config.layers[layers[0]].is_recurrent
        if is_recurrent and self.donor_position is not None:
            raise MTIError(
                f'donor_position={self.donor_position} is not allowed with target="state": '
                f"{NO_ENTRIES_REASON}; omit it"
            )
        tables: dict[str, Any] = {
            name: source.get_table(name, lm, "recurrent" if is_recurrent else "attention", self.chat)
            for name, source in self._list_sources()
            if isinstance(source, Donors)
        }
        bound = replace(self, **tables)
        if bound.baseline is not None and not contains_tracer([table for _, table in bound._list_sources()]):
            bound._check_pairs(is_aligned=self.donor_position is None and not is_recurrent)
        return bound

    def _check_pairs(self, is_aligned: bool) -> None:
        lengths, baseline_lengths = self.donor.get_lengths(), self.baseline.get_lengths()
        if len({1, len(lengths), len(baseline_lengths)}) > 2:
            raise MTIError(
                f"Patch has {len(lengths)} donors and {len(baseline_lengths)} baselines; give one baseline, "
                "or one for each donor"
            )
        lengths, baseline_lengths = np.broadcast_arrays(lengths, baseline_lengths)
        if is_aligned and (is_unequal := lengths != baseline_lengths).any():
            index = is_unequal.argmax()
            raise MTIError(
                f"donor {index} has {lengths[index]} tokens and its baseline has {baseline_lengths[index]}, "
                "so their entries don't correspond; use equal counts, or donor_position=-1 for the last ones"
            )

    def check_selection(self, example_ids: Any, first_ordinal: int) -> None:
        if contains_tracer(self):
            return
        for name, table in self._list_sources():
            table.check_examples("Patch", name, example_ids)
            lengths = table.get_lengths()
            if (position := self.donor_position) is not None:
                if not -lengths.min() <= position < lengths.min():
                    raise MTIError(
                        f"donor_position={position} is out of range; {name} {lengths.argmin()} has "
                        f"{lengths.min()} tokens"
                    )
            elif first_ordinal and first_ordinal >= lengths.max():
                raise MTIError(
                    f"the selected positions start at {first_ordinal}, but the {name} has only "
                    f"{lengths.max()} tokens; use a longer {name}, or donor_position="
                )

    def apply(self, selection: Selection) -> Vectors:
        stored, ordinals = selection.stored.astype(jnp.float32), selection.ordinals
        if self.donor_position is not None:
            ordinals = jnp.full_like(ordinals[:, :1], self.donor_position)
        donor, mask = self.donor.gather(selection, ordinals)
        if self.baseline is None:
            patched = (1 - self.scale) * stored + self.scale * donor  # exact at the scales 0 and 1
        else:
            baseline, baseline_mask = self.baseline.gather(selection, ordinals)
            patched, mask = stored + self.scale * (donor - baseline), mask & baseline_mask
        return jnp.where(mask, patched, stored)
