"""Logits that are reduced in chunks of the vocabulary, against the formulas in float64."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from mti_jax.metrics.token_metrics import compare_predictions
from mti_models.ops.backend import get_backend, use_backend


@pytest.mark.device
@pytest.mark.parametrize("chunk_size", [None, 14])  # 14 doesn't divide the vocabulary
def test_scores_equal_their_formulas(lm, chunk_size):
    rng = np.random.default_rng(0)
    hidden = (rng.normal(size=(40, 32)) + rng.normal(size=(4, 40, 32)) / 2).astype(np.float32)
    hidden[3, 7] = np.nan
    logprobs = log_softmax(
        np.asarray(lm.model.unembedding.compute_logits(jnp.asarray(hidden)), np.float64), axis=-1
    )
    targets = np.where(np.arange(40) % 2, logprobs[0].argmax(-1), 95 - 2 * np.arange(40))
    with use_backend(replace(get_backend(), vocab_chunk_size=chunk_size)):
        clean, attacked = compare_predictions(lm.model.unembedding, hidden[0], hidden[1:], targets)
    expected = {
        "logprobs": np.nan_to_num(logprobs[:, range(40), targets], nan=-np.inf),
        "kl": np.nan_to_num((np.exp(logprobs[0]) * (logprobs[0] - logprobs)).sum(-1), nan=np.inf),
        "entropy": np.nan_to_num(-(np.exp(logprobs) * logprobs).sum(-1), nan=np.inf),
        "top1": (logprobs.argmax(-1) == targets) & np.isfinite(logprobs).all(-1),
        "agreement": (logprobs.argmax(-1) == logprobs[0].argmax(-1)) & np.isfinite(logprobs).all(-1),
    }
    assert 0.2 < expected["agreement"][1:].mean() < 0.8
    for name, values in expected.items():
        actual = np.concatenate([getattr(clean, name)[None], getattr(attacked, name)])
        np.testing.assert_allclose(actual, values, atol=1e-5, err_msg=name)
