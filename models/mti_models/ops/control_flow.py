"""Control flow that runs in Python outside `jit`, so that the compiled functions that it calls stay small."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import jax
from jaxtyping import Array, Bool

from mti_models.ops.backend import get_backend

Carry = TypeVar("Carry")
Function = TypeVar("Function", bound=Callable[..., Any])


@jax.custom_batching.custom_vmap
def _reduce_any(flags: Array) -> Array:
    return flags.any()


_reduce_any.def_vmap(lambda size, is_mapped, flags: (_reduce_any(flags), False))


@jax.jit
def reduce_any_unbatched(flags: Bool[Array, "..."]) -> Bool[Array, ""]:
    """Return `flags.any()` over mapped axes too, since `vmap` runs both branches of a mapped `cond`.

    The branch that it guards must leave the rows without a flag unchanged.
    """
    return _reduce_any(flags)


def contains_tracer(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def stop_gradients(tree: Carry) -> Carry:
    """Apply `stop_gradient` to the tracers only, which saves a dispatch for each weight of a model."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x, tree)


def run_if(predicate: Bool[Array, ""], function: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """Return `function(carry)` if `predicate` is true, and otherwise `carry`."""
    if contains_tracer(predicate):
        return jax.lax.cond(predicate, function, lambda carry: carry, carry)
    return function(carry) if predicate else carry


def run_while(condition: Callable[[Carry], Array], body: Callable[[Carry], Carry], carry: Carry) -> Carry:
    while not contains_tracer(predicate := condition(carry)):
        if not predicate:
            return carry
        carry = body(carry)
    return jax.lax.while_loop(condition, body, carry)


def jit_if_fused(function: Function) -> Function:
    """Compile a host loop as one program, on a backend where launching each part costs more than it saves."""
    compiled = jax.jit(function)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        return (compiled if get_backend().fuses_loops else function)(*arguments)

    return cast(Function, call)
