"""The inputs and the result of a corruption."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Key

from mti_jax.core.numerics import Vectors
from mti_jax.core.shapes import check_shape
from mti_jax.interventions.lookahead import Layers

Vector = Float[Array, "dim"]


class Selection(struct.PyTreeNode):
    """The keys, the values or the rows of a recurrent state that one firing may change in one layer."""

    stored: Vectors  # in the cache's dtype
    written: Vectors | None  # as the model wrote them, for corruptions that set `needs_written`
    mask: Bool[Array, "batch kv_heads selected"]  # changes where this is false are discarded
    ordinals: Int[Array, "batch selected"]
    keys: Key[Array, "batch kv_heads selected"]  # one PRNG key per vector
    layer: Int[Array, ""]  # the index in the model; it is traced, so that all layers share one program
    target: str = struct.field(pytree_node=False)  # "keys", "values" or "state"; "weights" in a WeightAttack
    rotary_dim: int = struct.field(pytree_node=False)
    is_interleaved: bool = struct.field(pytree_node=False, default=False)  # RoPE pairs are (2i, 2i + 1)
    examples: Int[Array, "batch"] | None = None  # each row's example id; None in a WeightAttack
    example_key: Key[Array, "batch"] | None = None  # for corruptions that set `needs_example_key`

    def each(self, function: Callable[[Vector, Key[Array, ""]], Array]) -> Array:
        """Apply `function(vector, key)` to every vector, in float32."""
        return jax.vmap(jax.vmap(jax.vmap(function)))(self.stored.astype(jnp.float32), self.keys)

    def check_result(self, vectors: Any) -> None:
        """Raise `MTIError` unless a corruption's result has the shape of `stored`."""
        description = "a corruption must keep each vector's shape, but returned (batch, heads, selected, dim)"
        check_shape(description, vectors, self.stored.shape)

    def normal(self) -> Vectors:
        """Return standard normal noise in the shape of `stored`, drawn from each vector's key."""
        return self.each(lambda vector, key: jax.random.normal(key, vector.shape, jnp.float32))


Selections = dict[int, dict[str, Selection]]  # by layer, then "keys" or "values"


class SearchContext(NamedTuple):
    """What a corruption needs to evaluate perturbations on the model. Outer gradients stop here."""

    layers: Layers  # the attacked entries
    firings: dict[int, Any]  # each layer's `Firing`
    written: dict[int, dict[str, Any]]  # each layer's targets, as the model wrote them
    lookahead: Any
    step: Int[Array, "batch"]


class CorruptionResult(NamedTuple):
    """The corrupted vectors, by layer and target."""

    vectors: dict[int, dict[str, Vectors]]
    zero_gradient: Bool[Array, "batch"] | None = None  # rows in which a search had a zero gradient


def map_selections(function: Callable[[Selection], Any], selections: Selections) -> dict[int, dict[str, Any]]:
    return jax.tree.map(function, selections, is_leaf=lambda node: isinstance(node, Selection))
