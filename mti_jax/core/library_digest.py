"""The identity of this library's code. The package's version stays the same between commits."""

import hashlib
from functools import cache
from pathlib import Path

import mti_models


@cache
def compute_library_digest() -> str:
    """Return the SHA-256 digest of both packages' Python files, which is equal in a wheel and in a clone."""
    digest = hashlib.sha256()
    for directory in (Path(__file__).parents[1], Path(mti_models.__file__).parent):
        sources = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*.py")}
        for name, path in sorted(sources.items()):
            if name.removesuffix(".py").replace("/", "_").isidentifier():  # not an editor's backup
                digest.update(f"{name}\0{path.read_text(encoding='utf-8')}\0".encode())
    return digest.hexdigest()
