"""Release compiled programs before there are too many, and guard the memory of public calls.

JAX keeps every program that it compiles. On the CPU each holds tens to thousands of memory maps, and Linux
aborts a process that exceeds `vm.max_map_count`. Released programs reload from the persistent cache.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

import jax
from jax.extend.backend import get_backend

from mti_models.device_memory import get_total_memory, translate_memory_errors, trim_heap, uses_host_memory

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

LOWER_BATCH_SIZE = "lower batch_size, or use fewer tokens"
REDUCE_ROW_COUNT = "use fewer rows, or a lower capacity"

_MAX_PROGRAM_COUNT = 1024
_PROGRAM_BYTES = 3e6  # on average on the CPU, with its traces
_MAX_MEMORY_FRACTION = 0.25
_MAX_MAP_FRACTION = 0.6  # of those available; the rest are for what compiles before the next check

_is_inside_public_call = ContextVar("is_inside_public_call", default=False)
_retains_programs = ContextVar("retains_programs", default=False)


@dataclass
class _Counts:
    checked_programs: int = 0  # at the last check
    # What the last release left. The limits apply on top, or a process near them would release at each check.
    retained_programs: int = 0
    retained_maps: int = 0


_counts = _Counts()


def guard_memory(remedy: str) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Decorate a public call: release excess programs first, and raise `MTIError` if it runs out of memory.

    Args:
        remedy: Names the setting to change. In nested calls, the outermost one's is used.
    """

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @wraps(function)
        def call_guarded(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            release_excess_programs()
            if _is_inside_public_call.get():
                return function(*args, **kwargs)
            with _set_flag(_is_inside_public_call), translate_memory_errors(remedy):
                # Dispatch is asynchronous, so a failed allocation only raises once its result is awaited.
                return jax.block_until_ready(function(*args, **kwargs))

        return call_guarded

    return decorate


def release_excess_programs() -> None:
    """Release all compiled programs if there are too many. It takes microseconds unless some are new."""
    if _retains_programs.get() or (program_count := count_programs()) == _counts.checked_programs:
        return
    available_maps = _read_map_limit() - _counts.retained_maps
    if (
        program_count - _counts.retained_programs > _get_program_limit()
        or count_memory_maps() - _counts.retained_maps > _MAX_MAP_FRACTION * available_maps
    ):
        if isinstance(jax.device_put(0), jax.core.Tracer):  # an enclosing `jit` is filling the caches
            return
        jax.clear_caches()
        trim_heap()
        program_count = _counts.retained_programs = count_programs()
        _counts.retained_maps = count_memory_maps()
    _counts.checked_programs = program_count


@contextmanager
def retain_programs() -> Iterator[None]:
    """Release nothing within the context, so that a timed call finds what its warm-up compiled."""
    with _set_flag(_retains_programs):
        yield


def count_programs() -> int:
    return len(get_backend().live_executables())


def count_memory_maps() -> int:
    """Return 0 on systems other than Linux."""
    try:
        return Path("/proc/self/maps").read_bytes().count(b"\n")
    except OSError:
        return 0


def _get_program_limit() -> float:
    if not uses_host_memory():
        return _MAX_PROGRAM_COUNT
    return min(_MAX_PROGRAM_COUNT, _MAX_MEMORY_FRACTION * get_total_memory() / _PROGRAM_BYTES)


@cache
def _read_map_limit() -> int:
    try:
        return int(Path("/proc/sys/vm/max_map_count").read_text())
    except OSError:
        return 65_530  # Linux's default


@contextmanager
def _set_flag(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)
