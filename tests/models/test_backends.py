"""Each operation of the active backend, and of the reference, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mti_models.ops.attention_types import AttentionInputs
from mti_models.ops.backend import Backend, get_backend, use_backend
from mti_models.ops.reference_attention import aggregate_values

pytestmark = pytest.mark.device


@pytest.fixture(params=["reference", "active"])
def backend(request):
    return Backend() if request.param == "reference" else get_backend()


def create_array(shape, dtype=jnp.float32, seed=0):
    """Values that every dtype represents exactly."""
    return jnp.asarray(np.random.default_rng(seed).integers(-16, 17, shape) / 16, dtype)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("row_count", [1, 3, 20, 70])
def test_matmul_and_its_gradient_are_exact_for_exact_inputs(backend, dtype, row_count):
    inputs, weight = create_array((row_count, 24)), create_array((10, 24), dtype, seed=1)
    cotangent, wide_weight = np.sign(create_array((row_count, 10), seed=2)), np.asarray(weight, np.float64)

    @jax.jit
    def multiply(inputs, weight):
        outputs, pull_back = jax.vjp(lambda inputs: backend.matmul(inputs, weight), inputs)
        return outputs, pull_back(cotangent)[0]

    outputs, gradient = multiply(inputs, weight)
    assert outputs.dtype == jnp.float32
    np.testing.assert_array_equal(outputs, np.asarray(inputs) @ wide_weight.T)
    np.testing.assert_array_equal(gradient, cotangent @ wide_weight)


def test_matmul_maps_and_differentiates_over_both_operands(backend):
    inputs, weights = create_array((2, 3, 24)), create_array((3, 10, 24), seed=1)
    over_inputs = jax.vmap(backend.matmul, (1, None))(inputs, weights[0])
    np.testing.assert_array_equal(over_inputs, np.einsum("rsi,oi->sro", inputs, weights[0]))
    over_both = jax.vmap(backend.matmul, (1, 0))(inputs, weights)
    np.testing.assert_array_equal(over_both, np.einsum("rsi,soi->sro", inputs, weights))
    tangent = jax.jvp(backend.matmul, (inputs[0], weights[0]), (inputs[1], weights[1]))[1]
    np.testing.assert_array_equal(tangent, np.einsum("sri,soi->ro", inputs, weights[1::-1]))
    gradient = jax.grad(lambda weight: backend.matmul(inputs, weight).sum())(weights[0])
    np.testing.assert_array_equal(gradient, np.tile(np.sum(inputs, (0, 1)), (10, 1)))


def test_float32_products_keep_every_bit(backend):
    inputs = jnp.full((128, 64), 1 + 2.0**-20)  # TF32 would round this to 1
    np.testing.assert_array_equal(backend.matmul(inputs, jnp.eye(64)), inputs)


@pytest.mark.parametrize("query_count", [1, 5, 70])
def test_scores_are_dot_products(backend, query_count):
    query, keys = create_array((2, 3, query_count, 8)), create_array((2, 3, 11, 8), seed=1)
    np.testing.assert_array_equal(
        backend.compute_scores(query, keys), np.asarray(query) @ np.asarray(keys).mT
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_gather_clips_and_scatter_drops_indices_out_of_range(backend, dtype):
    array, index, updates = create_array((5, 4), dtype), jnp.array([3, 9]), create_array((2, 4), seed=1)
    np.testing.assert_array_equal(backend.gather(array, index), np.asarray(array)[[3, 4]])
    expected = np.array(array)
    expected[3] = updates[0]
    np.testing.assert_array_equal(backend.scatter(array, index, updates), expected)
    gradient = jax.grad(lambda array: backend.scatter(array, index, updates).sum().astype(jnp.float32))(array)
    assert gradient[:, 0].tolist() == [1, 1, 1, 0, 1]


def test_argmax_returns_the_first_maximum_and_materialize_changes_nothing(backend):
    values = create_array((6, 200))
    np.testing.assert_array_equal(backend.argmax(values), np.argmax(values, -1))
    np.testing.assert_array_equal(backend.materialize(jnp.sin(values)), jnp.sin(values))


def test_a_backend_override_is_part_of_the_compilation_key():
    get_row_limit = jax.jit(lambda: get_backend().max_decode_rows)
    default = get_row_limit()
    with use_backend(Backend(max_decode_rows=3)):
        assert get_row_limit() == 3
    assert get_row_limit() == default != 3


@pytest.mark.parametrize("value_rows", [1, 3], ids=["shared", "per row"])
def test_a_non_finite_value_reaches_only_the_rows_that_read_it(backend, value_rows):
    weights = jax.nn.softmax(create_array((3, 4, 1, 130)))
    values = create_array((value_rows, 2, 130, 64), seed=1)
    mask = np.ones((3, 1, 130), bool)
    mask[:2, :, 7] = False
    weights = weights * mask[:, None]
    expected = np.asarray(weights, np.float64) @ np.asarray(values).repeat(2, axis=1)

    def aggregate(weights, values):
        return aggregate_values(weights, [AttentionInputs(values, values, jnp.asarray(mask))])

    with use_backend(backend):
        clean, nonfinite_output = jax.jit(jax.vmap(aggregate, (None, 0)))(
            weights, jnp.stack([values, values.at[:, 1, 7].set(jnp.nan)])
        )
        np.testing.assert_allclose(jax.jit(aggregate)(weights, values), expected, atol=1e-6)
        gradient = jax.grad(lambda weights: aggregate(weights, values.at[:, :, 7].set(jnp.inf))[:2].sum())(
            weights
        )
    np.testing.assert_allclose(clean, expected, atol=1e-6)
    expected[2, 2:] = np.nan
    np.testing.assert_allclose(nonfinite_output, expected, atol=1e-6)
    assert np.isfinite(gradient[:2]).all()
