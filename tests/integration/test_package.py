"""The built wheel, as a user without PyTorch installs it."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

from mti_jax.cli import demo

pytestmark = [pytest.mark.real, pytest.mark.slow]

ROOT = Path(__file__).parents[2]


def run_command(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_the_wheel_runs_the_demo_and_an_experiment_when_the_user_has_a_models_module(
    checkpoint, build_cpu_environment, tmp_path, monkeypatch
):
    uv, venv = [sys.executable, "-m", "uv", "--quiet"], tmp_path / "venv"
    run_command(*uv, "build", "--out-dir", tmp_path / "dist", ROOT)
    run_command(*uv, "venv", "--python", sys.executable, venv)
    run_command(*uv, "pip", "install", "--python", venv, *tmp_path.glob("dist/*.whl"))
    (site,) = venv.glob("lib/*/site-packages")
    assert not list(site.glob("torch*"))
    assert {path.parent.name for path in site.glob("mti_*/py.typed")} == {"mti_jax", "mti_models"}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    Path("models.py").write_text("raise SystemExit('the wrong models')")
    output = run_command(venv / "bin/mti", "demo")
    assert sum(demo.TARGET in line for line in output.splitlines() if line[0] == "│") >= len(demo.PROMPTS)
    assert "Checksum" in output
    assert imread("mti-demo.png").ndim == 3

    script = "import sys, mti_jax; sys.stderr = sys.stdout; mti_jax.load(sys.argv[1])"
    assert "PyTorch" not in run_command(venv / "bin/python", "-c", script, checkpoint("llama"))

    # With the model that the demo has downloaded, and a hub that refuses every connection.
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        offline_environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}",
            "XLA_FLAGS": build_cpu_environment(1)["XLA_FLAGS"],  # this run checks no numbers
        }
        overrides = ["model=openai-community/gpt2", "options={lengths: [64], depths: [0.5], keys: 2}"]
        run_command(
            venv / "bin/mti",
            "run",
            "passkey",
            "--out",
            "out",
            *(f"--set={override}" for override in overrides),
            env=offline_environment,
        )
    assert len(json.loads(Path("out/summary.json").read_text())["studies"]["passkey"]["figures"]) >= 8
