"""A run is resumed only by the code that started it."""

import json
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

from mti_jax.runner import execution
from mti_jax.runner.plugins import load_plugins
from mti_jax.runner.store import Store
from mti_models.errors import MTIError

pytestmark = pytest.mark.filterwarnings("ignore::mti_jax.AtChanceWarning")

NEW_KEYS = ("plugin_modules_sha256", "plugin_values_sha256", "source_sha256")
FILES = {
    "plugin.py": (
        "import importlib, json, pathlib, numpy\n"
        "from study_tools import direct\n"
        "importlib.import_module('study_dynamic')\n"
        "OFFSET = json.loads(pathlib.Path('offset.json').read_text())\n"
        "def scale(vector, key):\n"
        "    import study_lazy\n"
        "    return vector * direct.SCALE + OFFSET\n"
        "if __name__ == '__main__':\n"
        "    import study_script, study_missing\n"
    ),
    "study_tools/__init__.py": "",
    "study_tools/direct.py": "from .indirect import SCALE\n",
    "study_tools/indirect.py": "SCALE = 1\n",
    "study_tools/unused.py": "",
    "study_dynamic.py": "",
    "study_lazy.py": "",
    "study_script.py": "raise SystemExit('must not run')\n",
    "offset.json": "0",
}


@pytest.fixture
def run_study(tmp_path, checkpoint, run_cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    Path("rows.csv").write_text("sentence,label\nfine,1\ndull,0\n")
    model = checkpoint("distilbert-classes")
    Path("study.yaml").write_text(f"{{model: {model}, task: sst2, data: rows.csv, attack: Zeroing()}}")
    yield lambda *options, out="out": run_cli("run", "study.yaml", "--out", out, *options)
    load_plugins([])


def test_local_modules_are_found_however_they_are_imported(run_study):
    expected = ["dynamic", "lazy", "script", "tools", "tools.direct", "tools.indirect"]
    for _ in range(2):
        assert list(load_plugins([Path("plugin.py")]).module_digests) == [
            f"study_{name}" for name in expected
        ]


def test_run_is_rejected_after_its_plugin_module_or_value_changes(run_study):
    options = ("--plugin", "plugin.py", "--set", "attack=Attack(scale)")
    assert run_study(*options)[0] == 0
    Path("study_tools/unused.py").write_text("SCALE = 3\n")
    assert run_study(*options)[0] == 0
    Path("offset.json").write_text("1")
    assert "plugin_values_sha256" in run_study(*options)[1]
    Path("offset.json").write_text("0")
    Path("study_tools/indirect.py").write_text("SCALE = 0.0\n")
    assert "plugin_modules_sha256.study_tools.indirect" in run_study(*options)[1]
    assert run_study(*options, out="new")[0] == run_study(out="zeroed")[0] == 0
    old, new, zeroed = (
        pd.read_parquet(f"{out}/rows.parquet")["kl"].sum() for out in ("out", "new", "zeroed")
    )
    assert new == pytest.approx(zeroed) != pytest.approx(old)


def test_unfinished_run_is_resumed_only_by_the_same_source(run_study, monkeypatch):
    def interrupt(*arguments):
        raise MTIError("interrupted")

    with monkeypatch.context() as patch:
        patch.setattr(Store, "write_results", interrupt)
        assert "interrupted" in run_study()[1]
    with monkeypatch.context() as patch:
        patch.setattr(execution, "compute_library_digest", lambda: "another version")
        assert "the source of mti_jax" in run_study()[1]
    text = (path := Path("out/manifest.json")).read_text()
    path.write_text(
        json.dumps({key: value for key, value in json.loads(text).items() if key not in NEW_KEYS})
    )
    assert "the source of mti_jax" in run_study()[1]
    path.write_text(text)
    code, output = run_study()
    assert (code, "Another version" in output) == (0, False)


def test_finished_run_without_digests_is_reported_again(run_study):
    assert run_study()[0] == 0
    table = pq.read_table(path := Path("out/rows.parquet"))
    manifest = json.loads(table.schema.metadata[b"mti_jax"])
    manifest = {key: value for key, value in manifest.items() if key not in NEW_KEYS}
    pq.write_table(table.replace_schema_metadata({"mti_jax": json.dumps(manifest)}), path)
    content = path.read_bytes()
    code, output = run_study()
    assert (code, "Another version" in output, path.read_bytes()) == (0, True, content)
