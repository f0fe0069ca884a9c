"""Lists of positions, the axis "position", and axes that set a field in several attacks."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import mti_jax as mti
from mti_jax.tasks.sweeps.axes import build_settings_grid
from support import tiny_models, torch_edits

TEXTS = tiny_models.sample_tokens(14, 9, 12)
NOISE = mti.Attack(mti.Gaussian(1.0), layers=[1])
EXPERIMENT_TEMPLATE = """\
model: {model}
task: sst2
data: sst2.csv
layers: [1]
arms:
  listed:
    attack:
      - Attack(Gaussian(1), positions=[1, 3])
      - Attack(Gaussian(1), positions=range(2), target='values')
    over: {{"*.sigma": [0.5, 2, 4]}}
  swept:
    attack: Gaussian(3)
    over: {{position: [0, 2]}}
"""


def build_rotation(positions):
    return mti.Attack(mti.Rotation(40), layers=[1], positions=positions)


@pytest.mark.parametrize(
    "positions", [[7, 0, 3, 3], range(1, 100, 3), np.array([2, 10, 500]), jnp.array([4])]
)
def test_listed_positions_equal_a_pytorch_edit(lm, oracle, positions):
    def rotate_stored_entries(cache, step):
        entries = sorted({int(ordinal) for ordinal in positions if ordinal < cache.get_seq_length()})
        if entries:
            torch_edits.edit(torch_edits.build_rotation(40), [1], entries)(cache, step)

    scores = mti.score(lm, TEXTS, build_rotation(positions))
    for text, logprobs in zip(TEXTS, scores.logprobs, strict=True):
        np.testing.assert_allclose(
            logprobs, torch_edits.score(oracle, text, rotate_stored_entries)[0], atol=1e-4
        )


def test_listed_positions_compare_by_value_and_can_be_traced(lm):
    assert len({build_rotation([3, 1, 5]), build_rotation(range(1, 6, 2)), build_rotation([1, 3])}) == 2
    assert "positions=[1, 3, 5]" in repr(build_rotation([3, 1, 5]))
    compute_kl = jax.jit(lambda lm, ordinals: mti.score_tokens(lm, tokens, build_rotation(ordinals)).kl.sum())
    tokens, expected = jnp.array(TEXTS[:1]), mti.score(lm, TEXTS, build_rotation([1, 3, 5])).kl[0].sum()
    np.testing.assert_allclose(compute_kl(lm, jnp.array([5, 1, 3, 1])), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        ([], "selects nothing"),
        ([1, -1], "position=-1 "),
        (np.array([True, False]), "position=.*True"),
        ("1,2", "positions='1,2' .*list of ordinals"),
        ([40, 50], r"never read: \[40, 50\]"),
    ],
)
def test_invalid_positions_are_refused(lm, positions, message):
    with pytest.raises(mti.MTIError, match=message):
        mti.score(lm, TEXTS, build_rotation(positions))


def test_the_position_axis_equals_score_calls_and_new_values_compile_nothing(lm, compilations):
    results = mti.sweep(lm, TEXTS, NOISE, over={"position": [0, 5, 10]}, trace=True)
    compilations.clear()
    mti.sweep(lm, TEXTS, NOISE, over={"position": [7, 1, 2]}, trace=True)
    assert compilations == []
    trace = results.attrs["trace"]
    assert "swept_position" not in trace
    assert "swept_position" in results.attrs["alarms"]
    for position in (0, 5, 10):
        attack = mti.Attack(mti.Gaussian(1.0), layers=[1], positions=mti.Span(position, position + 1))
        expected = mti.score(lm, TEXTS, attack).metrics
        np.testing.assert_allclose(results["kl"].sel(position=position)[0], expected.kl, rtol=1e-3, atol=1e-6)
        assert (trace["position"] == position).sum() == expected.hits.sum()


def test_a_wildcard_sets_the_field_in_every_attack_that_has_it(lm):
    def build_attacks(sigma):
        return [mti.Attack(mti.Gaussian(sigma), layers=[layer]) for layer in (0, 1)] + [build_rotation([2])]

    results = mti.sweep(lm, TEXTS, build_attacks(9), over={"*.sigma": [0.2, 1]})
    for sigma in (0.2, 1):
        expected = mti.score(lm, TEXTS, build_attacks(sigma)).metrics.kl
        np.testing.assert_allclose(results["kl"].sel({"*.sigma": sigma})[0], expected, rtol=1e-3)
    assert mti.summarize(results, "kl")["*.sigma"].tolist() == [0.2, 1]
    assert results.plot(ax=Figure().subplots()).get_xlabel() == "*.sigma"


def test_a_role_restricts_a_wildcard():
    attack, defense = mti.Attack(mti.Zeroing(1)), mti.DropoutMask(0.1)
    _, (setting,) = build_settings_grid([attack, attack], defense, {"attack.*.rate": [0.5]}, 1)
    assert (setting.attack, setting.defense) == ([mti.Attack(mti.Zeroing(0.5))] * 2, [defense])
    with pytest.raises(
        mti.MTIError, match=r"ambiguous; use one of attack.\*.corruption.rate, defense.\*.rate"
    ):
        build_settings_grid([attack, attack], defense, {"*.rate": [0.5]}, 1)


def test_a_field_named_position_takes_precedence_over_the_axis():
    class ZeroChannel(mti.Corruption):
        position: int = mti.number()

    _, (setting,) = build_settings_grid(mti.Attack(ZeroChannel(0)), None, {"position": [2]}, 1)
    assert setting.attack == [mti.Attack(ZeroChannel(2))]


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ({"sigma": [1]}, r"ambiguous; use one of 0.sigma, 1.sigma, or \*.sigma for all"),
        ({"*.start": [1]}, r"ambiguous; use one of attack.\*.positions.start, attack.\*.schedule.start"),
        ({"*.degrees": [1]}, "unknown sweep axis"),
        ({"*.sigma": [1], "1.sigma": [2]}, "set the same field"),
        ({"*.stop": [5], "position": [2]}, r"'position' and '\*.stop' set the same field"),
    ],
)
def test_conflicting_axes_are_refused(over, message):
    attack = mti.Attack(mti.Gaussian(1), positions=mti.Span(0, 4))
    with pytest.raises(mti.MTIError, match=message):
        build_settings_grid([attack, attack], None, over, 1)


def test_the_sweep_command_takes_both_axes(lm, checkpoint, run_cli):
    options = "--attack=Gaussian(9) --layers=1 --over=position=0:2 --over=*.sigma=1 --metrics=kl --json"
    code, output = run_cli("sweep", checkpoint("llama"), "some text", *options.split())
    assert code == 0
    record = json.loads(output)[1]
    expected = mti.score(lm, "some text", mti.Attack(mti.Gaussian(1), layers=[1], positions=[1])).metrics.kl[
        0
    ]
    assert (record["position"], record["*.sigma"], record["mean"]) == (
        1,
        1,
        pytest.approx(expected, rel=1e-3),
    )


@pytest.mark.parametrize("positions", ["0:2,4", "[0, 1, 4]"])
def test_the_positions_option_takes_ordinals(checkpoint, run_cli, positions):
    options = ["--attack=Gaussian(1)", "--layers=1", "--max-new-tokens=2", "--trace", "--json"]
    code, output = run_cli("generate", checkpoint("llama"), "some text", "--positions", positions, *options)
    assert code == 0
    assert {row["position"] for row in json.loads(output)[0]["attacked"]["trace"]} == {0, 1, 4}


@pytest.mark.filterwarnings("ignore::mti_jax.AtChanceWarning")
def test_a_run_stores_and_reports_both_axes(checkpoint, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = checkpoint("distilbert-classes")
    Path("study.yaml").write_text(EXPERIMENT_TEMPLATE.format(model=model))
    pd.DataFrame({"sentence": ["take one of it", "leave it"], "label": [0, 1]}).to_csv(
        "sst2.csv", index=False
    )
    assert run_cli("run", "study.yaml", "--out", "out")[0] == 0
    rows, lm = pd.read_parquet("out/rows.parquet"), mti.load(model)
    listed = [
        mti.Attack(mti.Gaussian(2), layers=[1], positions=[1, 3]),
        mti.Attack(mti.Gaussian(2), layers=[1], positions=mti.Span(0, 2), target="values"),
    ]
    swept = mti.Attack(mti.Gaussian(3), layers=[1], positions=mti.Span(2, 3))
    for column, attack in (("*.sigma", listed), ("position", swept)):
        expected = mti.evaluate(lm, "sst2", attack, data="sst2.csv").rows["kl"]
        assert (expected > 0).all()
        np.testing.assert_allclose(rows["kl"][rows[column] == 2], expected, rtol=1e-3)
    assert "listed with *.sigma=0.5" in Path("out/report.html").read_text()


def test_a_dict_of_defenses_adds_an_axis_after_that_of_the_attacks(lm):
    tokens, noise = [list(range(3, 15))], mti.Attack(mti.Gaussian(1.0), layers=[1])
    attacks, defenses = {"none": None, "noise": noise}, {"exact": None, "2 bits": mti.Quantize(2)}
    results = mti.sweep(lm, tokens, attacks, defense=defenses, seeds=iter([4]))
    assert results["kl"].dims == ("attack", "defense", "seed", "example")
    for attack_name, attack in attacks.items():
        for defense_name, defense in defenses.items():
            expected = mti.score(lm, tokens, attack, defense=defense, seed=4).metrics["kl"].item()
            actual = results["kl"].sel(attack=attack_name, defense=defense_name).item()
            assert actual == pytest.approx(expected, rel=1e-4, abs=1e-7)
    with pytest.raises(mti.MTIError, match=r"defense=\{\} is not allowed"):
        mti.sweep(lm, tokens, defense={})
