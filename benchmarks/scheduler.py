"""Run the rows in worker processes. Compilations may overlap, but a timed call has the machine to itself."""

import math
import os
import threading
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from benchmarks import floor, machine, timing
from benchmarks.cases import Case, Startup
from benchmarks.suites import Row
from benchmarks.workers import Worker, WorkerError, WorkerPool

_USABLE_GPU_FRACTION = 0.94  # the remainder is for the processes' CUDA contexts
_TIMED_CALLS_TIMEOUT_FRACTION = 0.25  # of `row_timeout`, since a hang there also stalls concurrent rows


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    max_repeats: int = 3
    concurrency: int = 1  # above 1, that many jobs load and compile at once, each in a new process
    gpu_gigabytes: float = math.inf
    row_timeout: float = math.inf  # for each side of a row, excluding the time that it is suspended
    total_timeout: float = math.inf
    with_memory: bool = False
    tiny_shapes: bool = False  # applies to random weights


@dataclass
class RowResult:
    row: Row
    outcomes: dict[str, timing.Measurement | WorkerError] = field(default_factory=dict)  # by form
    shape: floor.ModelShape | None = None


class _Job(NamedTuple):
    """Forms of one row that run in the same process. Jobs with equal `worker_key` reuse that process."""

    result: RowResult
    forms: tuple[str, ...]
    worker_key: Hashable


