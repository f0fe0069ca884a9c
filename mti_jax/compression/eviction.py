"""Cache eviction to a fixed number of entries, or by a ratio."""

from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mti_jax.compression.eviction_policy import EvictionPolicy
from mti_jax.compression.kept_fraction import KeptFraction
from mti_jax.compression.policies import KeyDiff
from mti_jax.compression.ratio_eviction import JointRatioEviction, RatioEviction
from mti_jax.core.arguments import ensure_list
from mti_jax.core.callables import fingerprint_function
from mti_jax.core.spec import number, static
from mti_jax.core.user_code import USE_NO_RANDOMNESS, check_purity
from mti_jax.interventions.base import Intervention, Traits
from mti_jax.interventions.context import Footprint, HookContext
from mti_models.cache.layer_cache import KeyValues, LayerCache
from mti_models.config import LayerConfig
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.ops.control_flow import contains_tracer, reduce_any_unbatched

PerSlot = Float[Array, "batch slots"]

_OPTIONS = {"budget": ("score", "first", "recent"), "ratio": ("policy", "continual", "protect")}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Entry:
    """One stored entry of one layer: the argument of a user's score function."""

    keys: Float[Array, "kv_heads key_dim"]
    values: Float[Array, "kv_heads value_dim"]
    position: Int[Array, ""]
    attention: Float[Array, ""]  # head-averaged weights, summed over the steps from -1 on


class Evict(Intervention):
    """Evict entries permanently, down to a `budget` for each layer or by a `ratio` for each KV head.

    With `budget`, all heads of a layer share one choice, which is made at every step. With `ratio`, each head
    keeps the `max(1, int(n * (1 - ratio)))` best of the n entries that are stored at step 0, which omit
    the prompt's last token, hidden entries and those behind a sliding window. As in kvpress, the product is a
    float: a ratio of 0.9 leaves 1 of 20 entries.

    Args:
        budget: The maximum number of entries per layer, including the input token's.
        score: Which to keep: the most "recent", those with the most "attention" so far, or the highest by
            a `function(entry) -> scalar`. An entry has `keys` and `values` of shape (KV heads, dim), a
            `position`, and its `attention` summed from step -1 on. Ties favor the newer entry.
        first: The number of initial tokens that are never evicted. Models use them as attention sinks.
        recent: The number of newest entries that are never evicted; by default, half the remaining budget.
        ratio: The fraction of entries to evict, from 0 to 1. It excludes the four arguments above.
        policy: The `EvictionPolicy` that ranks each head's entries. By default, `KeyDiff()`.
        continual: Apply `ratio` at every step, to all the tokens so far, instead of at step 0 only.
        protect: The name of spans, or a list of names, whose entries always stay. They count as kept entries,
            and exceed the budget if they must.

    Raises:
        MTIError: Unless exactly one of `budget` and `ratio` is given, with only its own options.

    Examples:
        >>> evict = mti.Evict(ratio=0.5, policy=mti.SnapKV(window=2))
        >>> prompt = "The ferry left the harbour at dawn, and by noon it"
        >>> scores = [mti.score(lm, " had arrived", prompt=prompt, defense=item) for item in (None, evict)]
        >>> bool(scores[1].metrics["cache_bytes"][0] < scores[0].metrics["cache_bytes"][0])
        True
    """

    budget: int | None = number(default=None, low=1)
    score: Any = static(default="recent")
    first: int = number(default=4)
    recent: int | None = number(default=None)
    _: KW_ONLY
    ratio: float | None = number(default=None, high=1)
    policy: EvictionPolicy | None = None
    continual: bool = False
    protect: Any = static(default=())

    local = True

    @property
    def traits(self) -> Traits:
        return Traits(reads_attention=self.score != "recent")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.budget is None) == (self.ratio is None):
            raise MTIError(
                f"Evict got budget={self.budget} and ratio={self.ratio}; give exactly one of them, as in "
                "Evict(64) or Evict(ratio=0.5)"
            )
        self.set_fields(protect=() if self.protect is None else tuple(ensure_list(self.protect)))
        mode, other_mode = ("budget", "ratio") if self.ratio is None else ("ratio", "budget")
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name in _OPTIONS[other_mode] and (contains_tracer(value) or value != field.default):
                raise MTIError(
                    f"{field.name}={value!r} applies only with {other_mode}=; with {mode}=, the options are "
                    f"{', '.join(_OPTIONS[mode])}"
                )
        if self.budget is None:
            self._validate_ratio_options()
        else:
            self._validate_budget_options(self.budget)

    def _validate_ratio_options(self) -> None:
        if type(self) is not Evict:  # `bind` returns another intervention, which wouldn't call its hooks
            raise MTIError(
                f"ratio= is not allowed in {type(self).__name__}, a subclass of Evict; subclass "
                "EvictionPolicy, and pass that as policy="
            )
        policy = KeyDiff() if self.policy is None else self.policy
        if not isinstance(policy, EvictionPolicy):
            raise MTIError(
                f"policy={policy!r} is not allowed; use an instance of EvictionPolicy, such as SnapKV()"
            )
        if not all(isinstance(name, str) for name in self.protect):
            raise MTIError(f'protect={self.protect!r} is not allowed; use names of spans, such as "question"')
        if self.continual and not policy.local:
            raise MTIError(
                f"continual=True is not allowed with {type(policy).__name__}, which scores layers jointly; "
                "evict once, or use another policy"
            )
        if self.during_prompt and not self.continual:
            raise MTIError("during_prompt=True needs continual=True, since no entry is stored at its step 0")
        self.set_fields(policy=policy)

    def _validate_budget_options(self, budget: int) -> None:
        if not callable(self.score) and self.score not in ("recent", "attention"):
            raise MTIError(f"score={self.score!r} is not allowed; use 'recent', 'attention' or a function")
        remaining_budget = budget - 1 - self.first - (0 if self.recent is None else self.recent)
        if isinstance(remaining_budget, int) and remaining_budget < 0:
            raise MTIError(
                f"budget={self.budget} can't hold the token being fed, first={self.first} and "
                f"recent={self.recent or 0}; raise the budget or lower those"
            )

    def bind(self, lm: LanguageModel, steps: int) -> Any:
        bound = super().bind(lm, steps)
        if self.policy is not None:
            policy = self.policy.bind(lm, bound.layers)
            return (RatioEviction if policy.local else JointRatioEviction)(
                KeptFraction.from_ratio(self.ratio),
                policy,
                self.continual,
                self.protect,
                layers=bound.layers,
                during_prompt=self.during_prompt,
            )
        config = lm.config.layers[bound.layers[0]]
        if not callable(self.score):
            return bound
        shapes = [(config.kv_heads, config.get_vector_dim(name)) for name in KeyValues._fields]
        vectors = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        example: Any = (*vectors, np.int32(0), np.float32(0))
        return replace(
            bound, score=fingerprint_function(self.score, "function(entry)", (Entry(*example),), shape=())
        )

    def footprint(self, target: str, config: LayerConfig, so_far: Footprint) -> Footprint:
        assert self.budget is not None
        return so_far._replace(kept=np.minimum(so_far.kept, self.budget))

    def init(self, layer: LayerCache, recording: bool) -> PerSlot:
        return jnp.zeros_like(layer.attention)

    def edit(self, state: PerSlot, layer: LayerCache, site: HookContext) -> tuple[PerSlot, LayerCache, None]:
        attention, visible = state + jax.lax.stop_gradient(layer.attention), site.visible(layer)
        keep_mask = _compute_keep_mask(self, jax.lax.stop_gradient(layer), attention, visible)
        return attention, layer.evict_slots(visible & ~keep_mask, site.feed), None


