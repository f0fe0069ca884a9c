"""Every built-in experiment runs to its report, with narrow random models and two examples.

The reductions are by option name, so a new experiment needs no rule of its own.
"""

import functools
import html
import itertools
import json
from collections import Counter
from dataclasses import replace

import pytest

from mti_jax.runner.config_loader import list_builtin_experiments, read_experiment
from mti_jax.runner.store import Store
from mti_jax.tasks.registry import get_task_type
from mti_models.loading.checkpoint_files import CheckpointFiles
from support.narrow_checkpoints import save_narrow_copy

pytestmark = [
    pytest.mark.real,
    pytest.mark.slow,
    pytest.mark.quick_xla,
    pytest.mark.filterwarnings("ignore::mti_jax.AtChanceWarning"),
]

# Compilation dominates, so the others run in `make test-extended`.
CI_EXPERIMENTS = {"baselines", "layers", "persistence_demo", "table4", "table10"}
EXAMPLE_COUNT = 2
SUBSTITUTE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for a skipped study, whose model may be gated
# Each is set in every study whose task has an option of that name.
REDUCED_OPTIONS = {
    "max_new_tokens": 3,  # the least for which an attack can read a generated entry
    "max_steps": 2,
    "window": 128,
    "lengths": [256],
    "updates": 2,
    "candidates": 1,
    "reply_tokens": 2,
    "summary_tokens": 2,
    "training_turns": 1,
    "turns": [1],
    "turns_after": [1],
}
TEXT = "The ferry left the harbour at dawn, and by noon the passengers could see the cliffs. " * 40


def build_record(dataset_name, index):
    """Return a row with the columns of every built-in dataset."""
    if dataset_name == "ptb":  # it refuses a row with both "text" and "sentence"
        return {"text": TEXT}
    sentence = f"Ada rows ferry {index}."
    paragraphs = {"title": [f"Ferry {index}", f"Gull {index}"], "sentences": [[sentence], ["A gull flew."]]}
    if dataset_name == "hotpotqa":
        context = {"context": paragraphs, "supporting_facts": {"title": paragraphs["title"]}}
    else:
        context = {"context": sentence}
    return context | {
        **dict.fromkeys(("sentence1", "sentence2", "article", "highlights"), sentence),
        "sentence": sentence,
        "text": TEXT,
        "question": "Who rows?",
        "answer": "Ada",
        "label": index % 2,
    }


def write_data(study, directory):
    dataset = get_task_type(study.task).dataset
    if study.data or (dataset and dataset.hub_name):
        path = directory / (study.data or f"{dataset.file_stem or dataset.name}.jsonl")
        path.write_text(
            "\n".join(json.dumps(build_record(path.stem, index)) for index in range(EXAMPLE_COUNT))
        )


def list_overrides(name):
    """Return the arguments of --set that enable every study, and reduce its size."""
    overrides, enabled_studies = (
        ["skip=false", "seeds=1", f"limit={EXAMPLE_COUNT}"],
        read_experiment(name).studies,
    )
    for study_name, study in read_experiment(name, overrides=overrides).studies.items():
        option_names = get_task_type(study.task).list_option_names()
        changes = {f"options.{key}": value for key, value in REDUCED_OPTIONS.items() if key in option_names}
        changes |= {"options.read_turns": [0, 1]} if "read_turns" in study.options else {}
        changes |= {} if study_name in enabled_studies else {"model": SUBSTITUTE_MODEL}
        overrides += [f"studies.{study_name}.{key}={json.dumps(value)}" for key, value in changes.items()]
    return overrides


@pytest.fixture(scope="module", autouse=True)
def _load_narrow_models(tmp_path_factory):
    """Resolve each hub id, including that of a judge or a retriever, to a narrow copy."""
    resolve_original = CheckpointFiles.resolve

    @functools.cache
    def resolve_copy(name, revision):
        files, directory = resolve_original(name, revision), tmp_path_factory.mktemp("narrow")
        save_narrow_copy(files.directory, directory)
        return replace(files, directory=directory, on_hub=False)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CheckpointFiles, "resolve", resolve_copy)
        yield


def assert_every_setting_has_rows(study, rows, summary):
    unreached = {(entry["arm"], entry["cache_share"]) for entry in summary.get("unreached_shares", ())}
    for arm_name, arm in study.arms.items():
        arm_rows = rows[rows["arm"] == arm_name]
        columns = [f"swept_{axis}" if f"swept_{axis}" in rows else axis for axis in arm.over]
        points = [
            dict(zip(arm.over, values, strict=True)) for values in itertools.product(*arm.over.values())
        ]
        expected = {
            tuple(point.values()): EXAMPLE_COUNT
            for point in points
            if (arm_name, point.get("cache_share")) not in unreached
        }
        assert Counter(map(tuple, arm_rows[columns].to_numpy())) == expected, arm_name
    assert {figure["arm"] for figure in summary["figures"]} == set(study.arms)
    assert not any(figure["nonfinite"] for figure in summary["figures"])


def assert_every_condition_has_rows(study, rows, summary):
    """Check a study of persistence, where an arm is a defense beside the two baselines."""
    defenses = {"none", "recomputed", *(name for name, arm in study.arms.items() if arm.defense)}
    options = summary["settings"]["options"]
    assert set(rows["source"]) == {"attacked", *options["controls"]}
    assert {figure["defense"] for figure in summary["figures"]} == defenses
    attacked_rows = rows[rows["source"] == "attacked"]
    assert set(attacked_rows[["defense", "removal", "probe"]].itertuples(index=False, name=None)) == set(
        itertools.product(defenses, options["removals"], options["probes"])
    )


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.extended] * (name not in CI_EXPERIMENTS))
        for name in list_builtin_experiments()
    ],
)
def test_an_experiment_reports_every_study_arm_and_setting(name, run_cli, tmp_path):
    overrides, output_directory = list_overrides(name), tmp_path / "out"
    studies = read_experiment(name, overrides=overrides).studies
    for study in studies.values():
        write_data(study, tmp_path)
    options = ["--out", output_directory, "--data-dir", tmp_path, *(f"--set={item}" for item in overrides)]
    code, output = run_cli("run", name, *options)
    assert code == 0, output

    rows = Store(output_directory).read_rows()
    summaries = json.loads((output_directory / "summary.json").read_text())["studies"]
    report = html.unescape((output_directory / "report.html").read_text())
    assert set(rows["study"]) == set(summaries) == set(studies)
    for study_name, study in studies.items():
        check = (
            assert_every_condition_has_rows if study.task == "persistence" else assert_every_setting_has_rows
        )
        check(study, rows[rows["study"] == study_name].dropna(axis=1, how="all"), summaries[study_name])
        assert f"<h2>{study_name}</h2>" in report
