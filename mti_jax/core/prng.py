"""PRNG keys derived from a stream and indices, so that batching and padding never change a sample."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Int, Key, UInt32

from mti_models.errors import MTIError
from mti_models.jax_compat import ensure_philox_is_shardable
from mti_models.ops.backend import get_backend

MAX_SEED = 2**64 - 1

# A seed's low and high 32 bits. JAX has no 64-bit integers by default, so this is the form that enters `jit`.
PackedSeed = UInt32[Array | np.ndarray, "2"]


class RngStream(IntEnum):
    SAMPLING = 0
    ATTACK = 1
    DEFENSE = 2
    EOT = 3  # a random defense's samples within an attack's search (expectation over transformation)
    WEIGHTS = 4
    SOURCE = 5  # the initial point of the search for a persistent source


def validate_seed(seed: Any) -> int:
    value = seed.item() if isinstance(seed, np.generic | np.ndarray | jax.Array) and not seed.ndim else seed
    if (
        isinstance(value, int | float)
        and not isinstance(value, bool)
        and 0 <= value <= MAX_SEED
        and value % 1 == 0
    ):
        return int(value)
    raise MTIError(f"seed={value!r:.60} is not allowed; use a whole number from 0 to 2**64 - 1")


def pack_seed(seed: Any) -> PackedSeed:
    """Validate `seed`, and split it into words. A tracer is only cast."""
    if isinstance(seed, jax.core.Tracer):
        high_word = seed >> 32 if seed.dtype in (jnp.int64, jnp.uint64) else 0
        return jnp.stack([jnp.asarray(word).astype(jnp.uint32) for word in (seed, high_word)])
    return np.array(divmod(validate_seed(seed), 2**32)[::-1], np.uint32)


def unpack_seed(packed_seed: Any) -> int:
    low_word, high_word = map(int, packed_seed)
    return high_word << 32 | low_word


def build_seed_array(seeds: Iterable[int]) -> np.ndarray:
    """Return int64, or uint64 if a seed needs it. NumPy and pandas would round a mix of both to float64."""
    values = list(map(int, seeds))
    return np.array(values, np.int64 if max(values, default=0) < 2**63 else np.uint64)


def split_seed(seed: int) -> list[int]:
    """Return the words that seed `np.random.RandomState`, which takes 32 bits each: one, or two if needed."""
    return pack_seed(seed).tolist() if seed >> 32 else [seed]


def create_key(seed: ArrayLike) -> Key[Array, ""]:
    """Create the root key of `seed`, which is an integer or a `PackedSeed`."""
    ensure_philox_is_shardable()
    words: Any = seed if np.ndim(seed) else pack_seed(seed)
    # Philox is twice as fast on the CPU as JAX's default generator, and any two of its keys are independent.
    # The high word changes the key itself: folded in, it could be mistaken for an `RngStream`.
    key_data = jax.random.key_data(jax.random.key(words[0], impl="philox4x32"))
    return jax.random.wrap_key_data(key_data ^ words[1], impl="philox4x32")


def derive_row_keys(
    seed: ArrayLike,
    stream_indices: tuple[ArrayLike, ...],
    example_ids: Int[ArrayLike, "batch"],
    steps: Int[Array, "batch"],
) -> Key[Array, "batch"]:
    return fold_in_indices(create_key(seed), *stream_indices, example_ids, steps)


@jax.jit
def fold_in_indices(keys: Key[Array, "..."], *indices: ArrayLike) -> Key[Array, "..."]:
    """Apply `jax.random.fold_in` for each of `indices` in order, broadcasting them against `keys`."""
    shape = jnp.broadcast_shapes(keys.shape, *map(jnp.shape, indices))
    flat_indices = jnp.stack([jnp.broadcast_to(index, shape).ravel() for index in indices])
    # In a loop, the hash compiles once, not once per index. A GPU would launch a kernel per iteration.
    folded, _ = jax.lax.scan(
        lambda keys, index: (jax.vmap(jax.random.fold_in)(keys, index), None),
        jnp.broadcast_to(keys, shape).ravel(),
        flat_indices,
        unroll=get_backend().fuses_loops,
    )
    return folded.reshape(shape)


def sample_uniform(keys: Key[Array, "*lead"]) -> Array:
    """Sample one number in [0, 1) from each key."""
    return jax.vmap(lambda key: jax.random.uniform(key, dtype=jnp.float32))(keys.ravel()).reshape(keys.shape)
