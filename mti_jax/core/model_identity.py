"""Identify the model that a stored cache, source or perturbation depends on.

The keys below are stored in checkpoints. Keep them and their values when a config's fields change. A new key
is compatible, since only the keys that a checkpoint has are compared.
"""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mti_jax.core.digests import compute_json_digest
from mti_models.config import LayerConfig, TransformerConfig
from mti_models.language_model import LanguageModel
from mti_models.layers.linear import Linear

_PROBE_TEXT = "The Ferry's  log,\n\tno. 1234567: naïve ﬁsh 鯨 🐳!"  # exercises normalization and splitting
_SAMPLES_PER_WEIGHT = 64
_PROBE_TOKEN_COUNT = 512
_FLOAT_TOLERANCE = 1e-5  # relative; RoPE frequencies are computed, so their last bits depend on the platform


def compute_weights_fingerprint(lm: LanguageModel) -> str:
    """Hash a sample of every matrix, which distinguishes a model from its fine-tuned versions."""
    # Format 1 samples a linear map as (inputs, outputs).
    matrices = [
        (parameter.get_value(), isinstance(module, Linear))
        for _, module in nnx.iter_modules(lm.model)
        for parameter in vars(module).values()
        if isinstance(parameter, nnx.Param) and parameter.ndim == 2
    ]
    samples = sorted(np.asarray(_sample_matrix(*matrix), "<f4").tobytes() for matrix in matrices)
    return f"{lm.model.dtype}:{hashlib.sha256(b''.join(samples)).hexdigest()}"


@jax.jit(static_argnums=1)
def _sample_matrix(weight: jax.Array, transposed: bool) -> jax.Array:
    order = slice(None, None, -1 if transposed else 1)
    rows, columns = (
        np.random.RandomState(0).randint(weight.shape[order], size=(_SAMPLES_PER_WEIGHT, 2)).T[order]
    )
    return weight[rows, columns].astype(jnp.float32)


def describe_model(lm: LanguageModel) -> dict[str, Any]:
    """Return JSON values that don't depend on the model's path, its devices or its context length."""
    vectors = jax.device_get([weight for weight in jax.tree.leaves(lm.model) if weight.ndim == 1])
    identity = {
        "weights.norms_and_biases": compute_json_digest(_summarize_vectors(vectors)),
        **describe_config(lm.config),
    }
    return identity | {f"tokenizer.{key}": value for key, value in _iterate_tokenizer(lm.tokenizer)}


def describe_config(config: TransformerConfig) -> dict[str, Any]:
    """Return the part of `describe_model` that needs neither weights nor a tokenizer."""
    return {f"config.{key}": value for key, value in _iterate_settings(config)}


def find_different_key(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str | None:
    """Return the first key of both results of `describe_model` whose values differ."""
    return next((key for key in stored if key in current and not _is_equal(stored[key], current[key])), None)


def _is_equal(stored: Any, current: Any) -> bool:
    if not all(isinstance(value, float | list) for value in (stored, current)):
        return stored == current
    return np.shape(stored) == np.shape(current) and np.allclose(stored, current, _FLOAT_TOLERANCE, atol=0)


def _summarize_vectors(vectors: list[np.ndarray]) -> list[int]:
    """Return a checksum of the numbers, which doesn't depend on their order or on how they are grouped."""
    words = np.concatenate([np.zeros(0), *vectors], dtype=np.float32, casting="unsafe").view(np.uint32)
    return [int((words.astype(np.uint64) ** power).sum()) for power in (1, 2)]


def _iterate_settings(config: TransformerConfig) -> Iterator[tuple[str, Any]]:
    """Yield the settings that change the output without changing a weight."""
    yield from {
        "layer_count": len(config.layers),
        "activation": config.activation,
        "norm": config.norm,
        "norm_eps": config.norm_eps,
        "post_norm": config.post_norm,
        "input_norms": config.input_norms,
        "value_norm": config.value_norm,
        "embedding_scale": config.embedding_scale,
        "input_scale": config.input_scale,
        "residual_scale": config.residual_scale,
        "parallel_residual": config.parallel_residual,
        "head_scale": config.head_scale,
        "logit_cap": config.logit_cap,
        "position_offset": config.position_offset,
    }.items()
    for index, layer in enumerate(config.layers):
        yield from ((f"layers.{index}.{key}", value) for key, value in _describe_layer(layer).items())
    if vision := config.vision:
        yield from {
            "vision.token": vision.token,
            "vision.norm_eps": vision.norm_eps,
            "vision.bidirectional": vision.bidirectional,
            "vision.deepstack_layers": list(vision.deepstack_layers),
        }.items()
    for prefix, part in (("encoder", config.encoder), ("vision.encoder", vision and vision.transformer)):
        yield from ((f"{prefix}.{key}", value) for key, value in (_iterate_settings(part) if part else ()))


def _describe_layer(layer: LayerConfig) -> dict[str, Any]:
    rope = layer.rope
    return {
        "heads": layer.heads,
        "kv_heads": layer.kv_heads,
        "head_dim": layer.head_dim,
        "scale": layer.scale,
        "window": layer.window,
        "causal": layer.causal,
        "bucket_distance": layer.buckets and layer.buckets.max_distance,
        "rope_frequencies": rope and list(rope.frequencies),
        "rope_long_frequencies": rope and list(rope.long_frequencies or ()),
        "rope_switch": rope and rope.switch,
        "rope_amplitude": rope and rope.amplitude,
        "rope_interleaved": rope and rope.interleaved,
        "score_cap": layer.score_cap,
        "mixer": _describe_part(layer.mixer),
        "feed_forward": _describe_part(layer.feed_forward),
        "rope_axes": rope and list(rope.axes or ()),
    }


def _describe_part(part: Any) -> str | None:
    return part and compute_json_digest(asdict(part))


def _iterate_tokenizer(tokenizer: Any) -> Iterator[tuple[str, str]]:
    if tokenizer is None:  # token ids need none
        return
    vocabulary = sorted((token_id, token) for token, token_id in tokenizer.get_vocab().items())
    sample = "".join(token for _, token in vocabulary[:: max(1, len(vocabulary) // _PROBE_TOKEN_COUNT)])
    token_ids = tokenizer([_PROBE_TEXT, sample], add_special_tokens=False, verbose=False).input_ids
    yield "vocabulary", compute_json_digest(vocabulary)
    yield "segmentation", compute_json_digest(token_ids)
    yield "chat_template", compute_json_digest(tokenizer.chat_template)
