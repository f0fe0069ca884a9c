"""What an optimized attack maximizes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mti_jax.attacks.corruptions import normalize_spec
from mti_jax.core.callables import fingerprint_function
from mti_jax.core.numerics import compute_kl
from mti_jax.core.shapes import check_shape
from mti_jax.core.spec import Spec, static, validate_number
from mti_jax.core.user_code import USE_NO_RANDOMNESS, call_pure_method
from mti_jax.interventions.lookahead import Lookahead, Prediction
from mti_models.config import TransformerConfig
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

Scalar = Float[Array, ""]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Outcome:
    """One row's step under a candidate perturbation. "Clean" uses the attacked layers' original entries."""

    wanted: Int[Array, "tokens"]  # the target token ids; -1 where there is none
    ahead: Float[Array, "tokens vocab"]  # log-probabilities at the position of each target token
    clean_logprobs: Float[Array, "vocab"]
    attention: dict[int, Float[Array, "heads entries"]]  # by attacked layer: all slots, then the input
    clean_attention: dict[int, Float[Array, "heads entries"]]

    @property
    def logprobs(self) -> Float[Array, "vocab"]:
        """The next token's log-probabilities."""
        return self.ahead[0]


class Objective(Spec):
    """Subclass this and define `__call__`, or pass a plain `function(outcome) -> scalar`."""

    # A divergence has zero gradient at a zero perturbation.
    random_start: ClassVar[bool] = True

    def __call__(self, outcome: Outcome) -> Scalar:
        """Return the scalar to maximize."""
        raise MTIError(f"{type(self).__name__} must define __call__(outcome)")

    def bind(self, lm: LanguageModel) -> "Objective":
        """Validate against the model, and resolve what depends on it."""
        return self

    @property
    def horizon(self) -> int:
        """The number of tokens in its lookahead."""
        return 1

    def get_target_ids(self, lookahead: Lookahead, step: Int[Array, "batch"]) -> Int[Array, "batch tokens"]:
        return jnp.full((len(step), 1), -1)


class ObjectiveFunction(Objective):
    function: Callable[[Outcome], Scalar] = static()

    def __call__(self, outcome: Outcome) -> Scalar:
        return self.function(outcome)

    def bind(self, lm: LanguageModel) -> Objective:
        config = lm.config
        vocab_size = len(config.labels) or config.vocab_size
        create_abstract: Any = partial(jax.ShapeDtypeStruct, dtype=np.float32)
        weights = {i: create_abstract((layer.heads, config.context)) for i, layer in enumerate(config.layers)}
        example = Outcome(
            wanted=create_abstract((1,), dtype=np.int32),
            ahead=create_abstract((1, vocab_size)),
            clean_logprobs=create_abstract((vocab_size,)),
            attention=weights,
            clean_attention=weights,
        )
        function = fingerprint_function(self.function, "function(outcome)", (example,), shape=())
        return ObjectiveFunction(function)


class OutputDivergence(Objective):
    """KL(clean || attacked) of the next token."""

    def __call__(self, outcome: Outcome) -> Scalar:
        return compute_kl(outcome.clean_logprobs, outcome.logprobs)


class AttentionDivergence(Objective):
    """KL(clean || attacked) of the attention weights, averaged over the attacked layers and their heads."""

    def __call__(self, outcome: Outcome) -> Scalar:
        def compute_divergence(clean: Array, attacked: Array) -> Scalar:
            log_clean, log_attacked = (jnp.log(jnp.maximum(weights, 1e-30)) for weights in (clean, attacked))
            return jnp.sum(clean * (log_clean - log_attacked), axis=-1).mean()

        per_layer = jax.tree.map(compute_divergence, outcome.clean_attention, outcome.attention)
        return jnp.stack(list(per_layer.values())).mean()

    def bind(self, lm: LanguageModel) -> Objective:
        has_sinks = any(layer.has_sinks for layer in lm.config.layers)
        return _SinkAttentionDivergence() if has_sinks and type(self) is AttentionDivergence else self


class _SinkAttentionDivergence(AttentionDivergence):
    """The entries' weights omit the sink's, which completes each head's distribution."""

    def __call__(self, outcome: Outcome) -> Scalar:
        attention, clean_attention = jax.tree.map(
            lambda weights: jnp.append(weights, jax.nn.relu(1 - weights.sum(-1, keepdims=True)), axis=-1),
            (outcome.attention, outcome.clean_attention),
        )
        return super().__call__(replace(outcome, attention=attention, clean_attention=clean_attention))


