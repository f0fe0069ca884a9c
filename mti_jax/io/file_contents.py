"""Read a local file as bytes or as text, within size limits."""

import gzip
import os
import zlib
from pathlib import Path

from mti_models.errors import MTIError, get_first_line

MAX_FILE_BYTES = 2_000_000_000  # after decompression
# Text compresses by a factor of 3 to 10. A small file may exceed the ratio, up to the allowance.
_MAX_GZIP_RATIO = 100
_GZIP_ALLOWANCE_BYTES = 100_000_000
_GZIP_MAGIC = b"\x1f\x8b"
_BLOCK_BYTES = 1 << 20


def get_format_suffix(path: Path) -> str:
    """Return the suffix that names the file's format, in lower case: ".csv" for `a.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_bytes(path: Path, max_bytes: int = MAX_FILE_BYTES) -> bytearray:
    """Return the content of a file or a pipe, decompressed if it is in gzip format."""
    limit_description = f"is over the limit of {max_bytes:,} bytes for such a file"
    content = bytearray()
    try:
        with path.open("rb") as file:
            if (stored_bytes := os.fstat(file.fileno()).st_size) > max_bytes:
                raise MTIError(f"{path} {limit_description}")
            is_compressed = file.peek(2).startswith(_GZIP_MAGIC)
            max_expanded_bytes = max(_GZIP_ALLOWANCE_BYTES, _MAX_GZIP_RATIO * stored_bytes)
            if is_compressed and max_expanded_bytes < max_bytes:
                max_bytes = max_expanded_bytes
                limit_description = (
                    f"expands past {max_bytes:,} bytes; the limit for gzip is {_MAX_GZIP_RATIO} times the "
                    f"file's size, or {_GZIP_ALLOWANCE_BYTES:,} bytes if that is more, so decompress it first"
                )
            stream = gzip.GzipFile(fileobj=file) if is_compressed else file
            while block := stream.read(_BLOCK_BYTES):
                content += block
                if len(content) > max_bytes:
                    raise MTIError(f"{path} {limit_description}")
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or get_first_line(error)
        raise MTIError(f"can't read {path}: {reason}") from error
    return content


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    """Return the text of a UTF-8, UTF-16 or Windows-1252 file, with "\\n" as every line ending."""
    from charset_normalizer import from_bytes

    # `chunk_size=0` turns off the scoring of samples, which takes a short UTF-8 text such as "→" for
    # Windows-1252. The result is the first encoding that decodes the whole file.
    match = from_bytes(
        read_bytes(path, max_bytes),
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        threshold=1.0,
        steps=1,
        chunk_size=0,
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise MTIError(f"{path} is not in UTF-8, UTF-16 or Windows-1252; save it as UTF-8 text")
    if "\0" in (text := str(match)):
        raise MTIError(
            f"{path} holds NUL bytes, as binary files and UTF-16 without a byte-order mark do; "
            "save it as UTF-8 text"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")
