"""Describe the machine, and measure its memory bandwidth and its matrix multiplication rate."""

import os
import platform
import re
import subprocess
import timeit
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

_VECTOR_EXTENSIONS = ("avx", "avx2", "fma", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve", "bf16")
_LIBRARIES = ("jax", "jaxlib", "flax", "torch", "transformers")


class Gpu(NamedTuple):
    name: str
    gigabytes: float


class Rates(NamedTuple):
    bytes_per_second: float
    flops_per_second: dict[str, float]  # by dtype

    def __str__(self) -> str:
        flops = (f"{rate / 1e9:.0f} GFLOP/s in {dtype}" for dtype, rate in self.flops_per_second.items())
        return ", ".join([f"{self.bytes_per_second / 1e9:.0f} GB/s", *flops])


def query_gpu() -> Gpu:
    """Describe the first visible NVIDIA GPU, without creating a CUDA context."""
    gpu_id = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = ["nvidia-smi", f"--id={gpu_id}", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        name, mebibytes = subprocess.check_output(query, text=True).rsplit(",", 1)
        return Gpu(name, float(mebibytes) * 2**20 / 1e9)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"--device cuda needs an NVIDIA GPU, but nvidia-smi failed: {error}") from error


def describe_machine(gpu: Gpu | None) -> str:
    cpu_info = path.read_text() if (path := Path("/proc/cpuinfo")).exists() else ""
    name_match = re.search(r"^model name\s*: (.+)", cpu_info, re.MULTILINE)
    cpu_name = name_match[1] if name_match else platform.processor() or platform.machine()
    flags = set(cpu_info.split())
    extensions = ", ".join(name for name in _VECTOR_EXTENSIONS if name in flags) or "unknown"
    versions = ", ".join(f"{name} {_get_version(name)}" for name in _LIBRARIES)
    lines = [
        *([f"GPU: {gpu.name}, {gpu.gigabytes:.0f} GB"] if gpu else []),
        f"Processor: {cpu_name}, {os.cpu_count()} cores; vector extensions: {extensions}",
        f"Libraries: Python {platform.python_version()}, {versions}",
    ]
    return "\n".join(f"- {line}" for line in lines)


def _get_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def initialize_backends(device: str) -> None:
    """Do the slow imports of `measure_rates` ahead, so that other workers are suspended only briefly."""
    import jax.numpy as jnp
    import torch

    torch.zeros(1, device=device)
    jnp.zeros(1)


def measure_rates(device: str) -> Rates:
    """Take the faster of PyTorch and JAX, at reading a large matrix and at multiplying two."""
    import jax
    import jax.numpy as jnp
    import torch

    from mti_models.ops.linalg import einsum_float32

    tall_size, square_size = (1 << 17, 1024) if device == "cpu" else (1 << 20, 8192)
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    multiply = jax.jit(lambda left, right: einsum_float32("ri,io->ro", left, right))

    def time_matmul(row_count: int, inner_size: int, column_count: int, dtype: str) -> float:
        left, right = (
            torch.rand(shape, device=device, dtype=getattr(torch, dtype))
            for shape in ((row_count, inner_size), (inner_size, column_count))
        )
        # The layout of `nn.Linear`. Without bfloat16 instructions, the other one is far slower in bfloat16.
        weight = right.T.contiguous()
        torch_seconds = _time_fastest_call(lambda: (left @ weight.T, synchronize()))
        jax_operands = jnp.from_dlpack(left), jnp.from_dlpack(right)
        return min(torch_seconds, _time_fastest_call(lambda: multiply(*jax_operands).block_until_ready()))

    float32_rate, bfloat16_rate = (
        4 * square_size**3 / time_matmul(square_size, square_size, 2 * square_size, dtype)
        for dtype in ("float32", "bfloat16")
    )
    return Rates(
        4 * tall_size * 1024 / time_matmul(tall_size, 1024, 1, "float32"),
        # Without bfloat16 instructions, the fastest method is to convert the operands to float32.
        {"float32": float32_rate, "bfloat16": max(bfloat16_rate, float32_rate)},
    )


def _time_fastest_call(call: Callable[[], Any]) -> float:
    return min(timeit.repeat(call, number=1, repeat=7))
