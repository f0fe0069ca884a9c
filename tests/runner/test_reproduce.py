"""`make reproduce`."""

import re
from pathlib import Path

import pandas as pd
import pytest

from mti_jax.runner.config_loader import list_builtin_experiments
from mti_models.errors import MTIError
from reproduce import __main__ as command
from reproduce.rendering import TEMPLATE_SUFFIX, find_record, format_estimate, write_block

ROOT = Path(__file__).parents[2]
PAGE = "Before.\n\n<!-- reproduce: noise.kl -->\n\n{}\n\n<!-- /reproduce -->\n\nAfter.\n"
EXPERIMENT = "model: {}\ntask: sst2\nbatch_size: 2\nattack: Gaussian(1)\nover: {{sigma: [1, 3]}}\n"
TEMPLATE = '{{ find(none, sigma=3, metric="kl").attacked | number(3, 1e6) }} \\1'


def test_tables_come_only_from_a_finished_run_with_current_settings(
    tmp_path, checkpoint, run_cli, monkeypatch, capsys
):
    experiment = EXPERIMENT.format(checkpoint("distilbert-classes"))
    for name, content in {
        "experiments/noise.yaml": experiment + "options: {max_tokens: 12}",
        "reproduce/templates/noise.kl.md.jinja": TEMPLATE,
        "docs/page.md": PAGE.format("old"),
        "data/sst2.csv": "sentence,label\ntake it,0\ntake all of it,1\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(content)
    page, arguments = tmp_path / "docs/page.md", ["--data-dir", str(tmp_path / "data")]
    monkeypatch.setattr(command.subprocess, "call", lambda words: run_cli(*map(str, words[1:]))[0])

    assert command.main([*arguments, "--no-run"], tmp_path) == 0
    assert page.read_text() == PAGE.format("old")

    assert command.main(arguments, tmp_path) == 0
    mean_kl = pd.read_parquet(tmp_path / "results/noise/rows.parquet").query("sigma == 3")["kl"].mean()
    assert mean_kl > 1e-8
    assert page.read_text() == PAGE.format(f"{mean_kl * 1e6:,.3f} \\1")

    page.write_text(PAGE.format("old"))
    (tmp_path / "experiments/noise.yaml").write_text(experiment)  # max_tokens has its default now
    assert command.main(arguments, tmp_path) == 1
    assert "differs from noise.yaml in options of 'sst2'" in capsys.readouterr().err
    assert page.read_text() == PAGE.format("old")


def test_find_record_requires_one_match():
    records = [
        {"metric": "f1", "values": {"sigma": sigma}, "group": group}
        for sigma in (1, 3)
        for group in ({}, {"calls": 2})
    ]
    summary = {"studies": {"agent": {"figures": records}}}
    assert find_record(summary, "agent", sigma=3) is records[2]
    assert find_record(summary, "agent", sigma=3, calls=2) is records[3]
    for conditions, count in [({"metric": "f1"}, 2), ({"sigma": 2}, 0), ({"layer": 1}, 0)]:
        with pytest.raises(MTIError, match=f"matches {count} records"):
            find_record(summary, "agent", **conditions)


def test_format_estimate_signs_only_changes():
    record = {"attacked": 0.903, "change": 0.008, "low": -0.0001, "high": None}
    assert format_estimate("attacked", record, 1, 100, signed=True) == "90.3 [0.0, n/a]"
    assert format_estimate("change", record, 2, 100, signed=True) == "+0.80 [\N{MINUS SIGN}0.01, n/a]"


def test_write_block_rejects_a_missing_end_marker(tmp_path):
    page, content = tmp_path / "page.md", "<!-- reproduce: first -->\n" + PAGE
    page.write_text(content)
    with pytest.raises(MTIError, match="no page has the line <!-- reproduce: first -->"):
        write_block([page], "first", "new")
    assert page.read_text() == content


def test_each_block_has_a_template_of_a_builtin_experiment():
    templates = command.list_templates(ROOT)
    text = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    assert templates.keys() <= list_builtin_experiments().keys()
    assert set(re.findall(r"^<!-- reproduce: (\S+) -->$", text, re.MULTILINE)) == {
        path.name.removesuffix(TEMPLATE_SUFFIX) for paths in templates.values() for path in paths
    }
