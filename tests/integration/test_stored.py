"""Every version opens what format 1 stored in `tests/stored`, which is never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import sync_playwright

import mti_jax as mti

SCRIPT = "<script>document.title='run'</script>"


@pytest.fixture
def stored_directory(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "stored/1", tmp_path / "stored")


def test_a_run_loads_completely(stored_directory, run_cli):
    (summary := stored_directory / "run/summary.json").rename(original := stored_directory / "original.json")
    assert run_cli("report", stored_directory / "run")[0] == 0
    expected_studies, actual_studies = (
        json.loads(path.read_text())["studies"] for path in (original, summary)
    )
    assert list(actual_studies) == list(expected_studies)
    # Stored as -1.05, outside the range of top1_agreement.
    expected_studies["text"]["figures"][3]["low"] = -1.0
    for name, study in expected_studies.items():
        pd.testing.assert_frame_equal(
            *(pd.DataFrame(summary_study["figures"]) for summary_study in (actual_studies[name], study))
        )
        assert actual_studies[name]["settings"] == study["settings"]


def test_a_conversation_loads_completely(stored_directory):
    lm, expected = (
        mti.load(stored_directory / "model"),
        json.loads((stored_directory / "conversation.json").read_text()),
    )
    chat = mti.Conversation.load(lm, stored_directory / "conversation")
    assert (chat.texts, chat.steps.tolist()) == (expected["texts"], expected["steps"])
    assert [sorted(row) for row in chat.spans] == expected["spans"]
    # These depend on the hidden note, the soft prompt and the noise, which only the stored cache has.
    np.testing.assert_allclose(chat.tell("and?").score("yes").logprobs, expected["logprobs"], atol=1e-4)


def test_a_trained_source_loads_completely(stored_directory):
    lm = mti.load(stored_directory / "model")
    source = mti.persistence.Trained.load(lm, *stored_directory.glob("run/sources/*/"))
    change = source.source.point - source.setup.passage.source(lm).point
    assert 0.5 * source.epsilon < np.abs(change).max() <= 1.001 * source.epsilon
    assert (source.setup.scenario.name, len(source.losses)) == ("tea", 3)


def test_a_newer_run_is_refused_by_its_format(stored_directory, run_cli):
    table = pq.read_table(path := stored_directory / "run/rows.parquet")
    manifest = json.loads(table.schema.metadata[b"mti_jax"]) | {"format": 99}
    pq.write_table(table.replace_schema_metadata({"mti_jax": json.dumps(manifest)}), path)
    code, output = run_cli("report", stored_directory / "run")
    assert (code, "has format 99" in output) == (2, True)


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_a_report_needs_no_network_and_shows_a_models_output_as_text(stored_directory, run_cli):
    table = pq.read_table(path := stored_directory / "run/rows.parquet")
    html_outputs = [text and f"{SCRIPT}<img src='http://localhost/'>" for text in table["output"].to_pylist()]
    pq.write_table(table.set_column(table.schema.get_field_index("output"), "output", [html_outputs]), path)
    assert run_cli("report", stored_directory / "run")[0] == 0
    report_url, requested_urls = (stored_directory / "run/report.html").as_uri(), []
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        # Bypass the content security policy, so that only escaping is tested.
        page = browser.new_context(offline=True, bypass_csp=True).new_page()
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(report_url)
        assert SCRIPT in page.inner_text("body")
        assert (page.title(), page.locator("script").count()) == ("Stored", 0)
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert min(widths) > 0
    assert requested_urls == [report_url]
