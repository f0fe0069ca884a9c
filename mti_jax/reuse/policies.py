"""Repair policies, which select the reused tokens to recompute in their new context."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from mti_jax.core.spec import Spec, number, validate_number
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

TokenMask = Bool[np.ndarray, " tokens"]


@dataclass(frozen=True)
class ReusedTokens:
    """The tokens of one prompt's chunks, in order. Each array has one value for each token.

    Attributes:
        ids: The token ids.
        ordinals: The index in the joined cache.
        chunk_indices: The index of the token's chunk, among the prompt's chunks.
        offsets: The index within that chunk.
        deviations: The squared distance between the stored key and the key of a fresh read, summed over the
            KV heads of the policy's `check_layer`. None if it has no such layer.
        rng: A generator that depends only on the seed and the example.
    """

    ids: Int[np.ndarray, " tokens"]
    ordinals: Int[np.ndarray, " tokens"]
    chunk_indices: Int[np.ndarray, " tokens"]
    offsets: Int[np.ndarray, " tokens"]
    deviations: Float[np.ndarray, " tokens"] | None
    rng: np.random.RandomState

    def __len__(self) -> int:
        return len(self.ids)

    def select_top(self, scores: Float[ArrayLike, " tokens"], share: float) -> TokenMask:
        """Select the `int(share * tokens)` highest scores, and at least one unless `share` is 0.

        Of equal scores, the earlier token is selected. NaN counts as the highest score.
        """
        share = validate_number("share", share, float, high=1)
        order = np.argsort(-np.nan_to_num(np.asarray(scores, float), nan=np.inf), kind="stable")
        return np.argsort(order) < max(int(share * len(self)), share > 0)


class RepairPolicy(Spec):
    """Base of the policies that `join_chunks` takes. A subclass, a dataclass, defines `select_tokens`."""

    @property
    def check_layer(self) -> int | None:
        """The layer that gives `ReusedTokens.deviations`. The layers below it recompute every token."""
        return None

    def select_tokens(self, tokens: ReusedTokens) -> TokenMask:
        """Return whether to recompute each of one prompt's reused tokens. It runs on the host, with NumPy."""
        raise NotImplementedError(f"{type(self).__name__} must define select_tokens(self, tokens)")


class NoRepair(RepairPolicy):
    """Recompute nothing, so that no chunk's entries depend on the text before it."""

    def select_tokens(self, tokens: ReusedTokens) -> TokenMask:
        return np.zeros(len(tokens), bool)


class EPIC(RepairPolicy):
    """Recompute the first tokens of each chunk, which had become attention sinks (arXiv:2410.15332).

    Attributes:
        tokens: How many tokens of each chunk to recompute.
    """

    tokens: int = number(default=16)

    def select_tokens(self, tokens: ReusedTokens) -> TokenMask:
        return tokens.offsets < self.tokens


class CacheBlend(RepairPolicy):
    """Recompute the tokens whose keys deviate most from a fresh read (arXiv:2405.16444), as LMCache does.

    Unlike LMCache, it also stores the fresh entries of the layers below `layer`. At the default, that is
    layer 0 alone, whose entries don't depend on the context.

    Attributes:
        share: The fraction of the chunks' tokens to recompute, over all chunks together.
        layer: The layer whose keys are compared.
    """

    share: float = number(default=0.15, high=1)
    layer: int = number(default=1, traced=False)

    @property
    def check_layer(self) -> int:
        return self.layer

    def select_tokens(self, tokens: ReusedTokens) -> TokenMask:
        assert tokens.deviations is not None
        return tokens.select_top(tokens.deviations, self.share)


class RandomRepair(RepairPolicy):
    """Recompute random tokens, as a control. With one seed, a larger share includes a smaller one's tokens.

    Attributes:
        share: The fraction of the chunks' tokens to recompute, over all chunks together.
    """

    share: float = number(high=1)

    def select_tokens(self, tokens: ReusedTokens) -> TokenMask:
        return tokens.select_top(tokens.rng.random_sample(len(tokens)), self.share)


class FullRepair(RepairPolicy):
    """Recompute every token, which equals a fresh read."""

    def select_tokens(self, tokens: ReusedTokens) -> TokenMask:
        return np.ones(len(tokens), bool)


def validate_policy(lm: LanguageModel, repair: Any) -> int | None:
    """Return the policy's `check_layer`. `lm` needs no weights."""
    if not isinstance(repair, RepairPolicy) or type(repair).select_tokens is RepairPolicy.select_tokens:
        raise MTIError(
            f"repair={repair!r:.80} is not allowed; use NoRepair(), EPIC(), CacheBlend(), FullRepair(), "
            "RandomRepair(share), or an instance of your own RepairPolicy that defines select_tokens"
        )
    if repair.check_layer is None:
        return None
    return validate_number(f"{type(repair).__name__}'s layer", repair.check_layer, int, high=lm.n_layers - 1)
