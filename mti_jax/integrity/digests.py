"""The keyed digests of format version 1, which docs/integrity.md specifies.

A digest is BLAKE3 of some data, keyed by the keyed BLAKE3 of a JSON header. The header's first item names the
kind of digest, and the rest fixes how the data is split into arrays. Hashing the header apart keeps the data
aligned to BLAKE3's chunks, which it then hashes several at a time.
"""

import hmac
import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import lazy_loader
import numpy as np

from mti_models.errors import MTIError

blake3 = lazy_loader.load("blake3")

Arrays = Mapping[str, np.ndarray]

_KEY_CONTEXT = "mti-cache-seal/1"
_encode_json = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


class KeyedHash:
    """BLAKE3 under a derived key, so that a digest means nothing to another user of the same key."""

    def __init__(self, key: bytes) -> None:
        if not isinstance(key, bytes | bytearray) or not key:
            # The message omits the value, which is a secret.
            problem = "is empty" if isinstance(key, bytes | bytearray) else f"is a {type(key).__name__}"
            raise MTIError(f"key {problem}; give secret bytes, such as secrets.token_bytes(32)")
        self._key = blake3.blake3(key, derive_key_context=_KEY_CONTEXT).digest()

    def start_message(self, header: str) -> Any:
        return blake3.blake3(key=blake3.blake3(header.encode(), key=self._key).digest())

    def hash_manifest(self, fields: Mapping[str, Any]) -> str:
        state = self.start_message('["manifest"]')
        state.update(_encode_json(fields).encode())
        return state.hexdigest()


class RowHash:
    """The digests of one row, each of which binds the model and a prefix of the row's tokens."""

    def __init__(self, keyed_hash: KeyedHash, model_id: str, tokens: Sequence[int]) -> None:
        self._keyed_hash, self.tokens = keyed_hash, np.array(tokens, "<i8")
        self._header = _encode_json(["tokens", model_id.encode(errors="surrogatepass").hex()])
        self._context_digests: dict[int, str] = {}
        self._state, self._hashed_count = keyed_hash.start_message(self._header), 0

    def hash_context(self, token_count: int) -> str:
        """Return the digest of the model and the first `token_count` tokens, continuing the previous one."""
        if token_count not in self._context_digests:
            if token_count < self._hashed_count:
                self._state, self._hashed_count = self._keyed_hash.start_message(self._header), 0
            self._state.update(self.tokens[self._hashed_count : token_count].tobytes())
            self._context_digests[token_count], self._hashed_count = self._state.hexdigest(), token_count
        return self._context_digests[token_count]

    def hash_arrays(self, part: str, layer: int, window: int, start: int, stop: int, arrays: Arrays) -> str:
        """Return the digest of `arrays`, which belong to the positions [start, stop) of a layer."""
        items = sorted(arrays.items())
        layout = _encode_layout(*[(name, array.dtype, array.shape) for name, array in items])
        context = self.hash_context(max(stop, 0))
        state = self._keyed_hash.start_message(
            f'["{part}",{layer},{window},{start},{stop},"{context}",{layout}]'
        )
        for _, array in items:
            state.update(view_bytes(array).data)
        return state.hexdigest()


def view_bytes(array: np.ndarray) -> np.ndarray:
    """Return the bytes in row-major order. Only a strided array is copied."""
    return array.ravel().view(np.uint8)


def has_set_bits(array: np.ndarray) -> bool:
    """Return whether any bit is set, as it is in -0.0."""
    return bool(np.count_nonzero(view_bytes(array)))


def compare_digests(first: str | None, second: str | None) -> bool:
    """Return whether they are equal, in a time that doesn't depend on where they differ."""
    return hmac.compare_digest(first or "", second or "")


@lru_cache(256)
def _encode_layout(*layout: tuple[str, np.dtype, tuple[int, ...]]) -> str:
    return _encode_json([(name, dtype.name, shape) for name, dtype, shape in layout])
