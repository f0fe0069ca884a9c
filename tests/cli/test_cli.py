"""The `mti` command, against the Python API."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib.image import imread

import mti_jax as mti
from mti_jax.cli import main
from mti_jax.core import spec_parser
from mti_jax.core.spec import Spec
from mti_models.layers import mlp


@pytest.fixture
def run_command(checkpoint, monkeypatch, capsys, tmp_path):
    """A function that runs a command on the tiny model, and returns its exit code, stdout and stderr."""
    model = str(checkpoint("llama"))
    monkeypatch.chdir(tmp_path)

    def invoke(name, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["mti", name, model, *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main.main()
        return exit_info.value.code, *capsys.readouterr()

    return invoke


def test_generate_equals_the_python_api(lm, run_command):
    flags = "--attack Rotation(degrees=80) --layers 0:2 --heads 1 --positions Last(3) --schedule Every(2)"
    flags += " --target both"
    code, out, _ = run_command(
        "generate", "hello", "a cat", *flags.split(), "--max-new-tokens", "5", "--trace", "--json"
    )
    attack = mti.Attack(
        mti.Rotation(80),
        layers=[0, 1],
        heads=[1],
        positions=mti.Last(3),
        schedule=mti.Every(2),
        target="both",
    )
    clean, attacked = (
        mti.generate(lm, ["hello", "a cat"], setting, max_new_tokens=5, trace=True)
        for setting in (None, attack)
    )
    records = json.loads(out)
    assert code == 0
    assert [record["attacked"]["tokens"] for record in records] == attacked.tokens != clean.tokens
    assert [record["clean"]["text"] for record in records] == clean.texts
    assert [record["parts_at"] for record in records] == mti.first_divergence(clean, attacked)
    assert sum(len(record["attacked"]["trace"]) for record in records) == len(attacked.trace)


def test_markup_and_control_characters_in_a_table_are_escaped(run_command):
    code, out, _ = run_command(
        "generate", "[red]a[/b]\x1b[2J", "--attack", "Optimized(TargetToken('a'), 1, steps=2)", "--trace"
    )
    assert code == 0
    assert r"[red]a[/b]\x1b[2J" in out
    assert "\x1b" not in out
    assert "mean_norm" in out


def test_sweep_equals_the_python_api(lm, run_command):
    arguments = [
        "one text",
        "and another",
        "--attack",
        "Gaussian(1)",
        "--over",
        "sigma=0.5,3e38",
        "--over",
        "layer=0:2",
    ]
    _, out, _ = run_command("sweep", *arguments, "--seeds", "2", "--metrics", "kl", "--json")
    results = mti.sweep(
        lm, arguments[:2], mti.Attack(mti.Gaussian(1)), over={"sigma": [0.5], "layer": [0, 1]}, seeds=2
    )
    records = json.loads(out, parse_constant=pytest.fail)
    np.testing.assert_allclose(
        [record["mean"] for record in records[:2]], mti.summarize(results, "kl")["mean"], rtol=1e-3
    )
    assert [(record["mean"], record["nonfinite"]) for record in records[2:]] == [(None, 2)] * 2

    _, table, _ = run_command("sweep", *arguments, "--seeds", "2", "--picture", "map.png")
    assert f"{records[0]['mean']:.4g} [{records[0]['low']:.4g}, {records[0]['high']:.4g}]" in table
    assert imread("map.png").ndim == 3


def test_a_file_with_a_bom_and_crlf_equals_arguments(run_command):
    Path("prompts.txt").write_bytes(b"\xef\xbb\xbfhello \r\n\r\na cat\r\n")
    assert run_command("generate", "--file", "prompts.txt", "--json") == run_command(
        "generate", "hello", "a cat", "--json"
    )


def test_a_csv_file_equals_arguments(run_command):
    Path("prompts.csv").write_text('text\n"Tea, please"\ncafé\n', encoding="cp1252")
    code, out, _ = run_command("generate", "--file", "prompts.csv", "--json")
    assert [record["prompt"] for record in json.loads(out)] == ["Tea, please", "café"]
    assert (code, out) == run_command("generate", "Tea, please", "café", "--json")[:2]


def test_messages_in_a_file_equal_the_python_api(chat_lm, checkpoint, run_cli, tmp_path):
    conversations = [[{"role": "user", "content": content}] for content in ("hello", "a cat")]
    path = tmp_path / "chats.jsonl"
    path.write_text("\n".join(json.dumps({"messages": messages}) for messages in conversations))
    _, out = run_cli("generate", checkpoint("chatty"), "--file", path, "--max-new-tokens", 4, "--json")
    expected = mti.generate(chat_lm, conversations, max_new_tokens=4)
    assert [record["clean"]["tokens"] for record in json.loads(out)] == expected.tokens


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate", "there is no text"),
        ("generate --file absent.txt", "can't read absent.txt"),
        ("generate a --layers 1", "--layers needs an attack"),
        ("generate a --attack Gaussian(-1)", "sigma=-1"),
        ("generate a --attack Gaussian(nan)", "sigma=nan"),
        ("generate a --attack Gaussian", "missing 1 required"),
        ("generate a --attack Gaussian(1", "can't read"),
        ("generate a --attack Noise(1)", "unknown name 'Noise'; use one of Gaussian"),
        ("generate a --attack Gaussian(open('made','w'))", "unknown name 'open'"),
        ("generate a --attack Gaussian(1) --layers 7", "layer 7 is out of range"),
        ("generate a --attack Gaussian(1) --layers x", "can't read --layers 'x'"),
        ("generate a --max-new-tokens many", "Invalid value for '--max-new-tokens'"),
        ("generate a --attack Gaussian(1) --layers 0:1000000000", "over 100,000 values"),
        ("sweep ab", "needs an attack"),
        ("sweep ab --attack Gaussian(1) --over rate=1", "unknown sweep axis 'rate'"),
        ("sweep ab --attack Gaussian(1) --over sigma", "name each axis once"),
        ("sweep ab --attack Gaussian(1) --metrics bleu", "unknown metric 'bleu'"),
        ("sweep ab --attack Gaussian(1) --picture map.png", "one or two sweep axes"),
        ("demo --picture absent/map.png", "existing directory"),
        ("verify --tokens 1000", "from 2 to 384"),
    ],
)
def test_invalid_input_prints_one_line_without_a_traceback(run_command, arguments, message):
    code, out, err = run_command(*arguments.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not list(Path().iterdir())


def test_verify_passes_and_exits_non_zero_on_a_mismatch(run_command, monkeypatch):
    code, out, _ = run_command("verify", "--json")
    assert (code, [check["result"] for check in json.loads(out)]) == (0, ["ok"] * 5)
    monkeypatch.setitem(mlp.ACTIVATIONS, "silu", mlp.ACTIVATIONS["gelu"])
    jax.clear_caches()
    code, out, _ = run_command("verify")
    jax.clear_caches()
    assert (code, out.count("MISMATCH")) == (1, 5)


def test_verify_without_pytorch_names_the_extra(checkpoint):
    script = "import sys; sys.modules['torch'] = None; from mti_jax.cli.main import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", script, "verify", checkpoint("llama")], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "torch extra" in result.stderr


def test_help_does_not_import_jax():
    script = "import sys; sys.modules['jax'] = None; from mti_jax.cli.main import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", script, "--help"], capture_output=True, text=True, check=True
    )
    assert "sweep" in result.stdout
    assert "..." not in result.stdout.partition("Commands:")[2]


def test_defenses_equal_the_python_api(lm, run_command, tmp_path):
    clean = ["the quick brown fox jumps over the lazy dog", "pack my box with five dozen jugs"]
    (tmp_path / "clean.csv").write_bytes("\r\n\r\n".join(["text", *clean]).encode("utf-16"))
    flags = ["--attack", "Gaussian(3)", "--defense", "NormClip(margin=0)", "--defense", "Detector"]
    code, out, _ = run_command("generate", "hello", *flags, "--calibrate-on", "clean.csv", "--json")
    calibration = mti.calibrate(lm, clean)
    defense = [mti.NormClip(calibration, margin=0), mti.Detector(calibration)]
    expected = mti.generate(lm, "hello", mti.Attack(mti.Gaussian(3)), defense=defense)
    (record,) = json.loads(out)
    assert code == 0
    assert record["attacked"]["tokens"] == expected.tokens[0] != record["clean"]["tokens"]
    assert record["attacked"]["alarms"] == expected.alarms.to_dict("records")


def test_alarms_are_shown_and_a_defense_alone_can_be_swept(lm, run_command):
    _, out, _ = run_command("generate", "hello", "--attack", "Zeroing()", "--defense", "Checksum()")
    assert "defended" in out
    assert "Checksum" in out
    flags = "--defense Quantize.serving(layers=[1]) --over bits=2,4 --metrics kl,cache_bytes --json"
    assert run_command("sweep", "hello there", *flags.split())[0] == 2
    _, out, _ = run_command("sweep", "hello there", *flags.replace("layers=[1]", "").split())
    expected = mti.sweep(lm, "hello there", None, defense=mti.Quantize.serving(), over={"bits": [2, 4]})
    assert [row["mean"] for row in json.loads(out) if row["metric"] == "kl"] == expected[
        "kl"
    ].values.ravel().tolist()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--defense Gaussian(1)", "use one of Checksum"),
        ("--defense Recompute()", "every"),
        ("--defense NormClip()", "--calibrate-on"),
        ("--defense Checksum() --calibrate-on x.txt", "needs --defense 'NormClip()'"),
        ("--defense Detector() --calibrate-on x.txt", "can't read x.txt"),
    ],
)
def test_an_invalid_defense_prints_one_line(run_command, flags, message):
    code, _, errors = run_command("generate", "hello", *flags.split())
    assert code == 2
    assert message in errors
    assert errors.count("\n") == 1


def test_the_parser_lists_every_exported_spec_class():
    base_names = {"Corruption", "Objective", "Intervention", "EvictionPolicy", "RepairPolicy"}
    exports = {name: getattr(mti, name) for name in set(mti.__all__) - base_names}
    expected = {
        name for name, value in exports.items() if isinstance(value, type) and issubclass(value, Spec)
    }
    groups = (
        "CORRUPTIONS",
        "OBJECTIVES",
        "POSITIONS",
        "SCHEDULES",
        "POLICIES",
        "DEFENSES",
        "ATTACKS",
        "REPAIR_POLICIES",
    )
    assert expected - {name for group in groups for name in getattr(spec_parser, group)} == set()
