import contextlib
import functools
import gc
import json
import os
import shutil
import sys

import jax
import psutil
import pytest
import torch
from jax._src import compiler
from jax.experimental.compilation_cache import compilation_cache
from jaxtyping import install_import_hook
from xdist.scheduler import LoadFileScheduling

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
jax.config.update("jax_numpy_rank_promotion", "raise")
# By default, each operation of each program carries up to 100 stack frames through lowering and compilation.
jax.config.update(
    "jax_traceback_in_locations_limit", int(os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0"))
)
with install_import_hook(
    [
        "mti_models.ops.reference_attention",
        "mti_models.layers.linear",
        "mti_models.layers.normalization",
        "mti_models.layers.mlp",
    ],
    "beartype.beartype",
):
    import mti_jax as mti
    import mti_jax.api.generation

from benchmarks import torch_loop  # noqa: E402
from mti_jax.cli import main  # noqa: E402
from mti_jax.engine import release  # noqa: E402
from support import tiny_models, tiny_vision_models  # noqa: E402
from support.executables import release_executables  # noqa: E402

torch.set_num_threads(1)  # the other worker has the other core

# The longest file starts first. Documentation examples run last, since they may change global registries.
FILE_ORDER = {"test_real_models.py": -1, "test_docstrings.py": 1, "test_docs.py": 2}
MAX_PROGRAM_COUNT = 700
MAX_RESIDENT_BYTES = psutil.virtual_memory().total / 4  # above it, a worker also drops its traces
FAST_COMPILE_OPTIONS = {
    "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}
with contextlib.suppress(jax.errors.JaxRuntimeError):  # newer versions have dropped this one
    jax.jit(lambda: 0, compiler_options=(option := {"xla_cpu_use_fusion_emitters": False}))()
    FAST_COMPILE_OPTIONS |= option
_xla_options = {}
_get_compile_options = compiler.get_compile_options


def _get_compile_options_with_overrides(*args, env_options_overrides=None, **kwargs):
    overrides = _xla_options | dict(env_options_overrides or {})
    return _get_compile_options(*args, env_options_overrides=overrides, **kwargs)


# XLA_FLAGS is read once per process, so it would also apply to the real checkpoints.
compiler.get_compile_options = _get_compile_options_with_overrides


def pytest_configure(config):
    config.addinivalue_line("markers", "default_xla: depends on rounding, so compiles as it does for users")
    config.addinivalue_line("markers", "quick_xla: checks no numbers, so compiles quickly even if it is real")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Tiny models compile for longer than they run. Real ones compile as they do for users."""
    global _xla_options
    needs_default_options = item.get_closest_marker("real") or item.get_closest_marker("default_xla")
    required_options = (
        {} if needs_default_options and not item.get_closest_marker("quick_xla") else FAST_COMPILE_OPTIONS
    )
    if required_options != _xla_options:
        _xla_options = required_options
        release_executables()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: FILE_ORDER.get(item.path.name, 0))


class FileScheduling(LoadFileScheduling):
    """Distributes the last file test by test, so that the workers end together."""

    def _split_scope(self, nodeid):
        return nodeid if "/test_docs.py::" in nodeid else super()._split_scope(nodeid)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    return FileScheduling(config, log) if config.getoption("dist") == "loadfile" else None


def pytest_collection_finish():
    """Tracing allocates enough to start many collections, and each would walk all that was imported."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The directory of a tiny checkpoint, by its name in `tiny_models` or `tiny_vision_models`."""

    @functools.cache
    def get_directory(name):
        path = tmp_path_factory.mktemp(name)
        (tiny_vision_models if name in tiny_vision_models.CONFIGS else tiny_models).save(name, path)
        return path

    return get_directory


@pytest.fixture
def copy_checkpoint(checkpoint, tmp_path):
    return lambda name: shutil.copytree(checkpoint(name), tmp_path / name)


@pytest.fixture(scope="session")
def lm(checkpoint):
    """Three layers, four heads on two KV heads of size 8, and a tokenizer."""
    return mti.load(checkpoint("llama"))


@pytest.fixture(scope="session")
def chat_lm(checkpoint):
    """`lm`, with a template that ends each turn with a marker, and has a default system prompt."""
    return mti.load(checkpoint("chatty"))


@pytest.fixture(scope="session")
def long_lm(checkpoint, tmp_path_factory):
    """A model without weights, with a token for each character and a context of 40,000."""
    directory = shutil.copytree(checkpoint("chatty"), tmp_path_factory.mktemp("long") / "model")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 40_000}))
    return mti.load(directory, weights=False)


@pytest.fixture(scope="session", params=tiny_vision_models.CONFIGS)
def vlm(checkpoint, request):
    """Each family that reads images."""
    return mti.load(checkpoint(request.param))


@pytest.fixture(scope="session")
def vlm_oracle(vlm):
    return tiny_vision_models.build_model(vlm.family)


@pytest.fixture(scope="session")
def qwen(checkpoint):
    """Qwen3-VL, the vision family with the most features: three RoPE axes and deepstack inputs."""
    return mti.load(checkpoint("qwen3_vl"))


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """A function that runs `mti` in this process, and returns the exit code and the output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mti", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main.main()
        return exit_info.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def build_cpu_environment():
    """A function from a CPU device count to a subprocess environment with fast compilation."""
    flags = " ".join(
        f"--{name}={str(value).lower()}"
        for name, value in FAST_COMPILE_OPTIONS.items()
        if "preset" not in name
    )
    paths = os.pathsep.join(sys.path)
    return lambda count: (
        os.environ
        | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count), "XLA_FLAGS": flags, "PYTHONPATH": paths}
    )


@pytest.fixture(scope="session")
def oracle(checkpoint):
    return torch_loop.load(checkpoint("llama"), attention="eager")


@pytest.fixture(scope="session")
def calibration(lm):
    return mti.calibrate(lm, tiny_models.sample_tokens(*[30] * 24, seed=7))


@pytest.fixture
def compilations():
    """The names of the functions that XLA compiles from now on."""
    names = []

    def record_compilation(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_compilation)


@pytest.fixture(autouse=True, scope="session")
def _share_compilations(tmp_path_factory, worker_id):
    """Share one compilation cache among this run's workers and subprocesses: compilation dominates."""
    base = tmp_path_factory.getbasetemp()
    cache_directory = str((base if worker_id == "master" else base.parent) / "compiled")
    os.environ.update(
        JAX_COMPILATION_CACHE_DIR=cache_directory, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0"
    )
    compilation_cache.set_cache_dir(cache_directory)
    compilation_cache.reset_cache()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def _limit_programs():
    """Release between tests, before the library would do so within a test that counts compilations."""
    if release.count_programs() > MAX_PROGRAM_COUNT:
        release_executables()
        # Another version of JAX may hold them in other caches.
        has_executables = release.count_programs() > MAX_PROGRAM_COUNT / 2
        if has_executables or psutil.Process().memory_info().rss > MAX_RESIDENT_BYTES:
            jax.clear_caches()
