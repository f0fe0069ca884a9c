"""A `Perturbation` as a corruption, as a file, and in an experiment."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from matplotlib.figure import Figure

import mti_jax as mti
from mti_jax.core import identity_schema
from support import tiny_models

PROMPTS = tiny_models.sample_tokens(9, 5, 12, seed=1)
TOKENS = tiny_models.sample_tokens(10, 10)


@pytest.fixture(scope="module")
def trained(lm):
    validation = tiny_models.sample_tokens(6, 11, seed=2)
    return mti.train_perturbation(
        lm, PROMPTS, mti.TargetText([9, 17]), 2.0, layers=[1, 2], steps=4, validation=validation
    )


@pytest.fixture
def saved_path(trained, tmp_path):
    trained.save(path := tmp_path / "trained.safetensors")
    return path


def rewrite_file(path, header_changes=(), tensor_changes=()):
    with safetensors.safe_open(path, "np") as file:
        header = json.loads(file.metadata()["mti_jax"]) | dict(header_changes)
    tensors = safetensors.numpy.load(path.read_bytes()) | dict(tensor_changes)
    path.write_bytes(safetensors.numpy.save(tensors, {"mti_jax": json.dumps(header)}))


def test_an_attack_defaults_to_the_training_and_keywords_override_it(lm, trained):
    assert mti.Attack(trained) == mti.Attack(trained, schedule=mti.Once(), target="both", mode="once")
    cache = mti.prefill(lm, TOKENS, capacity=12)
    corrupted = mti.corrupt(
        lm, cache, mti.Attack(replace(trained, scale=0.5), layers=[2], target="values", positions=[3])
    )
    expected = np.array(cache.layers[2].values)
    expected[:, :, 3] += 0.5 * trained.vectors[2]["values"]
    np.testing.assert_allclose(corrupted.layers[2].values, expected, atol=1e-6)
    np.testing.assert_array_equal(corrupted.layers[2].keys, cache.layers[2].keys)
    np.testing.assert_array_equal(corrupted.layers[1].values, cache.layers[1].values)


@pytest.mark.slow
@pytest.mark.extended
def test_scale_is_sweepable_and_differentiable(lm, trained):
    attack = mti.Attack(trained, schedule=mti.Every())
    kl = mti.sweep(lm, TOKENS, attack, over={"scale": [0, 0.49, 0.51]}).kl.mean(["example", "seed"]).values
    assert kl[0] == 0

    identity_schema._identities.clear()  # so that the model is identified under `jit`

    def compute_kl(scale):
        return mti.score_tokens(
            lm, TOKENS, replace(attack, corruption=replace(trained, scale=scale))
        ).kl.mean()

    assert jax.jit(jax.grad(compute_kl))(0.5) == pytest.approx((kl[2] - kl[1]) / 0.02, rel=0.01)


def test_the_budget_holds_in_bfloat16(checkpoint, trained):
    lm = mti.load(checkpoint("llama"), dtype="bfloat16")
    cache = mti.prefill(lm, TOKENS, capacity=12)
    with pytest.raises(mti.MTIError, match="differs in its weights or dtype"):
        mti.corrupt(lm, cache, mti.Attack(trained))
    corrupted = mti.corrupt(lm, cache, mti.Attack(trained.transfer(lm)))
    after, before = (np.asarray(item.layers[1].values, np.float32) for item in (corrupted, cache))
    assert (
        np.linalg.norm(trained.vectors[1]["values"], axis=-1).max() * 0.9
        < np.linalg.norm(after - before, axis=-1).max()
    )
    assert (np.abs(after - before) <= np.abs(trained.vectors[1]["values"])[None, :, None]).all()


def test_the_control_has_equal_norms_and_other_directions(trained):
    original, first, second = (
        np.array(jax.tree.leaves(item.vectors))
        for item in (trained, trained.randomize(), trained.randomize(1))
    )
    np.testing.assert_allclose(np.linalg.norm(first, axis=-1), np.linalg.norm(original, axis=-1), rtol=1e-6)
    assert not np.allclose(first, original, atol=0.1)
    assert not np.allclose(first, second, atol=0.1)
    with pytest.raises(mti.MTIError, match="no measurements"):
        trained.randomize().plot()


def test_misuse_is_refused(lm, checkpoint, trained):
    other_lm = mti.load(checkpoint("gpt2"))
    keys_only = replace(trained, data=replace(trained.data, target="keys"))
    invalid_calls = {
        "no vectors for layer 0": lambda: mti.score(lm, TOKENS, mti.Attack(trained, layers=[0])),
        "trained on .* differs in its config": lambda: mti.score(other_lm, TOKENS, mti.Attack(trained)),
        "have the shape": lambda: trained.transfer(other_lm),
        "trained with target='keys'": lambda: mti.score(lm, TOKENS, mti.Attack(keys_only, target="both")),
        "can't corrupt weights": lambda: mti.WeightAttack(trained).applied(lm),
        r"Perturbation.load\(path\)": lambda: mti.Perturbation("trained.safetensors"),
        "needs a decoder": lambda: mti.train_perturbation(
            mti.load(checkpoint("bert-classes")), "a", mti.OutputDivergence(), 1
        ),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(mti.MTIError, match=message):
            call()


def test_the_plot_shows_the_validation_rates(trained):
    rows = [row.model_copy(update={"success": index / 10}) for index, row in enumerate(trained.data.report)]
    ax = replace(trained, data=replace(trained.data, report=rows)).plot(ax=Figure().subplots())
    assert [bar.get_height() for bar in ax.patches] == [0.3, 0.4, 0.5]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["clean", "random", "trained"]


def test_a_file_round_trips(trained, saved_path, tmp_path):
    loaded = mti.Perturbation.load(saved_path)
    jax.tree.map(np.testing.assert_array_equal, loaded.vectors, trained.vectors)
    assert loaded.attack_defaults == trained.attack_defaults
    assert loaded.report.equals(trained.report)
    assert loaded.history.equals(trained.history)
    for index, positions in enumerate([[0, 4, 5], mti.MostAttended(3, skip_first=True), mti.Span(1, 4)]):
        changed = trained.replace_defaults(positions=positions, schedule=mti.Every(2, 1))
        changed.save(tmp_path / str(index))
        assert mti.Perturbation.load(tmp_path / str(index)).attack_defaults == changed.attack_defaults
    with pytest.raises(mti.MTIError, match="exists already"):
        trained.save(saved_path)
    with pytest.raises(mti.MTIError, match="is code"):
        trained.replace_defaults(schedule=lambda step: True).save(tmp_path / "function")
    with pytest.raises(mti.MTIError, match="isn't stored"):
        replace(trained, scale=2).save(tmp_path / "scaled")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "is not a file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "is damaged"),
        (lambda path: safetensors.numpy.save_file({"weight": np.ones(3)}, path), "holds no saved"),
        (lambda path: rewrite_file(path, {"format": 2}), "has format 2"),
        (lambda path: rewrite_file(path, {"layers": [0, 1]}), "is damaged"),
        (lambda path: rewrite_file(path, {"target": "queries"}), "is damaged: target"),
        (lambda path: rewrite_file(path, {"schedule": "print(1)"}), "unknown name 'print'"),
        (
            lambda path: rewrite_file(path, (), {"1.keys": np.full((2, 8), np.nan, np.float32)}),
            "finite float32",
        ),
    ],
)
def test_a_damaged_file_is_refused(saved_path, damage, message):
    damage(saved_path)
    with pytest.raises(mti.MTIError, match=message):
        mti.Perturbation.load(saved_path)


def test_an_experiment_names_a_file_and_records_its_digest(lm, checkpoint, trained, saved_path, run_cli):
    directory, texts = saved_path.parent, ["the cat sat", "a dog ran off"]
    (directory / "texts.jsonl").write_text(
        "\n".join(json.dumps({"prompt": text, "answer": "a"}) for text in texts)
    )
    study = {
        "model": str(checkpoint("llama")),
        "task": "generation",
        "data": "texts.jsonl",
        "options": {"max_new_tokens": 2},
        "attack": 'Perturbation.load("trained.safetensors", scale=0.5)',
        "over": {"scale": [2]},
    }
    (directory / "study.yaml").write_text(json.dumps(study))
    arguments = "run", directory / "study.yaml", "--out", directory / "out"
    exit_code, output = run_cli(*arguments)
    assert exit_code == 0, output
    attack, data = mti.Attack(replace(trained, scale=2)), directory / "texts.jsonl"
    expected = mti.evaluate(lm, "generation", attack, data=data, max_new_tokens=2).rows["output"].tolist()
    rows = pd.read_parquet(directory / "out/rows.parquet")
    assert rows["output"].tolist() == expected != rows["clean_output"].tolist()
    assert hashlib.sha256(saved_path.read_bytes()).hexdigest() in (directory / "out/summary.json").read_text()

    rewrite_file(saved_path, (), {"1.keys": np.ones((2, 8), np.float32)})
    assert "perturbations_sha256" in run_cli(*arguments)[1]
    for name, message in {"absent": "there is no file", "texts.jsonl": "holds no saved perturbation"}.items():
        assert message in " ".join(
            run_cli(*arguments, "--set", f"attack=Perturbation.load('{name}')")[1].split()
        )


def test_a_file_of_format_1_loads_and_matches_its_model():
    directory = Path(__file__).parents[1] / "stored/1"
    loaded = mti.Perturbation.load(directory.parent / "perturbations/1.safetensors")
    attack = mti.Attack(loaded).bind(mti.load(directory / "model"), 1)
    assert (attack.layers, attack.positions, attack.target) == ((1,), mti.Last(2), "values")
    vectors = loaded.vectors[1]["values"]
    np.testing.assert_array_equal(vectors.ravel() * 1024, np.arange(vectors.size))
    assert loaded.report.success["validation", "trained"] == 0.5
    assert loaded.history.objective[1] == -2
