"""One firing in one layer: select the vectors, and store what the corruption made of them."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from mti_jax.attacks.positions import Candidates, SlotSelection, select_checked_slots
from mti_jax.attacks.selection import Selection
from mti_jax.core.numerics import TARGETS, Vectors, compute_norms
from mti_jax.core.prng import fold_in_indices
from mti_jax.interventions.context import HookContext
from mti_jax.interventions.events import CorruptionEvent
from mti_models.cache.indexing import NO_EXPIRY, gather_head_slots, gather_slots, scatter_slots
from mti_models.cache.layer_cache import LayerCache

if TYPE_CHECKING:
    from mti_jax.attacks.attack import Attack

_POSITIONS_STREAM = 2  # keys and values draw from the streams before this one


class AttackState(NamedTuple):
    """One layer's state. Each field is filled only if something needs it."""

    written: dict[str, Any]  # the targeted arrays, as the model wrote them
    corrupted_mask: Bool[Array, "batch slots"] | None  # the entries that were hit, in "once" mode


class Firing(struct.PyTreeNode):
    slots: SlotSelection
    selections: dict[str, Selection]  # by target
    step: Int[Array, "batch"]
    cache_kind: str = struct.field(pytree_node=False)  # of the selected entries: "self" or "cross"

    @staticmethod
    @jax.jit
    def select(attack: "Attack", state: AttackState, layer: LayerCache, site: HookContext) -> "Firing":
        key = fold_in_indices(site.key, _POSITIONS_STREAM)
        candidates = Candidates(site.visible(layer), layer.attention, key, site.spans, site.example_key)
        slots = attack.corruption.restrict_slots(
            select_checked_slots(attack.positions, candidates), candidates
        )
        mask = slots.mask & attack.is_scheduled(site)[:, None]
        if state.corrupted_mask is not None:
            mask &= ~gather_slots(state.corrupted_mask, slots.ordinals)
        heads = jnp.arange(layer.config.kv_heads)
        head_mask = jnp.isin(heads, heads if attack.heads is None else jnp.array(attack.heads))
        vector_mask = mask[:, None] & head_mask[None, :, None]
        if layer.head_until is not None:
            vector_mask &= gather_head_slots(site.compute_head_mask(layer), slots.ordinals)
        head_addresses = (jnp.zeros_like(heads) if attack.shared_draws else heads)[None, :, None]
        selections = {
            target: Selection(
                stored=slots.gather(getattr(layer, target)),
                written=slots.gather(state.written[target]) if state.written else None,
                mask=vector_mask,
                ordinals=slots.ordinals,
                keys=fold_in_indices(
                    site.key[:, None, None],
                    layer.attackable_arrays.index(target),
                    head_addresses,
                    slots.ordinals[:, None],
                ),
                layer=jnp.asarray(site.layer, jnp.int32),
                target=target,
                rotary_dim=layer.config.get_rotary_dim(target),
                is_interleaved=bool(layer.config.rope and layer.config.rope.interleaved),
                examples=site.example,
                example_key=site.example_key,
            )
            for target in TARGETS[attack.target]
        }
        return Firing(replace(slots, mask=mask), selections, site.step, attack.cache)

    def store_vectors(self, vectors: dict[str, Vectors], layer: LayerCache) -> LayerCache:
        arrays: dict[str, Any] = {
            target: self.slots.scatter(getattr(layer, target), _cast_and_mask(selection, vectors[target]))
            for target, selection in self.selections.items()
        }
        return replace(layer, **arrays)

    @jax.jit
    def commit(
        self, vectors: dict[str, Vectors], state: AttackState, layer: LayerCache
    ) -> tuple[AttackState, LayerCache, list[Any]]:
        """Return what an `edit` that stores `vectors` returns."""
        events = [self._measure_change(target, vectors[target]) for target in state.written]
        if state.corrupted_mask is not None:
            slots = jnp.where(self.slots.mask, self.slots.ordinals, NO_EXPIRY)
            state = state._replace(corrupted_mask=scatter_slots(state.corrupted_mask, slots, self.slots.mask))
        return state, self.store_vectors(vectors, layer), events

    def _measure_change(self, target: str, vectors: Vectors) -> CorruptionEvent:
        selection = self.selections[target]
        assert selection.written is not None
        after, before, written = (
            x.astype(jnp.float32)
            for x in (_cast_and_mask(selection, vectors), selection.stored, selection.written)
        )
        norms = (
            jnp.where(selection.mask, compute_norms(x), 0) for x in (after - before, after - written, written)
        )
        return CorruptionEvent(self.step, selection.ordinals, selection.mask, *norms, target=target)  # type: ignore[misc, arg-type]


@jax.jit
def create_blank_events(
    attack: "Attack", state: AttackState, layer: LayerCache, site: HookContext
) -> list[Any]:
    """Return the events of a step without a firing, which have the same shapes as a firing's."""
    firing = Firing.select(attack, state, layer, site)
    vectors = {target: selection.stored for target, selection in firing.selections.items()}
    return jax.tree.map(jnp.zeros_like, firing.commit(vectors, state, layer)[2])


def _cast_and_mask(selection: Selection, vectors: Vectors) -> Vectors:
    selection.check_result(vectors)
    return jnp.where(selection.mask[..., None], vectors.astype(selection.stored.dtype), selection.stored)