@jax.jit
def _compute_keep_mask(
    evict: Evict, layer: LayerCache, attention: PerSlot, visible: Bool[Array, "batch slots"]
) -> Array:
    assert evict.budget is not None
    slots = jnp.broadcast_to(jnp.arange(layer.capacity), visible.shape)
    sink_mask = visible & (slots < evict.first)
    remaining_budget = evict.budget - 1 - sink_mask.sum(1, keepdims=True)
    newer_count = jax.lax.cumsum(visible.astype(jnp.int32), axis=1, reverse=True) - 1
    if evict.score == "recent":
        return sink_mask | (newer_count < remaining_budget)
    scores = attention
    if callable(evict.score):
        keys, values = (array.swapaxes(1, 2).astype(jnp.float32) for array in (layer.keys, layer.values))
        compute_scores, entries = jax.vmap(jax.vmap(evict.score)), Entry(keys, values, slots, attention)
        check_purity(f"score={evict.score!r}", compute_scores, (entries,), USE_NO_RANDOMNESS)
        scores = compute_scores(entries).astype(jnp.float32)
    protected_mask = sink_mask | (
        newer_count < (remaining_budget // 2 if evict.recent is None else evict.recent)
    )
    candidate_mask = visible & ~protected_mask
    scores = jnp.where(candidate_mask, jnp.nan_to_num(scores, nan=jnp.finfo(jnp.float32).min), jnp.inf)
    excess_count = visible.sum(1, keepdims=True) - (evict.budget - 1)
    # The excess is above 1 only after a prompt, and a sort costs far more than an argmin.
    ranks = jax.lax.cond(
        reduce_any_unbatched(excess_count > 1),
        lambda: jnp.argsort(jnp.argsort(scores)),
        lambda: (slots != scores.argmin(1, keepdims=True)).astype(jnp.int32),
    )
    return ranks >= excess_count
