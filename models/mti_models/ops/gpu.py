"""Overrides for NVIDIA GPUs. Kernels are imported on use, since this JAX may lack Pallas's Triton backend."""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mti_models.jax_compat import import_pallas_triton
from mti_models.ops.attention_step import StepKernel
from mti_models.ops.attention_types import AttentionKernel, AttentionSource, PerEntry, PerHead
from mti_models.ops.backend import Backend
from mti_models.ops.linalg import define_bilinear_jvp
from mti_models.sharding import DeviceMesh

_AMPERE = 8.0


def _supports_triton() -> bool:
    """A host without a GPU counts as supported, so that it can compile for one."""
    capability = float(getattr(jax.local_devices()[0], "compute_capability", _AMPERE))
    return capability >= _AMPERE and import_pallas_triton() is not None


@dataclass(frozen=True)
class GpuBackend(Backend):
    """The reference operations, with kernels for attention and for the products of a single token."""

    concatenates_for_one_query: bool = False
    supports_triton: bool = field(default_factory=_supports_triton)
    interpret: bool = False  # whether to emulate the kernels, which works on any device

    def matmul(
        self, inputs: Float[Array, "*lead inputs"], weight: Float[Array, "outputs inputs"]
    ) -> Float[Array, "*lead outputs"]:
        if weight.dtype.itemsize > 2:
            return super().matmul(inputs, weight)
        multiply = jax.custom_jvp(self._multiply_16_bit)
        define_bilinear_jvp(
            multiply,
            lambda tangent, inputs, weight: _multiply_tangent(tangent, weight),
            lambda tangent, inputs, weight: Backend.matmul(self, inputs, tangent),
        )
        return multiply(inputs, weight)

    def select_attention_kernel(self, query: PerHead, source: AttentionSource) -> AttentionKernel | None:
        return self.select_step_kernel(query, source.keys, source.values)

    def select_step_kernel(self, query: PerHead, keys: PerEntry, values: PerEntry) -> StepKernel | None:
        if not self.supports_triton:
            return None
        from mti_models.ops.gpu_attention import select_kernel

        return select_kernel(query, keys, values, self.interpret)

    def _multiply_16_bit(self, inputs: Array, weight: Array) -> Array:
        is_vector = math.prod(inputs.shape[:-1]) == 1
        if not (is_vector and self.supports_triton and DeviceMesh.of(weight) == DeviceMesh()):
            return super().matmul(inputs, weight)
        from mti_models.ops.gpu_matvec import multiply_vector

        return multiply_vector(inputs.ravel(), weight, self.interpret).reshape(*inputs.shape[:-1], -1)


def _multiply_tangent(tangent: Array, weight: Array) -> Array:
    """A bfloat16 result makes the transpose round its cotangent, instead of converting `weight` to TF32."""
    if weight.dtype == jnp.float16:  # in which small cotangents would underflow
        return Backend().matmul(tangent, weight)
    return jnp.einsum("...i,oi->...o", tangent.astype(weight.dtype), weight).astype(jnp.float32)
