"""Matrix products that accumulate in float32, and derivative rules for them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array


def einsum_float32(subscripts: str, left: Array, right: Array) -> Array:
    """Compute an einsum that accumulates in float32, and never uses TF32 on a GPU."""
    precision = "highest" if jnp.float32 in (left.dtype, right.dtype) else "default"
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)


def define_bilinear_jvp(function: jax.custom_jvp, *rules: Callable[[Array, Array, Array], Array]) -> None:
    """Give `function` one rule per operand, each of which takes that operand's tangent and both operands.

    Unlike `defjvps`, this doesn't materialize and multiply the zero tangent of a constant operand.
    """

    def apply_rules(operands: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
        pairs = zip(rules, tangents, strict=True)
        terms = [rule(tangent, *operands) for rule, tangent in pairs if not isinstance(tangent, SymbolicZero)]
        return function(*operands), sum(terms[1:], terms[0])

    function.defjvp(apply_rules, symbolic_zeros=True)
