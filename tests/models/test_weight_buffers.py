"""The host buffers that loaded weights are cast into."""

import gc
import weakref

import jax
import pytest

import mti_jax as mti
from mti_models.loading import weights


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU device shares the host's memory")
@pytest.mark.slow
@pytest.mark.extended  # a full collection takes seconds in a long test session
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_use_their_buffers_without_a_copy_and_free_them(checkpoint, monkeypatch, dtype):
    buffers_by_address, allocate = {}, weights._allocate_aligned

    def record_allocation(*arguments):
        array = allocate(*arguments)
        buffers_by_address[array.ctypes.data] = weakref.ref(array.base)
        return array

    monkeypatch.setattr(weights, "_allocate_aligned", record_allocation)
    lm = mti.load(checkpoint("llama"), dtype=dtype)
    assert {leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(lm.model)} == set(buffers_by_address)
    del lm
    for _ in range(2):  # JAX releases a host buffer at the collection after that of its array
        gc.collect()
    assert not any(reference() is not None for reference in buffers_by_address.values())
