"""`seal_cache`: the manifest of a cache, from scratch or from that of its first tokens."""

from numbers import Integral
from typing import Any

from mti_jax.integrity.arguments import build_row_hashes
from mti_jax.integrity.cache_reader import read_stored_rows
from mti_jax.integrity.digests import KeyedHash, RowHash, compare_digests
from mti_jax.integrity.manifest import (
    MAX_POSITION,
    Manifest,
    ManifestSource,
    SealedLayer,
    SealedRow,
    list_spans,
    read_manifest,
)
from mti_jax.integrity.stored_layers import TOKEN_DIFFERENCE, StoredLayer
from mti_models.errors import MTIError

DEFAULT_BLOCK_SIZE = 16


def seal_cache(
    cache: Any,
    key: bytes,
    *,
    tokens: Any,
    model_id: str,
    previous: ManifestSource | None = None,
    block_size: int | None = None,
) -> dict[str, Any]:
    """Compute a keyed digest of each block of a cache, for `verify_cache`.

    A digest binds the block's bytes, layer, position, dtype and shape, `model_id`, and all tokens up to the
    block's end. It shows that a holder of `key` sealed those numbers, not that the model computed them.

    Args:
        cache: An `mti.Cache`, or a dynamic, static or encoder-decoder cache of transformers.
        key: Secret bytes, such as `secrets.token_bytes(32)`. The manifest doesn't contain them.
        tokens: For each row, a list of the ids that the cache holds. In a transformers cache, shorter lists
            are taken to be padded on the left; for any other padding, include its ids.
        model_id: Identifies everything else that the numbers depend on, such as the weights' revision.
        previous: The manifest of this cache before it grew. Its digests are kept, so only new entries and
            an incomplete last block are hashed, and a change to an older block still fails verification.
        block_size: The tokens in a block. By default that of `previous`, or else 16.

    Returns:
        The manifest: a dictionary that `json.dumps` accepts.

    Raises:
        MTIError: If an argument is invalid, `tokens` aren't the cache's, or `previous` has another key,
            model, prefix or layout, or an incomplete last block that has changed.

    Examples:
        >>> key, tokens = b"a secret of at least 16 bytes", [[464, 26450]]
        >>> cache = mti.prefill(lm, tokens, capacity=8)
        >>> manifest = mti.seal_cache(cache, key, tokens=tokens, model_id="distilgpt2")
        >>> _, cache = mti.step(lm, [1364], cache)
        >>> tokens = [[464, 26450, 1364]]
        >>> manifest = mti.seal_cache(cache, key, tokens=tokens, model_id="distilgpt2", previous=manifest)
        >>> manifest["version"], manifest["rows"][0]["length"]
        (1, 3)
    """
    keyed_hash = KeyedHash(key)
    row_hashes = build_row_hashes(keyed_hash, tokens, model_id)
    token_rows = [row_hash.tokens for row_hash in row_hashes]
    stored_rows = read_stored_rows(cache, token_rows, list(map(len, token_rows)))
    if len(stored_rows) != len(row_hashes):
        raise MTIError(
            f"tokens has {len(row_hashes)} rows, but cache has {len(stored_rows)}; give a list of ids for "
            "each row of a filled cache"
        )
    previous_manifest = None if previous is None else _read_previous(previous, keyed_hash, len(row_hashes))
    block_size = _resolve_block_size(block_size, previous_manifest)
    rows = []
    for row, (row_hash, layers) in enumerate(zip(row_hashes, stored_rows, strict=True)):
        previous_row = previous_manifest.rows[row] if previous_manifest else None
        rows.append(_RowSealer(row, row_hash, block_size, previous_row).seal_layers(layers))
    return Manifest.sign_rows(keyed_hash, block_size, rows).model_dump()


def _read_previous(previous: ManifestSource, keyed_hash: KeyedHash, row_count: int) -> Manifest:
    manifest = read_manifest("previous", previous)
    if not manifest.is_authentic(keyed_hash):
        raise MTIError(
            "previous was edited or sealed with another key; give an unchanged manifest and its key"
        )
    if len(manifest.rows) != row_count:
        raise MTIError(f"previous has {len(manifest.rows)} rows, but cache has {row_count}; they must agree")
    return manifest


