"""Keys for seeds of up to 64 bits."""

import jax
import numpy as np
import pytest

from mti_jax.core.prng import build_seed_array, create_key, pack_seed, split_seed, unpack_seed
from mti_models.errors import MTIError

SEEDS = [0, 1, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**32 + 1, 2**53 + 1, 2**63, 2**64 - 2, 2**64 - 1]


def get_key_words(key):
    return tuple(jax.random.key_data(key).tolist())


@pytest.mark.parametrize("seed", [0, 7, 2**31 - 1])
def test_a_small_seed_has_the_key_that_jax_gives_it(seed):
    expected = get_key_words(jax.random.key(seed, impl="philox4x32"))
    assert get_key_words(create_key(seed)) == get_key_words(jax.jit(create_key)(seed)) == expected


def test_different_seeds_have_different_keys_inside_and_outside_jit():
    keys = [get_key_words(create_key(seed)) for seed in SEEDS]
    assert len(set(keys)) == len(SEEDS)
    assert [get_key_words(jax.jit(create_key)(pack_seed(seed))) for seed in SEEDS] == keys
    with jax.enable_x64():
        assert get_key_words(jax.jit(create_key)(np.uint64(SEEDS[-1]))) == keys[-1]


def test_seeds_survive_packing_and_arrays():
    assert [unpack_seed(pack_seed(np.uint64(seed))) for seed in SEEDS] == SEEDS
    assert build_seed_array(SEEDS).tolist() == SEEDS
    assert build_seed_array([0, 1]).dtype == np.int64
    assert [split_seed(seed) for seed in (0, 2**32 - 1, 2**33 + 5)] == [[0], [2**32 - 1], [5, 2]]


@pytest.mark.parametrize("seed", [-1, 2**64, 0.5, float("nan"), True, "1", None])
def test_an_invalid_seed_is_refused(seed):
    with pytest.raises(MTIError, match=r"seed=.* from 0 to 2\*\*64 - 1"):
        create_key(seed)
