"""Sample the next token."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from mti_jax.core.spec import Spec, number
from mti_models.errors import MTIError
from mti_models.ops.backend import get_backend


class Sampler(Spec):
    """Temperature, then top-k, then top-p, in transformers' order. Without a temperature it is greedy."""

    temperature: float | None = number()
    top_k: int | None = number(low=1)
    top_p: float | None = number(high=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_p == 0:
            raise MTIError("top_p=0 keeps no token; use a number above 0, up to 1")
        if not self.temperature:
            self.set_fields(temperature=None, top_k=None, top_p=None)

    def __call__(self, logits: Float[Array, "batch vocab"], keys: Key[Array, "batch"]) -> Int[Array, "batch"]:
        if self.temperature is None:
            return get_backend().argmax(logits)
        return jax.vmap(self._sample_row)(keys, logits)

    def _sample_row(self, key: Key[Array, ""], logits: Float[Array, "vocab"]) -> Int[Array, ""]:
        assert self.temperature is not None
        # Unnormalized probabilities.
        masses = jnp.exp((logits - logits.max()) / jnp.maximum(self.temperature, 1e-30))
        if self.top_k is not None:
            masses = _keep_largest(masses, jnp.ones_like(masses), self.top_k)
        if self.top_p is not None:
            masses = _keep_largest(masses, masses, self.top_p * masses.sum())
        return get_backend().argmax(jnp.log(masses) + jax.random.gumbel(key, masses.shape, jnp.float32))


def _keep_largest(masses: Array, weights: Array, min_total: jax.typing.ArrayLike) -> Array:
    """Zero all but the largest `masses` whose `weights` add up to `min_total`.

    Positive floats order as their bits do, so the threshold is found bit by bit, which is faster than a sort.
    """
    bits = masses.view(jnp.int32)

    def refine(index: Array, threshold: Array) -> Array:
        candidate = threshold | (1 << (30 - index)).astype(jnp.int32)
        return jnp.where(jnp.where(bits >= candidate, weights, 0).sum() >= min_total, candidate, threshold)

    return jnp.where(bits >= jax.lax.fori_loop(0, 31, refine, jnp.int32(0)), masses, 0)
