"""The arguments that sealing and verifying share."""

from typing import Any

from mti_jax.core.errors import translate_errors
from mti_jax.integrity.digests import KeyedHash, RowHash
from mti_models.cache.transformers_reader import read_integer_rows
from mti_models.errors import MTIError


def build_row_hashes(keyed_hash: KeyedHash, tokens: Any, model_id: str) -> list[RowHash]:
    """Validate `tokens` and `model_id`, and return the hash of each row."""
    if not isinstance(model_id, str):
        raise MTIError(f"model_id={model_id!r:.80} is not allowed; give a string that identifies the weights")
    with translate_errors("tokens must be 64-bit signed integers", OverflowError):
        return [RowHash(keyed_hash, model_id, row) for row in read_integer_rows("tokens", tokens)]
