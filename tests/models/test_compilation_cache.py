"""The persistent compilation cache holds this library's programs, and leaves the user's JAX setup alone."""

import json
import os
import shutil
import stat
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

import mti_jax as mti
from mti_models.loading.compilation_cache import ProgramStore

SCRIPT = """
import json, os, sys
import jax
jax.config.update("jax_default_matmul_precision", "bfloat16")
settings, environment = jax.config.values, dict(os.environ)
compiled, hits = [], []
jax.monitoring.register_event_listener(lambda event, **_: event.endswith("/cache_hits") and hits.append(1))
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **details: event.endswith("backend_compile_duration") and compiled.append(1)
)
import mti_jax as mti
from mti_jax.cli.startup import skip_pytorch_import
skip_pytorch_import()
for name in mti.__all__:
    getattr(mti, name)
tokens = mti.generate(mti.load(sys.argv[1]), [[3, 4, 5]], max_new_tokens=2).tokens
result = {"tokens": tokens, "miss_count": len(compiled) - len(hits)}
def user_program(x):
    return x + 1
jax.jit(user_program)(1)
changed = [name for name in settings if settings[name] != jax.config.values[name]]
changed += [name for name, _ in set(environment.items()) ^ set(os.environ.items())]
print(json.dumps(result | {"changed": changed}))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="sets XDG_CACHE_HOME")
def test_a_later_process_compiles_only_damaged_entries_and_no_setting_changes(
    checkpoint, build_cpu_environment, tmp_path
):
    environment = {name: value for name, value in build_cpu_environment(1).items() if "_CACHE_" not in name}
    environment["XDG_CACHE_HOME"] = str(tmp_path)

    def run_script():
        command = [sys.executable, "-W", "error::UserWarning", "-c", SCRIPT, checkpoint("gpt2")]
        return json.loads(subprocess.check_output(command, env=environment))

    first = run_script()
    entries = sorted((tmp_path / "mti_jax").iterdir())
    assert first["changed"] == []
    assert first["miss_count"] == len(entries) > 2
    assert not [entry for entry in entries if "user_program" in entry.name]
    assert stat.S_IMODE(entries[0].parent.stat().st_mode) == 0o700

    entries[0].write_bytes(entries[0].read_bytes()[:100])
    assert run_script() == first | {"miss_count": 1}
    assert entries[0].stat().st_size > 100


@pytest.fixture
def configure_jax():
    """Return a function that updates JAX's settings until the test ends."""
    original, changed_names = jax.config.values, set()

    def update_settings(**settings):
        changed_names.update(settings)
        for name, value in settings.items():
            jax.config.update(name, value)
        reset_cache()
        jax.clear_caches()

    yield update_settings
    update_settings(**{name: original[name] for name in changed_names})


def list_programs(directory):
    return {path.name.split("-")[0] for path in directory.glob("*-cache")}


@pytest.mark.parametrize(
    ("settings", "stores_ours", "stores_users"),
    [
        ({}, True, False),  # JAX's default stores only programs that compile for a second
        ({"jax_persistent_cache_min_compile_time_secs": 0}, True, True),
        ({"jax_persistent_cache_min_compile_time_secs": 30}, False, False),
        ({"jax_compilation_cache_max_size": 100}, False, False),
        ({"jax_enable_compilation_cache": False}, False, False),
    ],
)
def test_the_users_directory_and_settings_apply(
    checkpoint, configure_jax, tmp_path, settings, stores_ours, stores_users
):
    def user_program(x):
        return x + 1

    tmp_path.chmod(0o755)
    defaults = {"jax_compilation_cache_dir": str(tmp_path), "jax_persistent_cache_min_compile_time_secs": 1.0}
    configure_jax(**defaults | settings)
    expected_settings = jax.config.values
    mti.generate(mti.load(checkpoint("gpt2")), [[3, 4, 5]], max_new_tokens=1)
    jax.jit(user_program)(1)
    assert bool(list_programs(tmp_path / "mti_jax")) == stores_ours
    assert "jit_user_program" not in list_programs(tmp_path / "mti_jax")
    assert list_programs(tmp_path) == ({"jit_user_program"} if stores_users else set())
    assert jax.config.values == expected_settings
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


def test_a_program_that_a_callback_compiles_is_the_users(checkpoint, configure_jax, tmp_path):
    def user_program(x):
        return x + 1

    class ComputedPath:
        def __fspath__(self):
            jax.jit(user_program)(jnp.int32(1))
            return str(checkpoint("gpt2"))

    configure_jax(jax_compilation_cache_dir=str(tmp_path))
    mti.load(ComputedPath())
    assert "jit_user_program" in list_programs(tmp_path) - list_programs(tmp_path / "mti_jax")


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda data: data[:-1], lambda data: b"X" + data[1:], lambda data: data + b"\0"]
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(tmp_path, damage):
    store = ProgramStore(tmp_path, 1000, is_private=True)
    store.put("key", b"program")
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert store.get("key") is None
    store.put("key", b"program")
    assert store.get("key") == b"program"


def test_the_least_recently_used_entries_are_evicted_at_the_size_limit(tmp_path):
    store, value = ProgramStore(tmp_path, 10_000, is_private=True), bytes(200)
    for index in range(100):
        store.put(str(index), value)
        os.utime(tmp_path / f"{index}-cache", (time.time() - 1000 + index,) * 2)
        assert store.get("0") == value
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 10_000
    store.put("oversized", bytes(10_000))
    kept = [index for index in range(100) if store.get(str(index))]
    assert kept == [0, *range(kept[1], 100)]
    assert len(kept) >= 40  # 43 entries of 232 bytes fit
    assert store.get("oversized") is None


def test_entries_expire_after_30_days_and_other_files_are_kept(tmp_path):
    for name, age_days in (("old-cache", 31), ("recent-cache", 29), ("notes", 31)):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time.time() - age_days * 86400,) * 2)
    ProgramStore(tmp_path, 1000, is_private=True).put("new", b"program")
    assert sorted(os.listdir(tmp_path)) == ["new-cache", "notes", "recent-cache"]


def test_a_deleted_directory_is_recreated_and_an_unusable_one_is_a_miss(tmp_path):
    store = ProgramStore(directory := tmp_path / "cache", 1000, is_private=True)
    store.put("key", b"program")
    shutil.rmtree(directory)
    store.put("key", b"program")
    assert store.get("key") == b"program"
    shutil.rmtree(directory)
    directory.touch()
    store.put("key", b"program")
    assert store.get("key") is None
