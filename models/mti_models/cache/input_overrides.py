"""The inputs that token ids don't determine: the vectors and positions of soft prompts and images."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mti_models.cache.indexing import gather_slots


class InputOverrides(NamedTuple):
    """A table by ordinal. Later ordinals equal the last, which is plain text. An unused field is None."""

    mask: Bool[Array, "batch ordinals"] | None = None  # whether `vectors` replace the token's embedding
    # The first plane is the input embedding, and plane i is added to the output of layer i - 1.
    vectors: Float[Array, "batch ordinals planes hidden"] | None = None
    position_shifts: Int[Array, "batch ordinals 3"] | None = None  # RoPE position minus ordinal, by axis
    image_offsets: Int[Array, "batch ordinals"] | None = None  # a token's index within its image

    def gather(self, ordinals: Int[Array, "batch tokens"]) -> "InputOverrides":
        return jax.tree.map(lambda x: gather_slots(x, jnp.expand_dims(ordinals, range(2, x.ndim))), self)
