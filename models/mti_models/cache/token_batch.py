"""The ordinals, positions and padding of the tokens in one pass."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mti_models.cache.indexing import NO_EXPIRY
from mti_models.cache.input_overrides import InputOverrides


class TokenBatch(NamedTuple):
    """Each row has ascending ordinals, and its padding follows its tokens.

    The ordinals are consecutive, except in a pass that overwrites stored entries and records nothing.
    """

    ordinals: Int[Array, "batch tokens"]
    positions: Int[Array, "batch tokens *axes"]
    token_mask: Bool[Array, "batch tokens"]  # false for padding
    long_rope: Bool[Array, "batch"]
    until: Int[Array, "batch tokens"] | None = None  # the expiry of tokens that have no slots
    deepstack_features: Float[Array, "batch tokens layers hidden"] | None = None  # added to layers' outputs
    image_starts: Int[Array, "batch tokens"] | None = None  # tokens with equal values attend bidirectionally

    @classmethod
    def build(
        cls, ordinals: Array, token_mask: Array, long_rope: Array, overrides: InputOverrides | None = None
    ) -> "TokenBatch":
        _, vectors, position_shifts, image_offsets = (overrides or InputOverrides()).gather(ordinals)
        return cls(
            ordinals,
            ordinals if position_shifts is None else ordinals[..., None] + position_shifts,
            token_mask,
            long_rope,
            deepstack_features=None if vectors is None or vectors.shape[2] == 1 else vectors[:, :, 1:],
            image_starts=None if image_offsets is None else ordinals - image_offsets,
        )

    def select_tokens(self, index: slice | Array) -> "TokenBatch":
        return jax.tree.map(lambda x: x[:, index] if x.ndim > 1 else x, self)

    @property
    def slots(self) -> Int[Array, "batch tokens"]:
        """The slot of each token. That of padding is out of range, so a scatter drops it."""
        return jnp.where(self.token_mask, self.ordinals, NO_EXPIRY)

    @property
    def token_counts(self) -> Int[Array, "batch"]:
        return self.token_mask.sum(1, dtype=jnp.int32)
