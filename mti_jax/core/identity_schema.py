"""A model's identity as a validated record. It is separate so that conversations don't import pydantic."""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import jax
from pydantic import BaseModel

from mti_jax.core.model_identity import compute_weights_fingerprint, describe_model
from mti_models.language_model import LanguageModel
from mti_models.transformer import Transformer


class ModelIdentity(BaseModel):
    """The fields that a checkpoint's header has for its model, without those of the tokenizer."""

    name: str
    weights: str  # from `compute_weights_fingerprint`
    identity: dict[str, Any]  # from `describe_model`


_identities: WeakKeyDictionary[Transformer, ModelIdentity] = WeakKeyDictionary()


def identify_model(lm: LanguageModel) -> ModelIdentity:
    """Compute a model's identity once, since a sweep binds each of its settings."""
    if lm.model not in _identities:
        with jax.ensure_compile_time_eval():
            weights, identity = compute_weights_fingerprint(lm), describe_model(replace(lm, tokenizer=None))
        _identities[lm.model] = ModelIdentity(name=lm.name, weights=weights, identity=identity)
    return _identities[lm.model]
