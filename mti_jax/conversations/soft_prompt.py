"""Tokens whose input embeddings are overridden."""

from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float

from mti_jax.inputs.segments import Segment, encode_segments
from mti_jax.inputs.tokenization import check_model
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel


def encode_continuation(lm: LanguageModel, text: str) -> tuple[int, ...]:
    """Tokenize `text` as a continuation, without merging it with adjacent text."""
    if not isinstance(text, str) or not text:
        raise MTIError(f"text={text!r} is not allowed as a source; use a non-empty string")
    return tuple(encode_segments(lm, [Segment(text)], is_continuation=True).tokens)


@dataclass(frozen=True, eq=False, repr=False)
class SoftPrompt:
    """Text that a conversation shows as `tokens`, and that the model reads as `embeddings`.

    Attributes:
        tokens: The token ids.
        embeddings: The input embedding of each token.
    """

    tokens: tuple[int, ...]
    embeddings: Float[np.ndarray, "tokens hidden"]

    cells = None
    limits = (-np.inf, np.inf)  # the range of `point`

    @classmethod
    def of(cls, lm: LanguageModel, text: str) -> Self:
        """Create a soft prompt with the unchanged input embeddings of `text`.

        Raises:
            MTIError: If `lm` isn't a decoder, or `text` is empty.
        """
        check_model(lm, "a soft prompt", "decoder")
        tokens = encode_continuation(lm, text)
        return cls(tokens, np.asarray(lm.model.embedder.embed_tokens(jnp.array(tokens))))

    def __repr__(self) -> str:
        return f"SoftPrompt({len(self.tokens)} tokens, RMS {self.rms:.3g})"

    @property
    def rms(self) -> float:
        """The root mean square of the embeddings."""
        return float(np.sqrt(np.square(self.embeddings).mean()))

    @property
    def places(self) -> np.ndarray:
        return np.arange(len(self.tokens))

    @property
    def vectors(self) -> Float[np.ndarray, "tokens 1 hidden"]:
        return np.asarray(self.embeddings, np.float32)[:, None]

    @property
    def point(self) -> Float[np.ndarray, "tokens hidden"]:
        """The parameters that training optimizes, which are the embeddings."""
        return self.embeddings

    def at(self, point: Float[ArrayLike, "tokens hidden"]) -> Self:
        """Return a copy with the embeddings `point`."""
        return replace(self, embeddings=np.array(point, np.float32))

    def moved(self, change: Float[ArrayLike, "tokens hidden"]) -> Self:
        """Return a copy with `change` added to the embeddings."""
        if np.shape(change) != self.embeddings.shape:
            raise MTIError(f"the change has the shape {np.shape(change)}; use {self.embeddings.shape}")
        return self.at(self.embeddings + np.asarray(change, np.float32))
