from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mti_jax as mti
from support import tiny_models

TEXTS = tiny_models.sample_tokens(40, 9, 21)
NOISE = mti.Attack(mti.Gaussian(1.0), layers=[1], positions=mti.Last(2), schedule=mti.Every(3))
LOCATION_COLUMNS = ["example", "step", "layer", "position"]
ATTACK_OPTIONS = {"layers": [0, 2], "positions": mti.Random(3), "schedule": mti.Every(4), "target": "both"}


def assert_clean(scores):
    np.testing.assert_allclose(np.hstack(scores.logprobs), np.hstack(scores.clean_logprobs), atol=1e-4)


@pytest.mark.parametrize(
    "attack",
    [
        mti.Attack(mti.Gaussian(1e-4), **ATTACK_OPTIONS),
        mti.Attack(
            mti.Gaussian(1.0),
            mode="transient",
            during_prompt=True,
            **ATTACK_OPTIONS | {"schedule": mti.Every()},
        ),
        mti.Attack(mti.Zeroing(0.3), **ATTACK_OPTIONS),
        mti.Attack(mti.Rotation(30), **ATTACK_OPTIONS),
        mti.Attack(mti.SignFlip(0.2), **ATTACK_OPTIONS),
        mti.Attack(mti.Permutation(), **ATTACK_OPTIONS),
        mti.Attack(mti.BitFlip(0.05, bit=30), **ATTACK_OPTIONS),
        mti.Attack(mti.Optimized(mti.TargetToken(9), 1, steps=2, adaptive=False), **ATTACK_OPTIONS),
    ],
    ids=lambda attack: f"{type(attack.corruption).__name__}-{attack.mode}",
)
def test_checksum_reports_exactly_what_an_attack_changed_and_restores_the_clean_scores(lm, attack):
    scores = mti.score(lm, TEXTS, attack, defense=mti.Checksum(), prompt=[5, 6, 7], trace=True)
    changed = scores.trace[scores.trace.norm != 0][LOCATION_COLUMNS].drop_duplicates()
    if attack.during_prompt:  # the checksum's step count starts two tokens later
        changed = changed.assign(step=changed.step - 2)
    assert len(changed) > 20
    assert sorted(scores.alarms[LOCATION_COLUMNS].values.tolist()) == sorted(changed.values.tolist())
    assert scores.metrics["alarms"].sum() == len(changed)
    assert_clean(scores)


@pytest.mark.parametrize("attack", [mti.Quantize(4), mti.Evict(6), mti.CacheReset(5)], ids=repr)
def test_checksum_undoes_a_lossy_cache_that_is_passed_as_an_attack(lm, attack):
    scores = mti.score(lm, TEXTS, attack, defense=mti.Checksum())
    assert len(scores.alarms)
    assert_clean(scores)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_every_bit_flip_two_sign_flips_and_a_swap_are_detected(checkpoint, dtype):
    lm = mti.load(checkpoint("llama"), dtype=dtype)
    bit_count = jnp.finfo(dtype).bits
    cache = mti.prefill(lm, TEXTS[1:2] * (bit_count + 3), capacity=12)
    decoding = mti.begin(lm, cache, defense=mti.Checksum())
    words = np.array(cache.layers[1].values).view(f"uint{bit_count}")
    for bit in range(bit_count):
        words[bit, 1, 4, 3] ^= 1 << bit
    words[bit_count, 0, 4, :2] ^= 1 << (bit_count - 1)
    words[bit_count + 1, :, [2, 4]] = words[bit_count + 1, :, [4, 2]]
    tampered = replace(cache.layers[1], values=jnp.asarray(words.view(jnp.dtype(dtype))))
    state = decoding.state._replace(cache=replace(cache, layers=(cache.layers[0], tampered, cache.layers[2])))

    alarms = mti.advance(lm, [5] * (bit_count + 3), decoding._replace(state=state))[1].alarms
    expected = [[row, 4] for row in range(bit_count + 1)] + [[bit_count + 1, 2], [bit_count + 1, 4]]
    assert np.argwhere(alarms).tolist() == [[1, *location] for location in expected]


@pytest.mark.default_xla
@pytest.mark.parametrize(
    ("name", "dtype"), [("llama", "bfloat16"), ("gpt2", "float32"), ("qwen2", "float16")]
)
@pytest.mark.slow
def test_checksum_raises_no_false_alarm(checkpoint, name, dtype):
    lm = mti.load(checkpoint(name), dtype=dtype)
    generated = mti.generate(lm, TEXTS, defense=mti.Checksum(), max_new_tokens=20)
    assert generated.alarms.empty
    assert generated.tokens == mti.generate(lm, TEXTS, max_new_tokens=20).tokens
    scores = mti.score(lm, TEXTS, defense=mti.Checksum())
    assert scores.alarms.empty
    assert not np.hstack(scores.kl).any()


