"""Eviction policies that distribute the budget over layers or heads, and take their scores from another."""

from dataclasses import field, replace
from typing import Self

import jax.numpy as jnp

from mti_jax.compression.eviction_policy import (
    Budget,
    EntryMask,
    EvictionContext,
    EvictionPolicy,
    Scores,
    call_policy,
)
from mti_jax.compression.policies import SnapKV
from mti_jax.compression.ranking import scale_count, select_highest, select_highest_across_heads
from mti_jax.core.spec import number, static
from mti_models.config import TransformerConfig
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel


class _PolicyWrapper(EvictionPolicy):
    """Delegates everything to `policy`."""

    policy: EvictionPolicy = field(default_factory=SnapKV)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.policy, EvictionPolicy) or not self.policy.local:
            raise MTIError(
                f"{type(self).__name__} can't wrap policy={self.policy!r}; use an EvictionPolicy that scores "
                "each layer on its own, such as SnapKV()"
            )

    @property
    def query_count(self) -> int | None:
        return self.policy.query_count

    @property
    def recent_count(self) -> int:
        return self.policy.recent_count

    def bind(self, lm: LanguageModel, layers: tuple[int, ...]) -> Self:
        return replace(self, policy=self.policy.bind(lm, layers))

    def check_length(self, config: TransformerConfig, length: int) -> None:
        self.policy.check_length(config, length)

    def score(self, context: EvictionContext) -> Scores:
        return call_policy(self.policy, "score", context)

    def allocate_budget(self, context: EvictionContext) -> Budget:
        return call_policy(self.policy, "allocate_budget", context)

    def select_entries(self, context: EvictionContext, priorities: Scores) -> EntryMask:
        return call_policy(self.policy, "select_entries", context, priorities)


class PyramidKV(_PolicyWrapper):
    """Give lower layers more entries and upper layers fewer, with the same mean (Cai et al., 2024).

    With a mean budget b, the layers' budgets fall linearly from 2b - b/beta to b/beta. The first is capped at
    n - w, for n entries and the policy's window w, and the last then rises to keep the mean. If the last is
    below w or above the first, every layer gets b. As in kvpress, budgets are rounded to the nearest count,
    so their mean can exceed other policies' by one entry.

    Args:
        policy: Scores the entries. By default, `SnapKV()`.
        beta: The ratio of the mean budget to the last layer's.
    """

    beta: float = number(default=20.0, low=1)
    _layers: tuple[int, ...] = static(default=(), kw_only=True, repr=False)  # set by `bind`

    def bind(self, lm: LanguageModel, layers: tuple[int, ...]) -> Self:
        return replace(super().bind(lm, layers), _layers=tuple(layers))

    def allocate_budget(self, context: EvictionContext) -> Budget:
        mean = super().allocate_budget(context)
        if len(self._layers) < 2:
            return mean
        window = context.config.window
        entry_count = context.length if window is None else jnp.minimum(context.length, window - 1)
        first = jnp.minimum(
            2 * mean - mean / self.beta, (entry_count - self.recent_count).astype(jnp.float32)
        )
        last = 2 * mean - first
        layer_rank = (jnp.array(self._layers) < context.layer).sum().astype(jnp.float32)
        sloped = first - (first - last) * layer_rank / (len(self._layers) - 1)
        return jnp.where((self.recent_count <= last) & (last <= first), sloped, mean).round()


class AdaKV(_PolicyWrapper):
    """Give a layer's budget to the best scores across its heads (Feng et al., 2024).

    Args:
        policy: Scores the entries. By default, `SnapKV()`.
        alpha: The part of the mean budget that each head is guaranteed: at least 1 entry, unless it is 0.
    """

    alpha: float = number(default=0.2, high=1)

    def select_entries(self, context: EvictionContext, priorities: Scores) -> EntryMask:
        kept_count = context.kept_count
        minimum_count = jnp.maximum(scale_count(kept_count, self.alpha), jnp.sign(self.alpha))
        is_guaranteed = select_highest(priorities, minimum_count.astype(jnp.int32)[:, None])
        priorities = jnp.where(is_guaranteed, jnp.inf, priorities)
        return select_highest_across_heads(priorities, kept_count * priorities.shape[1])
