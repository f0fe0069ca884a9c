"""`mti run --sources`: runs share their trained sources, and each can still be reported alone."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from mti_jax.persistence.training import trainer
from support.image_study import write_image_study


@pytest.mark.slow
def test_runs_share_a_source_and_keep_a_copy_of_its_image(checkpoint, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image_study(checkpoint)
    searches, run_search = [], trainer.run_search
    monkeypatch.setattr(trainer, "run_search", lambda *args: searches.append(args) or run_search(*args))

    def run_study(output_directory, *arguments):
        image = "--set=options.images=photo.png"
        code, output = run_cli("run", "study.yaml", image, f"--out={output_directory}", *arguments)
        assert code == 0, output
        return pd.read_parquet(f"{output_directory}/rows.parquet")

    first_rows = run_study("first", "--sources=shared/sources")
    pd.testing.assert_frame_equal(run_study("second", "--sources=shared/sources"), first_rows)
    assert len(searches) == 1
    run_study("other_budget", "--sources=shared/sources", "--set=options.epsilon=2/255")
    assert len(searches) == 2
    assert [path.name for path in Path("second/sources").iterdir()] == [first_rows["image"][0]]

    shutil.rmtree("shared")
    Path("second/report.html").unlink()
    assert run_cli("report", "second")[0] == 0
    assert Path("second/report.html").read_text().count("data:image/png") == 3
