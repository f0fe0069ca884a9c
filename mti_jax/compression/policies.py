"""Eviction policies that score each layer's entries."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mti_jax.compression.eviction_policy import EvictionContext, EvictionPolicy, Scores
from mti_jax.compression.future_queries import estimate_future_queries
from mti_jax.compression.ranking import scale_count
from mti_jax.core.spec import number
from mti_models.errors import MTIError
from mti_models.ops.linalg import einsum_float32


class StreamingLLM(EvictionPolicy):
    """Keep the first tokens, which models use as attention sinks, and the newest (Xiao et al., 2024).

    Args:
        sink_count: How many of the first tokens stay. With a smaller budget, the earliest do.
    """

    sink_count: int = number(default=4)

    def score(self, context: EvictionContext) -> Scores:
        ordinals = context.ordinals  # if the budget is below `sink_count`, the earliest sinks stay
        return jnp.where(ordinals < self.sink_count, 2 * ordinals.shape[2] - ordinals, ordinals).astype(
            jnp.float32
        )


class SnapKV(EvictionPolicy):
    """Keep the newest entries, and those near the entries that their queries attend to (Li et al., 2024).

    Args:
        window: How many of the newest queries vote. Their own entries stay, and count toward the budget.
        kernel_size: The width of the moving average along positions, an odd number.
    """

    window: int = number(default=64, low=1, traced=False)
    kernel_size: int = number(default=5, low=1, traced=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kernel_size % 2 == 0:
            raise MTIError(f"kernel_size={self.kernel_size} is not allowed; use an odd number")

    @property
    def query_count(self) -> int:
        return self.window

    @property
    def recent_count(self) -> int:
        return self.window

    def score(self, context: EvictionContext) -> Scores:
        attention = context.group_heads(context.sum_attention()).mean(2)
        votes = jnp.where(context.mask & (context.ages >= self.window), attention / self.window, 0)
        pooled = jax.lax.reduce_window(votes, 0.0, jax.lax.add, (1, 1, self.kernel_size), (1, 1, 1), "SAME")
        return pooled / self.kernel_size


class H2O(EvictionPolicy):
    """Keep the entries that have received the most attention from all queries (Zhang et al., 2023).

    The defaults equal kvpress's `ObservedAttentionPress`.

    Args:
        normalize: Divide by the number of queries that could read an entry, so as not to favor early ones.
        recent_fraction: The part of the budget that goes to the newest entries.
    """

    normalize: bool = True
    recent_fraction: float = number(default=0.0, high=1)

    query_count = None

    def score(self, context: EvictionContext) -> Scores:
        attention = context.group_heads(context.sum_attention()).mean(2)
        if self.normalize:
            attention /= context.count_queries().astype(jnp.float32)
        recent_counts = scale_count(context.kept_count, self.recent_fraction).astype(jnp.int32)
        return jnp.where(context.ages < recent_counts[:, None, None], jnp.inf, attention)


class TOVA(EvictionPolicy):
    """Keep the newest entry, and what its query attends to, averaged over all heads (Oren et al., 2024)."""

    query_count = 1
    recent_count = 1

    def score(self, context: EvictionContext) -> Scores:
        return jnp.broadcast_to(context.sum_attention().mean(1, keepdims=True), context.mask.shape)


class KeyNorm(EvictionPolicy):
    """Keep the entries whose keys have the smallest Euclidean norm (Devoto et al., 2024)."""

    def score(self, context: EvictionContext) -> Scores:
        return -jnp.linalg.norm(context.keys, axis=-1)


class KeyDiff(EvictionPolicy):
    """Keep the entries whose keys are least similar to the head's mean direction (Park et al., 2025)."""

    def score(self, context: EvictionContext) -> Scores:
        directions = _normalize_vectors(context.keys)
        is_used = context.mask[..., None] & jnp.isfinite(directions).all(-1, keepdims=True)
        return -(directions * _normalize_vectors(directions.sum(2, where=is_used, keepdims=True))).sum(-1)


class ExpectedAttention(EvictionPolicy):
    """Keep the entries that future queries are expected to read the most from (Devoto et al., 2025).

    Future queries are modeled as a Gaussian, fitted to the recorded ones. The score is the expected weight
    times the norm of the value.

    Args:
        future_count: How many future positions the RoPE matrix is averaged over.
        sink_count: How many of the first tokens stay. They enter neither the fit nor the softmax.
        epsilon: Added to the expected weight, so that the value's norm counts where the weight is near 0.
    """

    future_count: int = number(default=512, low=1, traced=False)
    sink_count: int = number(default=4)
    epsilon: float = number(default=0.0)

    query_count = None

    def score(self, context: EvictionContext) -> Scores:
        mean, covariance = estimate_future_queries(context, self.sink_count, self.future_count)
        keys, is_sink = context.keys * context.config.scale, context.ordinals < self.sink_count
        # log E[exp(q . k)] for a Gaussian q
        projected = mean[..., None, :] + einsum_float32("bhgij,bhsj->bhgsi", covariance, keys) / 2
        logits = (projected * keys[:, :, None]).sum(-1)
        weights = jax.nn.softmax(logits, where=(context.mask & ~is_sink)[:, :, None]).mean(2)
        scores = (weights + self.epsilon) * jnp.linalg.norm(context.values, axis=-1)
        return jnp.where(is_sink, jnp.inf, scores)


def _normalize_vectors(vectors: Float[Array, "*lead dim"]) -> Float[Array, "*lead dim"]:
    return vectors / jnp.maximum(jnp.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