class Scheduler:
    def __init__(self, settings: Settings, temporary_directory: Path) -> None:
        self._settings, self._directory = settings, temporary_directory
        self._pool = WorkerPool(settings.total_timeout)
        self._executor = ThreadPoolExecutor(settings.concurrency + (os.cpu_count() or 1))
        self._workers: dict[Hashable, Worker] = {}
        self._checkpoints: dict[str, Future[str]] = {}
        self._checkpoints_lock = threading.Lock()
        self.rates = self._executor.submit(self._measure_rates)

    def close(self) -> None:
        self._pool.close()
        self._executor.shutdown(cancel_futures=True)

    def run_rows(self, rows: list[Row]) -> Iterator[RowResult]:
        """Start the rows in order, and yield each as it ends."""
        pending = deque(job for index, row in enumerate(rows) for job in self._plan_jobs(index, row))
        if self._settings.concurrency == 1:
            wait([self.rates])
            self._precompile(list(pending))
        running: dict[Future[None], _Job] = {}
        while pending or running:
            while pending and self._has_capacity([*running.values(), pending[0]]):
                job = pending.popleft()
                running[self._executor.submit(self._run_job, job)] = job
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                future.result()
                job = running.pop(future)
                remaining_jobs = [*pending, *running.values()]
                is_reused = any(other.worker_key == job.worker_key for other in remaining_jobs)
                if not is_reused and job.worker_key in self._workers:
                    self._workers.pop(job.worker_key).close()
                if not any(other.result is job.result for other in remaining_jobs):
                    yield job.result

    def _plan_jobs(self, row_index: int, row: Row) -> Iterator[_Job]:
        result, case = RowResult(row), row.case
        form_groups = [row.forms[:1], row.forms[1:]]
        if self._settings.with_memory:
            form_groups = [(form,) for form in row.forms]
        for forms in filter(None, form_groups):
            if isinstance(case, Startup):
                worker_key: Hashable = ("startup", case.has_full_cache)
            elif self._settings.concurrency > 1 or (self._settings.with_memory and forms != ("compiled",)):
                worker_key = (row_index, forms)
            elif "compiled" in forms:
                worker_key = ("compiled", row.model, case.dtype, case.kind == "optimize")
            else:
                worker_key = (forms, row.model)
            yield _Job(result, forms, worker_key)

    def _has_capacity(self, jobs: list[_Job]) -> bool:
        gigabytes = sum(job.result.row.process_gigabytes for job in jobs)
        fits_memory = gigabytes <= _USABLE_GPU_FRACTION * self._settings.gpu_gigabytes
        return len(jobs) == 1 or (len(jobs) <= self._settings.concurrency and fits_memory)

    def _precompile(self, jobs: list[_Job]) -> None:
        """Run `torch.compile` in one process per core before any timing, as it is mostly single-threaded."""
        jobs_by_worker = defaultdict(list)
        for job in reversed(jobs):  # the deeper model is listed last, and takes longest
            if "compiled" in job.forms:
                jobs_by_worker[job.worker_key].append(job)
        free_cores = threading.Semaphore(os.cpu_count() or 1)

        def compile_graphs(worker_jobs: list[_Job]) -> None:
            with free_cores, suppress(WorkerError):  # the row's own job repeats and reports a failure
                for job in worker_jobs:
                    row, timeout = job.result.row, self._settings.row_timeout
                    model, worker = self._resolve_model(row), self._get_worker(job)
                    arguments = ("compiled", model, _shorten_case(row.case), self._settings.device)
                    worker.call(timing.load_case, *arguments, timeout=timeout)
                    worker.call(timing.time_call, "timed", timeout=timeout)

        with ThreadPoolExecutor(max(len(jobs_by_worker), 1)) as executor:
            try:
                list(executor.map(compile_graphs, jobs_by_worker.values()))
            except BaseException:  # after Ctrl-C, the executor would wait for the compilations
                self._pool.close()
                raise

    def _run_job(self, job: _Job) -> None:
        result, remaining_seconds = job.result, self._settings.row_timeout
        for form in job.forms:
            worker, start_seconds = None, 0.0
            try:
                model, worker = self._resolve_model(result.row), self._get_worker(job)
                start_seconds = worker.busy_seconds
                time_limit = start_seconds + remaining_seconds
                result.outcomes[form] = self._measure_form(worker, result, form, model, time_limit)
            except WorkerError as error:
                result.outcomes[form] = error
            remaining_seconds -= worker.busy_seconds - start_seconds if worker else 0

    def _measure_form(
        self, worker: Worker, result: RowResult, form: str, model: str, time_limit: float
    ) -> timing.Measurement:
        """`time_limit` is the value of `worker.busy_seconds` at which the form times out."""
        row, settings, ours = result.row, self._settings, result.outcomes.get("ours")
        is_concurrent, with_overhead = settings.concurrency > 1, row.with_overhead and form == "ours"
        is_capped = form == "pytorch" and isinstance(ours, timing.Measurement)
        max_seconds = row.max_eager_ratio * ours.seconds if is_capped else 0

        def get_timeout() -> float:
            return time_limit - worker.busy_seconds

        worker.call(timing.load_case, form, model, row.case, settings.device, timeout=get_timeout())
        if isinstance(row.case, Case) and not result.shape:
            result.shape = worker.call(floor.read_model_shape, model, timeout=get_timeout())
        first_call = worker.call(timing.time_first_call, max_seconds, timeout=get_timeout())
        if with_overhead:
            worker.call(timing.time_call, "plain", timeout=get_timeout())
        timeout = get_timeout()
        if is_concurrent:
            timeout = min(timeout, _TIMED_CALLS_TIMEOUT_FRACTION * settings.row_timeout)
            first_call = first_call._replace(is_warm=False)  # it overlapped other processes
        with self._pool.suspend_others(worker):
            arguments = (form, settings.device, first_call, settings.max_repeats, with_overhead)
            return worker.call(timing.time_later_calls, *arguments, timeout=timeout)

    def _get_worker(self, job: _Job) -> Worker:
        """Return the job's process, which is started again after a failure."""
        if job.worker_key not in self._workers or self._workers[job.worker_key].is_closed:
            self._workers[job.worker_key] = self._start_worker(job.result.row)
        return self._workers[job.worker_key]

    def _start_worker(self, row: Row | None = None) -> Worker:
        environment = timing.build_environment(self._settings.device)
        environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"
        if row and isinstance(row.case, Startup):
            environment |= timing.build_cache_environment(self._directory / "compilation_cache")
        if self._settings.device == "cuda":
            environment["TORCHINDUCTOR_COMPILE_THREADS"] = "4"
            if row and row.process_gigabytes:  # JAX's pool doubles as it grows, past the reservation
                fraction = min(row.process_gigabytes / self._settings.gpu_gigabytes, _USABLE_GPU_FRACTION)
                environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{fraction:.3f}"
        return self._pool.start_worker(environment)

    def _resolve_model(self, row: Row) -> str:
        """Return the hub id, or the directory of a random checkpoint, which is written on first use."""
        if not row.random_weights:
            return row.model
        with self._checkpoints_lock:
            if row.model not in self._checkpoints:
                self._checkpoints[row.model] = self._executor.submit(self._write_checkpoint, row.model)
        return self._checkpoints[row.model].result()

    def _write_checkpoint(self, model: str) -> str:
        directory, settings = self._directory / model, self._settings
        with closing(self._start_worker()) as worker:
            arguments = (model, directory, settings.device, settings.tiny_shapes)
            worker.call(_save_random_checkpoint, *arguments, timeout=settings.row_timeout)
        return str(directory)

    def _measure_rates(self) -> machine.Rates:
        device, timeout = self._settings.device, self._settings.row_timeout
        with closing(self._start_worker()) as worker:
            worker.call(machine.initialize_backends, device, timeout=timeout)
            with self._pool.suspend_others(worker):
                timeout *= _TIMED_CALLS_TIMEOUT_FRACTION
                return worker.call(machine.measure_rates, device, timeout=timeout)


def _shorten_case(case: Case) -> Case:
    """Return a quick case that compiles the same graphs. Only the optimizer's graph has static shapes."""
    if case.kind == "optimize":
        return case
    row_count = 1 if case.kind == "generate" and case.batch_size == 1 else 5
    return replace(case, kind="generate", batch_size=row_count, max_length=9, new_tokens=2, ragged=False)


def _save_random_checkpoint(model: str, directory: Path, device: str, tiny_shapes: bool) -> None:
    from benchmarks import random_checkpoints  # imports PyTorch, which the parent process doesn't need

    random_checkpoints.save(model, directory, device=device, tiny_shapes=tiny_shapes)
