"""Synchronize the start and end of a distributed run. Results are exchanged through its output directory."""

import atexit
import hashlib
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import jax

from mti_models.errors import MTIError, get_first_line
from mti_models.jax_compat import create_distributed_client, detect_cluster, disable_preemption_service

_TIMEOUT_SECONDS = 14 * 24 * 3600  # for the slowest process; heartbeats detect a crash within minutes
_PROXY_EXCLUSION_VARIABLE = "no_grpc_proxy"


class ProcessGroup:
    """The processes of a run. The group contains only this process until `join` is called."""

    def __init__(self) -> None:
        self.rank, self.size, self._exchange_ids = 0, 1, count()
        # A private client: with JAX's global client, orbax would save only the arrays of rank 0.
        self._connection = create_distributed_client()

    def join(self, coordinator: str | None, size: int | None, rank: int | None) -> None:
        """Connect to the other processes. An argument that is None comes from Slurm or Open MPI."""
        if coordinator is not None:
            _parse_address(coordinator)
        jax.local_devices()  # initialize all local devices; connecting first would assign one per process
        try:
            coordinator, size, rank = detect_cluster(coordinator, size, rank)
            # JAX's default is every interface, and the service has no authentication.
            bind_address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or coordinator
            if rank == 0 and bind_address:
                _require_bindable(bind_address)
            # JAX would catch SIGTERM, and so outlive a cancelled job. A run can be interrupted safely.
            with disable_preemption_service(), _bypass_proxy(coordinator):
                self._connection.initialize(
                    coordinator,
                    size,
                    rank,
                    cluster_detection_method="deactivate",  # it would change `jax_cuda_visible_devices`
                    shutdown_timeout_seconds=_TIMEOUT_SECONDS,
                    coordinator_bind_address=bind_address,
                )
        except MTIError:
            raise
        except (ValueError, RuntimeError) as error:
            raise MTIError(
                f"can't connect to the other processes ({get_first_line(error)}); start them with srun or "
                "mpirun, or pass --coordinator, --processes and a unique --process to each"
            ) from error
        self.rank, self.size = self._connection.process_id, self._connection.num_processes
        atexit.register(self.disconnect)  # a failing process then prints its error and lets the others finish

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @contextmanager
    def synchronize_processes(self) -> Iterator[None]:
        """Wait at a barrier on exit, and raise `MTIError` if the block failed in another process."""
        try:
            yield
        except BaseException:  # including KeyboardInterrupt, or the other processes would block
            self._find_mismatched_ranks(b"failed")
            raise
        if failed_ranks := self._find_mismatched_ranks(b"ready"):
            raise MTIError(f"run setup failed in the processes with ranks {failed_ranks}; see their stderr")

    def require_same_manifest(self, manifest: bytes) -> None:
        """Raise `MTIError` unless all processes have the same serialized `manifest`."""
        if ranks := self._find_mismatched_ranks(manifest):
            raise MTIError(
                f"process {ranks[0]} has another run manifest than process {self.rank}; use the same "
                "command, files, library versions and device type in all processes"
            )

    def disconnect(self) -> None:
        """Wait until every process has finished or failed, and disconnect."""
        self._connection.shutdown()

    def _find_mismatched_ranks(self, value: bytes) -> list[int]:
        """Return the ranks whose `value` differs. All processes must call this in the same order."""
        if (client := self._connection.client) is None:
            return []
        prefix, digest = f"mti_jax/{next(self._exchange_ids)}", hashlib.sha256(value).hexdigest()
        client.key_value_set(f"{prefix}/{self.rank}", digest)
        return [
            rank
            for rank in range(self.size)
            if client.blocking_key_value_get(f"{prefix}/{rank}", 1000 * _TIMEOUT_SECONDS) != digest
        ]


def _parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise MTIError(f"--coordinator {address} is not allowed; use the HOST:PORT of process 0")
    return host.strip("[]"), int(port)


def _require_bindable(address: str) -> None:
    """Raise unless this machine can listen on `address`. JAX would crash the process instead."""
    host, port = _parse_address(address)
    errors: list[Exception] = []
    try:
        for family, *_, socket_address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
            try:
                return socket.create_server(socket_address, family=family).close()
            except OSError as error:  # a hostname may also resolve to an address that isn't local
                errors.append(error)
    except (OSError, UnicodeError) as error:
        errors.append(error)
    raise MTIError(
        f"process 0 can't listen on {address} ({get_first_line(errors[0])}); set --coordinator to an address "
        "of its machine with an unused port"
    )


@contextmanager
def _bypass_proxy(address: str | None) -> Iterator[None]:
    """Connect to `address` directly. gRPC would use the HTTP proxy, and abort the process if it refuses."""
    previous_value = os.environ.get(_PROXY_EXCLUSION_VARIABLE)
    if address is not None:
        os.environ[_PROXY_EXCLUSION_VARIABLE] = _parse_address(address)[0]
    try:
        yield
    finally:
        os.environ.pop(_PROXY_EXCLUSION_VARIABLE, None)
        if previous_value is not None:
            os.environ[_PROXY_EXCLUSION_VARIABLE] = previous_value
