"""Reverse-mode differentiation of a chain of compiled functions, from the host.

`jax.vjp` of the chain gives the same result, but costs about a millisecond of Python for each function.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from mti_models.jax_compat import restore_vjp_arguments, strip_vjp_arguments
from mti_models.layers.linear import LINEAR_OUTPUT
from mti_models.ops.fused_attention import ATTENTION_OUTPUT

# A hashable `function(constants, carry, side_input) -> (carry, side_output)`.
ChainFunction = Callable[[Any, Any, Any], tuple[Any, Any]]
RematPolicy = Callable[..., bool] | None

# Other intermediate values are quicker to recompute than to read from memory.
SAVE_PRODUCTS = jax.checkpoint_policies.save_only_these_names(LINEAR_OUTPUT, ATTENTION_OUTPUT)


class _Record(NamedTuple):
    key: Hashable
    arguments: tuple[Any, Any, Any]
    pullback: Any
    side_output: Any


class Tape:
    """Records calls in which each takes the previous one's carry. `remat_policy=None` saves only inputs."""

    def __init__(self, remat_policy: RematPolicy = SAVE_PRODUCTS) -> None:
        self._remat_policy = remat_policy
        self._records: list[_Record] = []

    def apply(
        self,
        function: ChainFunction,
        constants: PyTree,
        carry: PyTree,
        side_input: PyTree = None,
        key: Hashable = None,
    ) -> tuple[PyTree, PyTree]:
        """Call `function`. `key` identifies its side input and output in `pull_back`."""
        arguments = constants, carry, side_input
        (carry, side_output), pullback = _run_forward(function, self._remat_policy, *arguments)
        self._records.append(_Record(key, arguments, pullback, side_output))
        return carry, side_output

    def pull_back(
        self, cotangent: PyTree, side_cotangents: Mapping[Any, PyTree] | None = None
    ) -> tuple[PyTree, dict[Any, PyTree]]:
        """Empty the tape. Return the cotangents of the first carry and, by key, of the side inputs."""
        input_cotangents = {}
        while self._records:
            key, arguments, pullback, side_output = self._records.pop()
            side_cotangent = (side_cotangents or {}).get(key) or jax.tree.map(jnp.zeros_like, side_output)
            cotangent, input_cotangents[key] = _run_backward(pullback, arguments, (cotangent, side_cotangent))
        return cotangent, input_cotangents


@jax.jit(static_argnums=0)
def _run_untaped(function: ChainFunction, *arguments: Any) -> tuple[PyTree, PyTree]:
    return function(*arguments)


def apply_function(tape: Tape | None, function: ChainFunction, constants: PyTree, carry: PyTree) -> PyTree:
    """Return the new carry of a `function` without side inputs, and record the call on any `tape`."""
    return (_run_untaped if tape is None else tape.apply)(function, constants, carry, None)[0]


@jax.jit(static_argnums=(0, 1))
def _run_forward(function: ChainFunction, remat_policy: RematPolicy, *arguments: Any) -> tuple[Any, Any]:
    def call(constants: Any, carry: Any, side_input: Any) -> tuple[Any, Any]:
        return function(jax.lax.stop_gradient(constants), carry, side_input)

    outputs, pullback = jax.vjp(jax.checkpoint(call, prevent_cse=False, policy=remat_policy), *arguments)
    return outputs, strip_vjp_arguments(pullback)  # returning an argument would copy it


@jax.jit
def _run_backward(pullback: Any, arguments: tuple[Any, Any, Any], cotangents: tuple[Any, Any]) -> Any:
    return restore_vjp_arguments(pullback, arguments)(cotangents)[1:]
