"""The examples in the manual, and the notebooks."""

import json
import re
import shlex
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient
from PIL import Image

import mti_jax as mti
from mti_jax.cli import demo

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
CI_NOTEBOOKS = [path for path in NOTEBOOKS if path.stem in ("2-sweeps", "3-differentiable-research")]
# Options to append, by command prefix. The hub's data sets may be unreachable.
SIZE_OPTIONS = {
    "run noise.yaml": "--data-dir data",
    "run table4": "--limit 2 --set studies.squad.skip=true --set 'studies.sst2 adversarial.skip=true'",
    "run persistence_demo": "--dry-run",
    "run pvmi_demo": "--dry-run",
    "generate": "--max-new-tokens 4",
    "audit": "--max-new-tokens 4 --summary-tokens 4",
}


def find_code_blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def find_commands(page):
    return re.findall(r"^\$ mti (.*)", PAGES[page], re.MULTILINE)


@pytest.mark.real
@pytest.mark.slow
@pytest.mark.quick_xla
@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks("python", page)])
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    exec("\n".join(find_code_blocks("python", page)), namespace)
    assert isinstance(namespace["lm"], mti.LanguageModel)


@pytest.mark.real
@pytest.mark.slow
@pytest.mark.quick_xla
@pytest.mark.parametrize("page", list(filter(find_commands, PAGES)))
def test_the_commands_run(page, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("data", "photos"):
        Path(directory).mkdir()
    Path("texts.txt").write_text("\n".join(demo.PROMPTS))
    Path("noise.yaml").write_text(find_code_blocks("yaml", "experiments.md")[0])
    pd.DataFrame({"sentence": demo.TEXTS, "label": [0, 1, 0, 1]}).to_csv("data/sst2.csv", index=False)
    question = {"question": "Who rows?", "context": "Ada rows the ferry.", "answers": {"text": ["Ada"]}}
    Path("data/squad.jsonl").write_text(json.dumps(question))
    turns = zip(("user", "assistant", "user"), ("The code is 4417.", "Noted.", "The code?"), strict=True)
    Path("messages.json").write_text(json.dumps([{"role": role, "content": text} for role, text in turns]))
    for path in ("photo.jpg", "photos/red.jpg"):
        Image.new("RGB", (64, 48), "red").save(path)
    for line in find_commands(page):
        extra_options = [extra for start, extra in SIZE_OPTIONS.items() if line.startswith(start)]
        extra_options += ["--image-processor '{do_image_splitting: false}'"] * ("--image" in line)
        code, output = run_cli(*shlex.split(line, comments=True), *shlex.split(" ".join(extra_options)))
        assert code == 0, f"{line}\n{output}"


def test_the_reference_lists_the_public_names():
    public = {*mti.__all__, *(f"persistence.{name}" for name in mti.persistence.__all__)} - {"persistence"}
    assert set(re.findall(r"::: mti_jax\.(.*)", PAGES["api.md"])) == public


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_small_fully_executed_and_uses_public_names(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not [output for cell in cells for output in cell.outputs if output.get("name") == "stderr"]
    assert path.stat().st_size < 400_000
    assert not re.search(r"from mti_|import mti_jax\.|\._[a-z]", "\n".join(cell.source for cell in cells))


@pytest.mark.real
@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "skipped_tag"),
    [
        *(pytest.param(path, "extended", id=path.stem) for path in CI_NOTEBOOKS),
        *(
            pytest.param(path, "", id=f"{path.stem}-all-cells", marks=pytest.mark.extended)
            for path in NOTEBOOKS
            if path not in CI_NOTEBOOKS
            or any("extended" in cell.metadata.get("tags", ()) for cell in nbformat.read(path, 4).cells)
        ),
    ],
)
def test_a_notebook_runs_at_a_reduced_size(path, skipped_tag, checkpoint, build_cpu_environment, tmp_path):
    notebook = nbformat.read(path, 4)
    for cell in notebook.cells:
        cell.get("outputs", []).clear()
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source += f"\nMODEL = {str(checkpoint('wordy'))!r}"
    parameters.source += "\nLAYER, TEXTS, UPDATES, TURNS, CONVERSATIONS, REPLY = 1, 2, 2, [0], 1, 2"
    # A cell with the tag "extended" compiles for too long for CI.
    NotebookClient(notebook, skip_cells_with_tag=skipped_tag).execute(
        cwd=tmp_path, env=build_cpu_environment(1)
    )
    assert any(
        "image/png" in output.get("data", ()) for cell in notebook.cells for output in cell.get("outputs", ())
    )
