"""The memory that this process may use on a device, and the errors for work that needs more."""

import ctypes
import platform
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import jax
import numpy as np
import psutil
from jax.typing import DTypeLike

from mti_models.errors import MTIError, get_first_line

_PROC_DIRECTORY = Path("/proc/self")


class _Limit(NamedTuple):
    total_bytes: int
    free_bytes: int


class _CgroupFiles(NamedTuple):
    limit: str
    usage: str
    reclaimable_key: str  # in memory.stat: page cache that counts as usage, but is dropped on demand


_CGROUP_FILES = {
    "cgroup": _CgroupFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "total_{}_file"),
    "cgroup2": _CgroupFiles("memory.max", "memory.current", "{}_file"),
}


def get_free_memory() -> int:
    """Return the bytes that can still be allocated on one device, under the tightest limit."""
    return max(0, min(limit.free_bytes for limit in _read_limits()))


def get_total_memory() -> int:
    """Return the tightest limit on one device, in bytes. It doesn't depend on what is allocated."""
    return min(limit.total_bytes for limit in _read_limits())


def uses_host_memory() -> bool:
    return not jax.local_devices()[0].memory_stats()


def require_memory(byte_count: float, subject: str, remedy: str) -> None:
    """Raise `MTIError` unless `byte_count` bytes are free on each device."""
    _require_bytes(get_free_memory, byte_count, subject, remedy)


def require_host_memory(byte_count: float, subject: str, remedy: str) -> None:
    """Raise `MTIError` unless `byte_count` bytes are free on the host, for NumPy arrays."""
    _require_bytes(_get_free_host_memory, byte_count, subject, remedy)


def _get_free_host_memory() -> int:
    return max(0, min(limit.free_bytes for limit in _read_host_limits()))


def _require_bytes(get_free_bytes: Callable[[], int], byte_count: float, subject: str, remedy: str) -> None:
    # Repeated copies of a cache fragment the heap, which would otherwise grow until no memory is free.
    if byte_count <= get_free_bytes() and psutil.Process().memory_info().rss <= _get_free_host_memory():
        return
    trim_heap()
    if byte_count > (free_bytes := get_free_bytes()):
        raise MTIError(
            f"{subject} would take about {_format_bytes(byte_count)} of memory, and "
            f"{_format_bytes(free_bytes)} is free; {remedy}"
        )


@contextmanager
def translate_memory_errors(remedy: str) -> Iterator[None]:
    """Raise `MTIError`, ending in `remedy`, in place of a failed allocation on the host or on a device."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        if not _is_out_of_memory(error):
            raise
        # An interactive session keeps the last traceback, whose frames hold the failed call's arrays.
        traceback.clear_frames(error.__traceback__)
        raise MTIError(f"out of memory ({get_first_line(error).rstrip('.')}); {remedy}") from error


def suggest_smaller_weights(dtype: DTypeLike) -> str:
    """Return the remedy for weights of `dtype` that don't fit."""
    dtype_hint = 'dtype="bfloat16", or ' if dtype == np.float32 else ""
    return f"load the model with {dtype_hint}a higher tensor_parallel on a machine with several accelerators"


def trim_heap() -> None:
    """Return freed memory to the operating system. glibc retains it, and it then counts as used."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, jax.errors.JaxRuntimeError):
        # A computation whose input could not be allocated fails with the status INTERNAL.
        return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()
    # jaxlib's fast dispatch path reports a status as a ValueError.
    return isinstance(error, MemoryError) or str(error).startswith("RESOURCE_EXHAUSTED")


def _read_limits() -> list[_Limit]:
    if stats := jax.local_devices()[0].memory_stats():
        return [_Limit(stats["bytes_limit"], stats["bytes_limit"] - stats["bytes_in_use"])]
    return _read_host_limits()


def _read_host_limits() -> list[_Limit]:
    host = psutil.virtual_memory()
    return [_Limit(host.total, host.available), *_read_cgroup_limits(host.total), *_read_process_limits()]


def _read_process_limits() -> Iterator[_Limit]:
    if sys.platform != "linux":  # other systems lack these limits, or don't enforce them
        return
    import resource

    for kind, usage_field in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield _Limit(limit, limit - getattr(psutil.Process().memory_info(), usage_field))


def _read_cgroup_limits(host_bytes: int) -> Iterator[_Limit]:
    for directory, files in _find_cgroups(_PROC_DIRECTORY):
        # Without a limit, the file is absent, or holds "max" or a number above the host's memory.
        with suppress(OSError, ValueError):
            if (limit := int((directory / files.limit).read_text())) < host_bytes:
                stats = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
                keys = map(files.reclaimable_key.format, ("active", "inactive"))
                reclaimable_bytes = sum(int(stats.get(key, 0)) for key in keys)
                yield _Limit(limit, limit - int((directory / files.usage).read_text()) + reclaimable_bytes)


@cache
def _find_cgroups(proc_directory: Path) -> list[tuple[Path, _CgroupFiles]]:
    """Return the directories of this process's memory cgroup and its ancestors, all of whose limits apply."""
    try:
        memberships, mounts = ((proc_directory / name).read_text() for name in ("cgroup", "mountinfo"))
    except OSError:
        return []
    paths = {}
    for _, controllers, name in (line.split(":", 2) for line in memberships.splitlines()):
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(name)
    cgroups = []
    for fields in map(str.split, mounts.splitlines()):
        (root, mount_point), filesystem = fields[3:5], fields[fields.index("-") + 1]
        if filesystem in paths and (filesystem == "cgroup2" or "memory" in fields[-1].split(",")):
            # A container may mount only its own subtree.
            path = paths[filesystem]
            relative = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
            directories = (Path(mount_point, ancestor) for ancestor in (relative, *relative.parents))
            cgroups += [(directory, _CGROUP_FILES[filesystem]) for directory in directories]
    return cgroups


def _format_bytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.3g} MB"
