"""LayerNorm and RMSNorm."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from mti_models.config import NormKind


class Norm(nnx.Module):
    """Normalizes the last axis. Gemma's RMSNorm stores its gain minus one."""

    def __init__(self, size: int, kind: NormKind, eps: float, *, dtype: DTypeLike) -> None:
        self.kind, self.eps = kind, eps
        gain = jnp.full(size, kind != "rms_plus_one", dtype)
        self.weight = None if kind == "rms_without_gain" else nnx.Param(gain)
        self.bias = nnx.Param(jnp.zeros(size, dtype)) if kind == "layer" else None

    def __call__(self, x: Float[Array, "*lead size"]) -> Float[Array, "*lead size"]:
        def broadcast(parameter: nnx.Param) -> Array:
            return jnp.broadcast_to(parameter.get_value().astype(jnp.float32), x.shape)

        if self.kind == "layer":
            x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.eps)
        if self.weight is not None:
            x *= broadcast(self.weight) + 1 if self.kind == "rms_plus_one" else broadcast(self.weight)
        return x if self.bias is None else x + broadcast(self.bias)


def apply_optional_norm(norm: Norm | None, x: Array) -> Array:
    return x if norm is None else norm(x)
