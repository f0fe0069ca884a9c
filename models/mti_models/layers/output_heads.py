"""From the last block's output to logits."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from mti_models.config import TransformerConfig
from mti_models.layers.embedding import Embedder, Embedding
from mti_models.layers.linear import Linear
from mti_models.layers.mlp import ACTIVATIONS
from mti_models.layers.normalization import Norm, apply_optional_norm
from mti_models.ops.backend import get_backend


class OutputHead(nnx.Module):
    """The weights after the last block. `Unembedding` applies them."""

    def __init__(self, config: TransformerConfig, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        def create_linear(output_size: int) -> Linear:
            return Linear(config.hidden_size, output_size, bias=True, dtype=dtype, rngs=rngs)

        self.kind, self.scale, self.logit_cap = config.head, config.head_scale, config.logit_cap
        self.pooler_activation = config.pooler_activation
        self.norm = (
            None if config.post_norm else Norm(config.hidden_size, config.norm, config.norm_eps, dtype=dtype)
        )
        is_untied = config.head == "tokens" and not config.tied_head
        self.tokens = (
            Embedding(config.vocab_size, config.hidden_size, dtype=dtype, rngs=rngs) if is_untied else None
        )
        self.pooler = create_linear(config.hidden_size) if config.head == "classes" else None
        self.classifier = create_linear(len(config.labels)) if config.head == "classes" else None
        self.span = create_linear(2) if config.head == "span" else None


class Unembedding(NamedTuple):
    """An output head with the embedder, whose token table it uses if it has none of its own."""

    head: OutputHead
    embedder: Embedder

    def normalize(self, hidden: Float[Array, "*lead hidden"]) -> Float[Array, "*lead hidden"]:
        """Return what transformers calls the last hidden state."""
        return apply_optional_norm(self.head.norm, hidden)

    @jax.named_scope("logits")
    def compute_logits(self, hidden: Float[Array, "*lead hidden"]) -> Float[Array, "*lead outputs"]:
        """Return the logits of the next token, of the classes, or of a span's start and end."""
        head, hidden = self.head, self.normalize(hidden)
        if head.pooler is not None and head.classifier is not None:
            return head.classifier(ACTIVATIONS[head.pooler_activation](head.pooler(hidden)))
        if head.span is not None:
            return head.span(hidden)
        return self.bind_tokens(None)(hidden)

    @property
    def vocab_size(self) -> int:
        return self.embedder.tokens.weight.shape[0]

    def bind_tokens(self, token_ids: Int[Array, "selected"] | None) -> Callable[[Array], Array]:
        """Return a function from normalized hidden states to the logits of `token_ids`, or of all tokens."""
        head = self.head
        table = (self.embedder.tokens if head.tokens is None else head.tokens).weight.get_value()
        table = table if token_ids is None else get_backend().gather(table, token_ids)

        def project(normalized: Array) -> Array:
            logits = get_backend().matmul(normalized * head.scale, table)
            return head.logit_cap * jnp.tanh(logits / head.logit_cap) if head.logit_cap else logits

        return project
