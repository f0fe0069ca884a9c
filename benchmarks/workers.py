"""Worker processes that can time out, crash or be suspended without ending the benchmark."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

_POLL_SECONDS = 0.1
_MAX_MESSAGE_LENGTH = 160
TOTAL_TIMEOUT_MESSAGE = "total timeout reached"


class WorkerError(Exception):
    """A call in a worker raised an exception, timed out or ended the process."""


class Worker:
    """A Python process that runs pickled calls. Its process group includes the compilers that it starts."""

    def __init__(self, environment: dict[str, str], deadline: float) -> None:
        self._connection, child_connection = multiprocessing.Pipe()
        with child_connection:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.workers", str(child_connection.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment,
                pass_fds=[child_connection.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # stdout is reserved for the table
                process_group=0,
            )
        self._deadline = deadline
        self.is_suspended = self.is_closed = False
        self.busy_seconds = 0.0  # spent in calls, excluding suspensions

    def call(self, function: Callable[..., Any], *arguments: Any, timeout: float) -> Any:
        """Return `function(*arguments)`. A failure closes the worker, as a CUDA error outlives its call."""
        try:
            self._connection.send((function, arguments))
            self._wait_for_reply(timeout)
            result = self._connection.recv()
        except (EOFError, OSError):
            result = WorkerError(_describe_exit(self._process.wait()))
        except WorkerError as error:
            result = error
        if isinstance(result, WorkerError):
            self.close()
            raise result
        return result

    def _wait_for_reply(self, timeout: float) -> None:
        limit, has_reply = self.busy_seconds + timeout, False
        while not has_reply:
            start = time.monotonic()
            if start > self._deadline:
                raise WorkerError(TOTAL_TIMEOUT_MESSAGE)
            if self.busy_seconds > limit:
                raise WorkerError("row timeout reached")
            has_reply = self._connection.poll(_POLL_SECONDS)
            if not self.is_suspended:
                self.busy_seconds += time.monotonic() - start

    def set_suspended(self, is_suspended: bool) -> None:
        self.is_suspended = is_suspended
        self._send_signal(signal.SIGSTOP if is_suspended else signal.SIGCONT)

    def close(self) -> None:
        self._send_signal(signal.SIGKILL)
        self.is_closed = True
        self._process.wait()

    def _send_signal(self, signal_number: int) -> None:
        if not self.is_closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal_number)


class WorkerPool:
    """Starts workers, and gives one of them exclusive use of the machine for a timed call."""

    def __init__(self, total_timeout: float) -> None:
        self._deadline = time.monotonic() + total_timeout
        self._workers: list[Worker] = []
        self._lock = threading.Lock()

    def start_worker(self, environment: dict[str, str]) -> Worker:
        with self._lock:
            if time.monotonic() > self._deadline:
                raise WorkerError(TOTAL_TIMEOUT_MESSAGE)
            self._workers.append(Worker(environment, self._deadline))
            return self._workers[-1]

    @contextmanager
    def suspend_others(self, active_worker: Worker) -> Iterator[None]:
        with self._lock:
            other_workers = [worker for worker in self._workers if worker is not active_worker]
            for worker in other_workers:
                worker.set_suspended(True)
            try:
                yield
            finally:
                for worker in other_workers:
                    worker.set_suspended(False)

    def close(self) -> None:
        """Kill every worker, and refuse to start more."""
        self._deadline = 0.0
        for worker in self._workers:
            worker.close()


def _describe_exit(exit_code: int) -> str:
    if exit_code == -signal.SIGKILL:
        return "process killed by SIGKILL, possibly out of memory"
    if exit_code < 0:
        return f"process killed by {signal.Signals(-exit_code).name}"
    return f"process exited with code {exit_code}"


def serve_calls(connection: Connection) -> None:
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            return
        try:
            function, arguments = pickle.loads(request)
            connection.send(function(*arguments))
        except Exception as error:
            traceback.print_exc()
            message = " ".join(f"{type(error).__name__}: {error}".split())
            connection.send(WorkerError(message[:_MAX_MESSAGE_LENGTH]))


if __name__ == "__main__":
    # Imported by name, so that the parent unpickles `benchmarks.workers.WorkerError`, not `__main__`'s.
    from benchmarks import workers

    workers.serve_calls(Connection(int(sys.argv[1])))