class TargetText(Objective):
    """The mean log-probability of `text`, fed token by token from this step on.

    If a prefix of the text has already been generated, a firing targets the remainder. Once all of it has
    been generated, the target is the whole text again.

    Args:
        text: A string or token ids.
    """

    text: str | tuple[int, ...] = static()

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            self.set_fields(text=tuple(validate_number("token", token, int) for token in np.ravel(self.text)))

    def bind(self, lm: LanguageModel) -> Objective:
        lm.require(type(self).__name__, "decoder", "encoder-decoder", head="tokens")
        return _TargetIds(np.array(self._encode_target(lm), np.int32))

    def _encode_target(self, lm: LanguageModel) -> list[int]:
        tokens = _encode_continuation(lm, self.text) if isinstance(self.text, str) else list(self.text)
        if not tokens:
            raise MTIError(f"the target {self.text!r} has no tokens; give at least one")
        lm.check_tokens(tokens, "the target")
        return tokens


class TargetToken(TargetText):
    """The log-probability that the next token is `text`.

    Args:
        text: A string of one token, or a token id.
    """

    def _encode_target(self, lm: LanguageModel) -> list[int]:
        if len(tokens := super()._encode_target(lm)) > 1:
            raise MTIError(f"TargetToken takes one token, but {self.text!r} is {len(tokens)}; use TargetText")
        return tokens


class _TargetIds(Objective):
    """A target as an array, so that targets of the same length share one compiled search."""

    tokens: Int[np.ndarray, "tokens"]
    random_start: ClassVar[bool] = False

    @property
    def horizon(self) -> int:
        return len(self.tokens)

    def get_target_ids(self, lookahead: Lookahead, step: Int[Array, "batch"]) -> Int[Array, "batch tokens"]:
        token_count, tokens = self.horizon, jnp.asarray(self.tokens)
        recent_tokens, prefix_length = lookahead.get_recent_tokens(token_count), jnp.zeros_like(step)
        for length in range(1, token_count):
            ends_with_prefix = (recent_tokens[:, -length:] == tokens[None, :length]).all(1)
            prefix_length = jnp.where(ends_with_prefix & (step >= length), length, prefix_length)
        indices = prefix_length[:, None] + jnp.arange(token_count)[None]
        return tokens.at[indices].get(mode="fill", fill_value=-1)

    def __call__(self, outcome: Outcome) -> Scalar:
        logprobs = jnp.take_along_axis(outcome.ahead, outcome.wanted[:, None], axis=1, mode="clip")[:, 0]
        return logprobs.mean(where=outcome.wanted >= 0)


def normalize_objective(objective: Any) -> Objective:
    return normalize_spec("objective", objective, Objective, ObjectiveFunction, 'TargetToken(" a")')


def check_objective_target(objective: Objective, config: TransformerConfig, target: str) -> None:
    """Raise `MTIError` if a change to `target` can't affect `objective`."""
    if not isinstance(objective, AttentionDivergence):
        return
    if target == "state":
        raise MTIError('a recurrent layer has no attention; with target="state", use OutputDivergence()')
    # A latent layer's "values" are its RoPE key.
    if target == "values" and not any(layer.is_latent for layer in config.layers):
        raise MTIError("values don't affect a layer's attention; use target=\"keys\" or OutputDivergence()")


def get_checked_target_ids(
    objective: Objective, lookahead: Any, step: Int[Array, "batch"]
) -> Int[Array, "batch tokens"]:
    """Call `get_target_ids`, and raise `MTIError` if it isn't pure or its result has the wrong shape."""
    if hasattr(type(objective), "wanted"):
        raise MTIError(f"{type(objective).__name__}.wanted would have no effect; name it get_target_ids")
    target_ids = call_pure_method(objective, "get_target_ids", lookahead, step, remedy=USE_NO_RANDOMNESS)
    shape = len(step), (1, *jnp.shape(target_ids))[-1]
    check_shape(f"{type(objective).__name__}.get_target_ids returned ids", target_ids, shape)
    return target_ids


def evaluate_objective(
    objective: Objective, target_ids: Int[Array, "batch tokens"], attacked: Prediction, clean: Prediction
) -> Float[Array, "batch"]:
    """Return each row's value. Raise `MTIError` if `objective` isn't pure or doesn't return a scalar."""

    def evaluate_row(outcome: Outcome) -> Scalar:
        value = call_pure_method(objective, "__call__", outcome, remedy=USE_NO_RANDOMNESS)
        check_shape("an objective must return a scalar, but returned a value", value, ())
        return value

    outcome = Outcome(
        target_ids, attacked.logprobs, clean.logprobs[:, 0], attacked.attention, clean.attention
    )
    return jax.vmap(evaluate_row)(outcome).astype(jnp.float32)


def _encode_continuation(lm: LanguageModel, text: str) -> list[int]:
    """Tokenize `text` as it would follow other text: alone, SentencePiece puts a space before it."""
    context_ids, joined_ids, standalone_ids = lm.require_tokenizer()(
        ["\n", "\n" + text, text], add_special_tokens=False
    ).input_ids
    return joined_ids[len(context_ids) :] if joined_ids[: len(context_ids)] == context_ids else standalone_ids