def _resolve_block_size(block_size: Any, previous: Manifest | None) -> int:
    if block_size is None:
        return previous.block_size if previous else DEFAULT_BLOCK_SIZE
    if (
        isinstance(block_size, bool)
        or not isinstance(block_size, Integral)
        or not 0 < int(block_size) < MAX_POSITION
    ):
        raise MTIError(f"block_size={block_size!r:.80} is not allowed; give an integer from 1 to 2**31 - 2")
    if previous and block_size != previous.block_size:
        raise MTIError(f"block_size={block_size} differs from the {previous.block_size} of previous; omit it")
    return int(block_size)


class _RowSealer:
    def __init__(self, row: int, row_hash: RowHash, block_size: int, previous: SealedRow | None) -> None:
        self._row, self._hash, self._block_size, self._previous = row, row_hash, block_size, previous
        self._length = len(row_hash.tokens)

    def seal_layers(self, layers: list[StoredLayer]) -> SealedRow:
        for index, layer in enumerate(layers):
            self._validate_layer(index, layer)
        if self._previous is None:
            sealed_layers = list(map(self._seal_layer, range(len(layers)), layers))
        else:
            self._validate_previous(self._previous, layers)
            sealed_layers = [
                self._grow_layer(index, layer, self._previous) for index, layer in enumerate(layers)
            ]
        return SealedRow(
            length=self._length, context=self._hash.hash_context(self._length), layers=sealed_layers
        )

    def _validate_layer(self, index: int, layer: StoredLayer) -> None:
        if layer.length != self._length:
            raise MTIError(
                f"tokens[{self._row}] has {self._length} ids, but layer {index} of cache holds "
                f"{layer.length} in that row; give the cached ids, which exclude the last generated token"
            )
        if layer.start > (first_read := layer.find_first_read(layer.window)):
            raise MTIError(
                f"layer {index} of cache lacks the positions {first_read} to {layer.start - 1} of row "
                f"{self._row}; only a sliding window may drop entries"
            )
        if TOKEN_DIFFERENCE in layer.annotations:
            raise MTIError(f"tokens[{self._row}] differs from cache.tokens[{self._row}]; give the cached ids")

    def _validate_previous(self, previous: SealedRow, layers: list[StoredLayer]) -> None:
        if not compare_digests(previous.context, self._hash.hash_context(previous.length)):
            raise MTIError(
                f"previous has another model_id, or its {previous.length} tokens don't start "
                f"tokens[{self._row}]; give the manifest of this cache before it grew"
            )
        windows, previous_windows = ([layer.window for layer in group] for group in (layers, previous.layers))
        if windows != previous_windows:
            raise MTIError(
                f"the layers of cache have the windows {windows!r:.80}, but those of previous have "
                f"{previous_windows!r:.80} (0 means none); they must agree"
            )

    def _seal_layer(self, index: int, layer: StoredLayer) -> SealedLayer:
        spans = list_spans(layer.start, layer.length, layer.window, self._block_size)
        return SealedLayer(
            window=layer.window,
            start=layer.start,
            entries=[layer.hash_span(self._hash, index, *span) for span in spans],
            state=layer.hash_state(self._hash, index),
            cross=layer.hash_cross(self._hash, index),
        )

    def _grow_layer(self, index: int, layer: StoredLayer, previous: SealedRow) -> SealedLayer:
        """Keep every digest that still applies: hashing again would seal any change since `previous`."""
        sealed = previous.layers[index]
        digests = sealed.index_digests(previous.length, self._block_size)
        start = max(layer.start, sealed.start)
        spans = list_spans(start, layer.length, layer.window, self._block_size)
        for span in spans:
            if span in digests:
                continue
            old_span = span[0], previous.length
            if span[0] < previous.length and not compare_digests(
                digests.get(old_span), layer.hash_span(self._hash, index, *old_span)
            ):
                raise MTIError(
                    f"the positions {span[0]} to {previous.length - 1} of row {self._row} in layer {index} "
                    "have changed since previous sealed them; compute the cache again"
                )
            digests[span] = layer.hash_span(self._hash, index, *span)
        return SealedLayer(
            window=layer.window,
            start=start,
            entries=[digests[span] for span in spans],
            state=sealed.state if layer.length == previous.length else layer.hash_state(self._hash, index),
            cross=sealed.cross,
        )
