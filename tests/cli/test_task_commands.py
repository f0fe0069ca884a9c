"""The commands `evaluate` and `compare`, against the Python API."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

import mti_jax as mti

pytestmark = pytest.mark.filterwarnings("ignore::mti_jax.tasks.evaluation.AtChanceWarning")

QUESTIONS = [
    {"question": "who, me?", "choices": ["a gull", "a cat", "rain"], "answer": 1},
    {"question": "a boy?", "choices": ["ran", "flew"], "answer": 0},
]
SPREADSHEET = (
    "Question,Option A,Option B,Option C,Correct answer\r\n"
    '"who, me?",a gull,a cat,rain,B\r\na boy?,ran,flew,,A\r\n,,,,\r\n'
)
TEXT = ("a gull flew by an old pier in rain, and a boy ran " * 3)[: 4 * 31]
TEXT_ARGUMENTS = ("text", "--data", "text.txt", "--options", "{window: 32, prompt_share: 0.75}")


@pytest.fixture(autouse=True)
def _write_data_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("quiz.csv").write_text(SPREADSHEET, encoding="utf-8-sig")
    Path("text.txt").write_text(TEXT)


def test_evaluate_on_a_spreadsheet_equals_the_python_api(lm, checkpoint, run_cli):
    command = ("evaluate", checkpoint("llama"), "multiple_choice", "--data", "quiz.csv")
    flags = ("--attack", "Gaussian(1)", "--layers", "1", "--seed", "3")
    attack = mti.Attack(mti.Gaussian(1), layers=[1])
    expected = mti.evaluate(lm, "multiple_choice", attack, data=QUESTIONS, seed=3)
    code, output = run_cli(*command, *flags, "--json")
    rows = json.loads(output)["rows"]
    assert (code, [row["reference"] for row in rows]) == (0, ["a cat", "ran"])
    assert expected.rows["kl"].min() > 0
    assert [row["kl"] for row in rows] == expected.rows["kl"].tolist()

    code, output = run_cli(*command, *flags, "--picture", "bars.png")
    assert (code, imread("bars.png").ndim) == (0, 3)
    assert f"{expected.attacked['kl']:.4g} [" in output
    assert "attacked" in output
    assert "attacked" not in run_cli(*command)[1]


def test_compare_equals_the_python_api_with_evict(lm, checkpoint, run_cli):
    methods = [mti.Evict(ratio=0.5, policy=mti.KeyNorm()), mti.Evict(ratio=0.5, policy=mti.StreamingLLM(2))]
    tasks = {"text": {"window": 32, "prompt_share": 0.75}}
    expected = mti.compare_compression(lm, methods, [0.5, 0.2], tasks=tasks, data=[TEXT])
    assert expected["method"].unique().tolist() == ["KeyNorm", "StreamingLLM"]
    command = ("compare", checkpoint("llama"), *TEXT_ARGUMENTS, "--shares", "0.5,0.2")
    flags = ("--method", "KeyNorm", "--method", "StreamingLLM(2)")
    code, output = run_cli(*command, *flags, "--json")
    assert code == 0
    np.testing.assert_array_equal(np.float64([row["mean"] for row in json.loads(output)]), expected["mean"])

    code, output = run_cli(*command, *flags, "--metric", "perplexity", "--picture", "curves.png")
    perplexity = expected.query("metric == 'perplexity'")["mean"].iloc[0]
    assert (code, imread("curves.png").ndim) == (0, 3)
    assert f"{perplexity:.4g} [" in output
    assert (output.count("ratio=0.653"), output.count("can't reach the target")) == (2, 2)
    assert "unknown --metric 'kll'" in run_cli(*command, *flags, "--metric", "kll")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate quiz.csv", "unknown task 'quiz.csv'"),
        ("evaluate multiple_choice --data absent.csv", "absent.csv"),
        ("evaluate sst2 --data quiz.csv", "has no column"),
        ("evaluate multiple_choice --options chat", "use a mapping"),
        ("evaluate multiple_choice --options {'seed':1}", "seed"),
        ("evaluate synthetic --picture absent/bars.png", "existing directory"),
        ("compare synthetic", "Missing option '--method'"),
        ("compare synthetic --method Snap", "unknown name 'Snap'; use one of StreamingLLM"),
        ("compare synthetic --method SnapKV --shares 50", "--shares=50"),
    ],
)
def test_invalid_input_is_refused_before_the_model_loads(run_cli, arguments, message):
    command, *rest = arguments.split()
    code, output = run_cli(command, "./absent-model", *rest)
    assert (code, output.count("\n")) == (2, 1)
    assert message in output


def test_a_policy_as_a_defense_names_evict(lm):
    with pytest.raises(mti.MTIError, match=r"wrap it, as in Evict\(ratio=0.5, policy=KeyNorm\(\)\)"):
        mti.generate(lm, "a gull", defense=mti.KeyNorm())


def test_the_commands_of_the_readme_pass_validation(run_cli):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    commands = re.findall(r"^mti (\w+) \S+ (.*)", readme, re.MULTILINE)
    Path("book.txt").write_text(TEXT)
    assert [name for name, _ in commands] == ["evaluate", "attribute", "compare"]
    for name, arguments in commands:
        assert "absent-model" in run_cli(name, "./absent-model", *shlex.split(arguments))[1]
