from dataclasses import replace

import numpy as np
import pytest

import mti_jax as mti
from support import tiny_models

TEXTS = tiny_models.sample_tokens(14, 9, 12)
SELECTION = {"layers": [1], "schedule": mti.Once(4), "target": "both"}
NOISE = mti.Attack(mti.Gaussian(1.0), **SELECTION)


@pytest.mark.parametrize(
    "corruption", [mti.Gaussian(0), mti.Gaussian(300), mti.Rotation(1), mti.SignFlip()], ids=repr
)
def test_matching_reaches_the_norm_from_any_start(lm, corruption):
    texts = tiny_models.sample_tokens(
        48, 40, 44
    )  # a rate's norm moves in steps, which are coarse on few entries
    matched = mti.match_norm(lm, texts, mti.Attack(corruption, **SELECTION | {"schedule": mti.Once(36)}), 0.7)
    assert mti.score(lm, texts, matched).metrics["relative_norm"].mean() == pytest.approx(0.7, rel=0.02)
    if isinstance(corruption, mti.Rotation):
        assert 2 * np.sin(np.radians(matched.corruption.degrees / 2)) == pytest.approx(0.7, rel=0.02)


def test_an_unreachable_norm_raises_with_the_closest_value(lm):
    with pytest.raises(mti.MTIError, match="closest was 2, at rate=1"):
        mti.match_norm(lm, TEXTS, mti.Attack(mti.SignFlip(0.5), **SELECTION), 3)
    with pytest.raises(mti.MTIError, match="has a strength"):
        mti.match_norm(lm, TEXTS, mti.Attack(lambda x, _: -x), 1)


def test_each_cell_equals_score_and_is_compared_with_its_row_and_column(lm):
    evict = mti.Evict(6)
    table = mti.grid(lm, TEXTS, [NOISE], {"evict": evict}, timings=1)
    assert table.index.tolist() == [
        ("none", "none"),
        ("none", "evict"),
        ("Gaussian", "none"),
        ("Gaussian", "evict"),
    ]
    both, attacked, defended = (
        mti.score(lm, TEXTS, attack, defense=defense)
        for attack, defense in [(NOISE, evict), (NOISE, None), (None, evict)]
    )
    cell, kl = table.loc["Gaussian", "evict"], both.metrics["kl"].mean()
    assert cell.kl_low < cell.kl == pytest.approx(kl)
    assert cell.kl_p99 == np.hstack(both.kl).max()
    assert cell.damage_left == pytest.approx(kl / attacked.metrics["kl"].mean())
    assert cell.clean_harm == pytest.approx(defended.metrics["kl"].mean())
    assert cell.cache_bytes == 6 * 12 * 32
    assert cell.slowdown == cell.seconds / table.seconds["Gaussian", "none"]
    assert table.kl["none", "none"] == 0


@pytest.mark.slow
def test_an_optimized_attack_is_matched_and_reported_with_and_without_adapting(lm):
    search = replace(NOISE, corruption=mti.Optimized(mti.OutputDivergence(), 1, steps=4))
    table = mti.grid(lm, TEXTS, [NOISE, search], mti.Checksum(), relative_norm=0.3, timings=0)
    undefended, defended = (table.xs(name, level="defense") for name in ("none", "Checksum"))
    assert undefended.index.tolist() == ["none", "Gaussian", "Optimized", "Optimized (adaptive)"]
    np.testing.assert_allclose(undefended.relative_norm[1:], 0.3, rtol=0.02)
    assert undefended.kl["Optimized"] > 2 * undefended.kl["Gaussian"]
    assert defended.zero_gradients.tolist() == [0, 0, 0, 3]
    assert defended.kl.max() < 1e-5
    assert "seconds" not in table


def test_a_weak_attack_warns_and_duplicate_names_raise(lm):
    with pytest.warns(UserWarning, match="'Gaussian' does too little"):
        mti.grid(lm, TEXTS, replace(NOISE, corruption=mti.Gaussian(1e-3)), timings=0)
    with pytest.raises(mti.MTIError, match="pass a dict"):
        mti.grid(lm, TEXTS, [NOISE, NOISE])
    with pytest.raises(mti.MTIError, match='"none" is kept'):
        mti.grid(lm, TEXTS, {"none": NOISE})
