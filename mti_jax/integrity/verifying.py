"""`verify_cache`: compare a cache with its manifest."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from mti_jax.integrity.arguments import build_row_hashes
from mti_jax.integrity.cache_reader import read_stored_rows
from mti_jax.integrity.digests import KeyedHash, RowHash, compare_digests, has_set_bits
from mti_jax.integrity.manifest import ManifestSource, SealedLayer, SealedRow, read_manifest
from mti_jax.integrity.stored_layers import StoredLayer

Part = Literal["entries", "state", "cross"]
Reason = Literal["changed", "missing", "unsealed", "manifest"]
_Failure = tuple[int, int, Reason, Part]  # the last fields of a `FailedBlock`


class FailedBlock(NamedTuple):
    """Positions of one row and layer that `verify_cache` rejects. They lie in one block if they were sealed.

    Attributes:
        layer: The layer's index.
        row: The row's index.
        start: The first position. Position 0 is the row's first token, so left padding is negative.
        stop: The position after the last.
        reason: "changed" if the numbers, tokens or `model_id` differ from the sealed ones; "missing" if the
            cache lacks the positions; "unsealed" if the manifest does; "manifest" if the manifest was edited
            or has another key.
        part: "entries"; "state" for what has no position, such as a recurrent layer's matrices; or "cross"
            for cross-attention. The last two span the row.
    """

    layer: int
    row: int
    start: int
    stop: int
    reason: Reason
    part: Part = "entries"


def verify_cache(
    cache: Any, manifest: ManifestSource, key: bytes, *, tokens: Any, model_id: str
) -> list[FailedBlock]:
    """Return the blocks of a cache that differ from what `seal_cache` sealed.

    Other tokens, another `model_id` or key, an edited manifest, and other lengths, rows or layers give
    failing blocks. So do entries added since sealing. Entries that a sliding window has dropped are no fault.

    Args:
        cache: An `mti.Cache`, or a dynamic, static or encoder-decoder cache of transformers.
        manifest: The result of `seal_cache`, its JSON text, or the `Path` of a file with that text.
        key: The bytes that sealed the cache.
        tokens: For each row, a list of the ids that the cache should hold, as in `seal_cache`. Take them from
            your own request, not from the cache or its sender.
        model_id: That of the model which is about to read the cache.

    Returns:
        The failing blocks, by row and then by layer: an empty list if none fails.

    Raises:
        MTIError: If an argument has the wrong type, or `manifest` is malformed or of another format version.

    Examples:
        >>> key, tokens = b"a secret of at least 16 bytes", [[464, 26450]]
        >>> cache = mti.prefill(lm, tokens, capacity=8)
        >>> manifest = mti.seal_cache(cache, key, tokens=tokens, model_id="distilgpt2")
        >>> mti.verify_cache(cache, manifest, key, tokens=tokens, model_id="distilgpt2")
        []
        >>> mti.verify_cache(cache.hidden(0, 1, [3]), manifest, key, tokens=tokens, model_id="distilgpt2")
        [FailedBlock(layer=3, row=0, start=0, stop=2, reason='changed', part='entries')]
    """
    keyed_hash = KeyedHash(key)
    row_hashes = build_row_hashes(keyed_hash, tokens, model_id)
    token_rows = [row_hash.tokens for row_hash in row_hashes]
    parsed = read_manifest("manifest", manifest)
    if not parsed.is_authentic(keyed_hash):
        return _reject_rows(read_stored_rows(cache, token_rows, list(map(len, token_rows))))
    # The padding follows from the sealed lengths, so that wrong tokens in one row don't shift the others.
    stored_rows = read_stored_rows(cache, token_rows, [row.length for row in parsed.rows])
    failures: list[FailedBlock] = []
    for row, (layers, sealed, row_hash) in enumerate(zip_longest(stored_rows, parsed.rows, row_hashes)):
        row_hash = row_hash or RowHash(keyed_hash, model_id, [])
        failures += _verify_row(row, layers or [], sealed, row_hash, parsed.block_size)
    return failures


def _reject_rows(stored_rows: list[list[StoredLayer]]) -> list[FailedBlock]:
    return [
        FailedBlock(index, row, 0, layer.length, "manifest")
        for row, layers in enumerate(stored_rows or [[StoredLayer()]])
        for index, layer in enumerate(layers)
    ]


def _verify_row(
    row: int, layers: list[StoredLayer], sealed: SealedRow | None, row_hash: RowHash, block_size: int
) -> Iterator[FailedBlock]:
    token_count = len(row_hash.tokens)
    if sealed is None and not layers:
        yield FailedBlock(0, row, 0, token_count, "missing")
    for index, (layer, sealed_layer) in enumerate(zip_longest(layers, sealed.layers if sealed else [])):
        if sealed is None or sealed_layer is None:
            yield FailedBlock(index, row, 0, layer.length, "unsealed")
            continue
        verifier = _LayerVerifier(index, layer or StoredLayer(), sealed_layer, sealed.length, row_hash)
        for failure in (
            *_merge_within_blocks(verifier.check_sealed_entries(block_size), block_size),
            *verifier.check_other_positions(),
            *verifier.check_state_and_cross(),
        ):
            yield FailedBlock(index, row, *failure)


class _LayerVerifier(NamedTuple):
    layer_index: int
    layer: StoredLayer
    sealed: SealedLayer
    sealed_length: int
    row_hash: RowHash

    def check_sealed_entries(self, block_size: int) -> Iterator[_Failure]:
        layer = self.layer
        # The window is the sealed one, so that a cache can't excuse a loss by claiming a smaller window.
        dropped_stop = min(layer.start, layer.find_first_read(self.sealed.window))
        for (start, stop), digest in self.sealed.index_digests(self.sealed_length, block_size).items():
            if stop <= dropped_stop:
                continue
            if start < layer.start or stop > layer.length:
                yield start, stop, "missing", "entries"
            elif not compare_digests(digest, layer.hash_span(self.row_hash, self.layer_index, start, stop)):
                yield start, stop, "changed", "entries"

    def check_other_positions(self) -> Iterator[_Failure]:
        layer, sealed_start = self.layer, min(self.sealed.start, self.layer.length)
        if layer.start < sealed_start:
            # A conversion fills padding and dropped entries with zeros, which no token attends to.
            entries = layer.slice_entries(layer.start, sealed_start).values()
            if sealed_start > layer.find_first_read(self.sealed.window) or any(map(has_set_bits, entries)):
                yield layer.start, sealed_start, "unsealed", "entries"
        if layer.length > self.sealed_length:
            yield self.sealed_length, layer.length, "unsealed", "entries"
        if (token_count := len(self.row_hash.tokens)) > (length := max(layer.length, self.sealed_length)):
            yield length, token_count, "missing", "entries"

    def check_state_and_cross(self) -> Iterator[_Failure]:
        layer, length = self.layer, self.sealed_length
        if not compare_digests(self.sealed.state, layer.hash_state(self.row_hash, self.layer_index)):
            if layer.length == length:
                yield 0, length, "changed", "state"
            else:
                yield (
                    0,
                    max(length, layer.length),
                    "missing" if layer.length < length else "unsealed",
                    "state",
                )
        if not compare_digests(self.sealed.cross, layer.hash_cross(self.row_hash, self.layer_index)):
            yield 0, length, "changed" if layer.cross else "missing", "cross"


def _merge_within_blocks(failures: Iterable[_Failure], block_size: int) -> list[_Failure]:
    """Join adjacent failures of one reason, since a windowed layer has a digest for each entry."""
    merged: list[_Failure] = []
    for start, stop, reason, part in failures:
        if start % block_size and merged and merged[-1][1:3] == (start, reason):
            start = merged.pop()[0]
        merged.append((start, stop, reason, part))
    return merged
