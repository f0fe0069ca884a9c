"""The manifest: its schema, its reader, and its own digest."""

import json
import os
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, ValidationError

from mti_jax.core.errors import translate_errors
from mti_jax.integrity.digests import KeyedHash, compare_digests
from mti_jax.io.file_contents import read_text
from mti_models.errors import MTIError

FORMAT_NAME, FORMAT_VERSION = "mti-cache-seal", 1
MAX_POSITION = 2**31 - 1
MAX_MANIFEST_BYTES = 256_000_000  # about four million digests

ManifestSource = Mapping[str, Any] | str | bytes | os.PathLike[str]
Span = tuple[int, int]  # the positions [start, stop)
_Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
_Count = Annotated[int, Field(ge=0, le=MAX_POSITION)]


class _Record(BaseModel, strict=True, extra="forbid"):
    pass


class SealedLayer(_Record):
    """The digests of one row of one layer."""

    window: _Count  # 0 if there is none
    start: Annotated[int, Field(ge=-MAX_POSITION, le=MAX_POSITION)]  # negative for left padding
    entries: Annotated[list[_Digest], Field(fail_fast=True)]  # one for each span of `list_spans`
    state: _Digest | None
    cross: _Digest | None

    def index_digests(self, length: int, block_size: int) -> dict[Span, str]:
        spans = list_spans(self.start, length, self.window, block_size)
        if len(spans) != len(self.entries):
            raise MTIError(f"manifest has {len(self.entries)} digests in a layer that needs {len(spans)}")
        return dict(zip(spans, self.entries, strict=True))


class SealedRow(_Record):
    length: _Count
    context: _Digest  # of the model and all of the row's tokens
    layers: Annotated[list[SealedLayer], Field(fail_fast=True)]


class Manifest(_Record):
    format: str
    version: int
    block_size: Annotated[int, Field(ge=1, le=MAX_POSITION)]
    rows: Annotated[list[SealedRow], Field(fail_fast=True)]
    mac: _Digest  # of all other fields

    @classmethod
    def sign_rows(cls, keyed_hash: KeyedHash, block_size: int, rows: list[SealedRow]) -> Self:
        manifest = cls(
            format=FORMAT_NAME, version=FORMAT_VERSION, block_size=block_size, rows=rows, mac="0" * 64
        )
        manifest.mac = manifest._compute_mac(keyed_hash)
        return manifest

    def is_authentic(self, keyed_hash: KeyedHash) -> bool:
        """No length or size in the manifest may be used before this is true."""
        return compare_digests(self.mac, self._compute_mac(keyed_hash))

    def _compute_mac(self, keyed_hash: KeyedHash) -> str:
        return keyed_hash.hash_manifest(self.model_dump(exclude={"mac"}))


def list_spans(start: int, stop: int, window: int, block_size: int) -> list[Span]:
    """Split [start, stop) at the multiples of `block_size`.

    A windowed layer has a span for each entry, since what remains of a block must be verifiable after the
    window has dropped any part of it.
    """
    size = 1 if window else block_size
    return (
        list(pairwise([start, *range(start // size * size + size, stop, size), stop])) if start < stop else []
    )


def read_manifest(parameter_name: str, source: ManifestSource) -> Manifest:
    """Validate the structure of a dictionary, of JSON text, or of the JSON file at a path."""
    fields: Any = read_text(Path(source), MAX_MANIFEST_BYTES) if isinstance(source, os.PathLike) else source
    if isinstance(fields, str | bytes | bytearray):
        if len(fields) > MAX_MANIFEST_BYTES:
            raise MTIError(f"{parameter_name} is over the limit of {MAX_MANIFEST_BYTES:,} bytes")
        description = (
            f"{parameter_name} {source} is not valid JSON"
            if isinstance(source, os.PathLike)
            else f"{parameter_name}={source!r:.60} is not valid JSON (give a file's name as a Path)"
        )
        with translate_errors(description, ValueError, RecursionError):
            fields = json.loads(fields)
    if not isinstance(fields, Mapping) or fields.get("format") != FORMAT_NAME:
        raise MTIError(
            f"{parameter_name} is a {type(fields).__name__} without the format {FORMAT_NAME!r}; give the "
            "result of seal_cache, its JSON text, or the Path of that text"
        )
    if (version := fields.get("version")) != FORMAT_VERSION:
        raise MTIError(
            f"{parameter_name} has the format version {version!r:.20}, but this release reads version "
            f"{FORMAT_VERSION}; upgrade mti-jax, or seal the cache again"
        )
    try:
        return Manifest.model_validate(dict(fields))
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        location = ".".join(map(str, first_error["loc"]))
        raise MTIError(f"{parameter_name} is malformed at {location!r:.80}: {first_error['msg']}") from None
