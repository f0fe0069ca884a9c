"""Time one form of a case: "ours", "pytorch" or "compiled". These functions run in a worker process."""

import resource
import signal
import statistics
import sys
import timeit
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.cases import Calls

_MAX_REPEAT_SECONDS = 1.5  # repetition stops once the timed calls add up to this
_SLOW_CALL_SECONDS = 2  # PyTorch's warm-up effects on a CPU are negligible in a call this long
_OVERHEAD_PAIR_COUNT = 7

_calls: Calls = {}


class Measurement(NamedTuple):
    seconds: float
    first_call_seconds: float
    peak_megabytes: float
    overhead: float | None = None  # relative to generation with neither attack nor defense
    is_lower_bound: bool = False  # the call was interrupted after `seconds`


class FirstCall(NamedTuple):
    seconds: float
    is_warm: bool = False  # whether it is comparable to later calls, apart from one-time setup
    is_interrupted: bool = False


class _CallInterrupted(BaseException):
    """Not an `Exception`, so that library code doesn't catch it."""


def build_environment(device: str) -> dict[str, str]:
    return {
        "JAX_PLATFORMS": "cuda,cpu" if device == "cuda" else "cpu",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TRANSFORMERS_VERBOSITY": "error",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def build_cache_environment(cache_directory: Path) -> dict[str, str]:
    """Make JAX store every compiled program in `cache_directory`."""
    return {
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_COMPILATION_CACHE_DIR": str(cache_directory),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def load_case(form: str, model: str, case: Any, device: str) -> None:
    """Load the model, and build the calls that the other functions time."""
    warnings.filterwarnings("ignore", ".*clean score")  # at chance, since the examples are few
    if form == "ours":
        from mti_jax.cli.startup import skip_pytorch_import

        skip_pytorch_import()
    _calls.clear()
    _calls.update(getattr(case, form)(model, device))


def time_first_call(max_seconds: float = 0) -> FirstCall:
    """A nonzero `max_seconds` interrupts the call, and keeps the process with its compiled graphs."""

    def interrupt_call(*_: Any) -> None:
        raise _CallInterrupted

    graph_count = _count_compiled_graphs()
    signal.signal(signal.SIGALRM, interrupt_call)
    try:
        signal.setitimer(signal.ITIMER_REAL, max_seconds)
        seconds = time_call("timed")
    except _CallInterrupted:
        return FirstCall(max_seconds, is_interrupted=True)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return FirstCall(seconds, is_warm=_count_compiled_graphs() == graph_count)


def time_call(name: str) -> float:
    return timeit.timeit(_calls[name], number=1)


def time_later_calls(
    form: str, device: str, first_call: FirstCall, max_repeats: int, with_overhead: bool
) -> Measurement:
    """Return the median duration. `with_overhead` also alternates the call with the "plain" one."""
    if first_call.is_interrupted:
        return Measurement(first_call.seconds, first_call.seconds, get_peak_megabytes(), is_lower_bound=True)
    if form == "compiled" and device == "cuda":
        time_call("timed")  # records the remaining CUDA graphs
    is_warm = first_call.is_warm and form != "ours" and device == "cpu"
    durations = [first_call.seconds] if is_warm and first_call.seconds > _SLOW_CALL_SECONDS else []
    while len(durations) < max_repeats and sum(durations) < _MAX_REPEAT_SECONDS:
        durations.append(time_call("timed"))
    overhead = None
    if with_overhead:
        ratios = [time_call("timed") / time_call("plain") for _ in range(_OVERHEAD_PAIR_COUNT)]
        overhead = statistics.median(ratios) - 1
    return Measurement(statistics.median(durations), first_call.seconds, get_peak_megabytes(), overhead)


def get_peak_megabytes() -> float:
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e6


def _count_compiled_graphs() -> int:
    dynamo_utils = sys.modules.get("torch._dynamo.utils")
    return dynamo_utils.counters["stats"]["unique_graphs"] if dynamo_utils else 0
