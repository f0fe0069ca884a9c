"""Each use of a private or unstable JAX API has its expected behavior."""

import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import compilation_cache, compiler, config

from mti_models import jax_compat


def test_a_linear_primitive_uses_its_custom_transpose_and_batching_rule():
    calls = []

    def transpose(cotangent, operand):
        calls.append("transpose")
        return [3 * cotangent]

    def batch(operands, axes):
        calls.append("batch")
        return triple(*operands), axes[0]

    triple = jax_compat.define_linear_primitive(
        "triple", lambda x: 3 * x, transpose, batch, [lambda tangent, x: triple(tangent)]
    )
    assert jax.jit(jax.value_and_grad(triple))(2.0) == (6, 3)
    assert jax.vmap(triple)(jnp.arange(2.0)).tolist() == [0, 3]
    assert jax.jvp(triple, (jnp.float32(2),), (jnp.float32(5),))[1] == 15
    assert calls == ["transpose", "batch"]


def test_a_pullback_holds_no_argument_until_they_are_restored():
    weight, inputs = jnp.arange(6.0).reshape(2, 3), jnp.ones(3)
    _, pullback = jax.vjp(jnp.matmul, weight, inputs)
    assert jax.tree.leaves(jax_compat.strip_vjp_arguments(pullback)) == []
    _, gradient = jax_compat.restore_vjp_arguments(pullback, (weight, inputs))(jnp.ones(2))
    np.testing.assert_array_equal(gradient, [3, 5, 7])


def test_a_distributed_client_is_not_the_global_one():
    client = jax_compat.create_distributed_client()
    assert (client.client, client.process_id, client.num_processes) == (None, 0, 1)
    assert client is not jax_compat.create_distributed_client()


def test_cluster_detection_fills_in_only_what_is_missing(monkeypatch):
    slurm = {"JOB_ID": "1", "STEP_NODELIST": "localhost", "NTASKS": "4", "PROCID": "3", "LOCALID": "0"}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert jax_compat.detect_cluster("127.0.0.1:1234", None, None) == ("127.0.0.1:1234", 4, 3)
    assert jax_compat.detect_cluster(None, 2, 1)[0].startswith("localhost:")


def test_the_preemption_service_is_disabled_only_within_the_context():
    with jax_compat.disable_preemption_service():
        assert not jax.config.values["jax_enable_preemption_service"]
    assert jax.config.values["jax_enable_preemption_service"]


def test_a_selected_store_receives_and_supplies_a_program(monkeypatch):
    entries, written_keys = {}, []

    def put(key, value):
        written_keys.append(key)
        entries[key] = value

    for module, name in ((compilation_cache, "_get_cache"), (compiler, "_cache_write")):
        monkeypatch.setattr(module, name, getattr(module, name))  # restores it after the test
    jax_compat.redirect_compilation_cache(lambda: SimpleNamespace(get=entries.get, put=put))
    with config.persistent_cache_min_compile_time_secs(1.0):
        assert [int(jax.jit(lambda x: x + 7)(np.int32(1))) for _ in range(2)] == [8, 8]
    assert len(written_keys) == 1


def test_philox_gives_the_same_bits_on_several_devices(build_cpu_environment):
    script = """
import jax, numpy as np
from mti_jax.core.prng import create_key, fold_in_indices
indices = jax.device_put(np.arange(4), jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x")))
print(jax.random.key_data(fold_in_indices(create_key(5), indices)).tolist())
"""
    output = subprocess.check_output([sys.executable, "-c", script], env=build_cpu_environment(2), text=True)
    keys = [jax.random.fold_in(jax.random.key(5, impl="philox4x32"), index) for index in range(4)]
    assert output.strip() == str([jax.random.key_data(key).tolist() for key in keys])