def test_generation_under_attack_equals_clean_generation(lm):
    options = {"max_new_tokens": 12, "eos_ids": []}
    defended = mti.generate(lm, TEXTS, NOISE, defense=mti.Checksum(), **options)
    assert (
        defended.tokens
        == mti.generate(lm, TEXTS, **options).tokens
        != mti.generate(lm, TEXTS, NOISE, **options).tokens
    )
    assert defended.alarms[defended.alarms.example == 1][["step", "position"]].values.tolist() == [
        [step, 8 + step - offset] for step in (0, 3, 6, 9) for offset in (2, 1)
    ]
    assert set(defended.alarms.layer) == {1}
    assert set(defended.alarms.defense) == {"Checksum"}


@pytest.mark.parametrize("order", [1, -1])
def test_other_defenses_edits_raise_no_alarm_and_hide_none(lm, calibration, order):
    other_defenses = [
        mti.Evict(9),
        mti.Quantize(6, window=1),
        mti.Recompute(7),
        mti.NormClip(calibration, margin=0),
    ]
    defense = [mti.Checksum(), *other_defenses][::order]
    unattacked, attacked = (
        mti.score(lm, TEXTS, replace(NOISE, corruption=mti.Gaussian(sigma)), defense=defense, trace=True)
        for sigma in (0, 1)
    )
    assert unattacked.alarms.empty
    expected = mti.score(lm, TEXTS, defense=other_defenses[::order])
    np.testing.assert_allclose(np.hstack(unattacked.logprobs), np.hstack(expected.logprobs), atol=1e-3)
    assert (
        attacked.alarms[LOCATION_COLUMNS].values.tolist()
        == attacked.trace[LOCATION_COLUMNS].drop_duplicates().values.tolist()
    )


def test_a_repair_keeps_evictions_and_is_rounded_again(lm):
    evicted = mti.score(lm, TEXTS, defense=mti.Evict(7))
    repaired = mti.score(lm, TEXTS, NOISE, defense=[mti.Evict(7), mti.Checksum()])
    np.testing.assert_allclose(np.hstack(repaired.logprobs), np.hstack(evicted.logprobs), atol=1e-4)

    cache = mti.prefill(lm, TEXTS[1:2], capacity=12)
    decoding = mti.begin(lm, cache, NOISE, defense=[mti.Quantize(1), mti.Checksum()])
    keys = mti.advance(lm, [5], decoding)[1].cache.layers[1].keys[0, 0, :9]
    assert {len(np.unique(np.round(key, 4))) for key in keys} == {2}


def test_under_a_transient_attack_other_defenses_keep_their_effect_and_raise_no_alarm(lm):
    attack = mti.Attack(mti.Gaussian(3.0), layers=[1], positions=mti.Last(1), mode="transient")
    evict = mti.Evict(5, lambda entry: -jnp.square(entry.keys).sum(), first=1, recent=0, layers=[1])
    scores = mti.score(lm, TEXTS[2], attack, defense=[evict, mti.Checksum()], trace=True)
    assert (
        scores.alarms[LOCATION_COLUMNS].values.tolist()
        == scores.trace[LOCATION_COLUMNS].drop_duplicates().values.tolist()
    )
    assert mti.score(lm, TEXTS[2], attack, defense=[mti.Quantize(2), mti.Checksum()]).kl[0].mean() > 0.1


def test_checksum_guards_only_the_selected_layers(lm):
    assert_clean(mti.score(lm, TEXTS, NOISE, defense=mti.Checksum(layers=[1])))
    unguarded = mti.score(lm, TEXTS, NOISE, defense=mti.Checksum(layers=[0]))
    assert unguarded.alarms.empty
    np.testing.assert_allclose(np.hstack(unguarded.kl), np.hstack(mti.score(lm, TEXTS, NOISE).kl), atol=1e-4)


def test_checksum_works_under_jit_vmap_grad_and_sweep(lm):
    def compute_kl(sigma):
        attack = replace(NOISE, corruption=mti.Gaussian(sigma))
        scores = mti.score_tokens(lm, TEXTS[1:2], attack, defense=mti.Checksum())
        return scores.kl.sum(), scores

    gradients, scores = jax.jit(jax.vmap(jax.grad(compute_kl, has_aux=True)))(jnp.array([0.5, 3.0]))
    assert scores.kl.max() < 1e-5
    assert scores.alarms.tolist() == [[[0, 0, 0, 2, 0, 0, 2, 0]]] * 2
    assert not gradients.any()
    results = mti.sweep(lm, TEXTS, NOISE, defense=mti.Checksum(), over={"sigma": [0, 1]}, trace=True)
    assert results["kl"].max() < 1e-5
    assert results["alarms"].sum(["seed", "example"]).values.tolist() == [0, len(results.attrs["alarms"])]
    assert set(results.attrs["alarms"].sigma) == {1}


def test_gradients_reach_a_soft_prompt_through_a_repair(lm):
    def compute_logit(inputs, attack, defense):
        cache = mti.prefill(lm, TEXTS[1:2], capacity=12, embeddings=inputs)
        return mti.advance(lm, [5], mti.begin(lm, cache, attack, defense=defense))[0][0, 7]

    inputs, gradient = jax.random.normal(jax.random.key(0), (1, 9, 32)), jax.jit(jax.grad(compute_logit))
    np.testing.assert_allclose(
        gradient(inputs, NOISE, mti.Checksum()), gradient(inputs, None, None), atol=1e-4
    )
