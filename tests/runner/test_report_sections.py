"""The tables of a task's report section."""

from pathlib import Path

import pytest

from mti_jax.runner.migrations import add_metric_definitions
from mti_jax.runner.report import task_section
from mti_jax.runner.report.section import Table
from mti_jax.runner.store import Store


def read_stored_study():
    store = Store(Path(__file__).parents[1] / "stored/1/run")
    study, rows = add_metric_definitions(store.read_manifest())["studies"]["recall"], store.read_rows()
    return study, rows[rows["study"] == "recall"].infer_objects()


def test_published_result_is_in_the_first_row_of_its_arm_in_the_headline():
    study, rows = read_stored_study()
    (arm,) = study["settings"]["arms"].values()
    arm["published"] = "0.5 in Table 2"
    section = task_section.build_section(study | task_section.summarize_study(study, rows), rows, Path())
    first, *others = (row["published"] for row in section.headline.rows)
    assert (first, set(others)) == ("0.5 in Table 2", {""})
    assert not any("published" in table.columns for table in section.tables)


def test_table_has_the_columns_that_its_first_row_lacks():
    assert Table("", [{"n": 1}, {"n": 2, "unreached": 0}]).columns == ["n", "unreached"]


def test_table_omits_a_column_without_values():
    assert Table("", [{"n": 1, "p": None}, {"n": 2, "p": float("nan")}]).columns == ["n"]


@pytest.mark.parametrize(
    ("attack", "defense", "expected"),
    [(["Gaussian(1)"], [], False), (["Gaussian(1)"], ["Quantize(4)"], True), (["Quantize(4)"], [], True)],
)
def test_memory_is_not_plotted_if_only_an_attack_changes_the_bytes(attack, defense, expected):
    study, rows = read_stored_study()
    (arm,) = study["settings"]["arms"].values()
    arm.update(attack=attack, defense=defense)
    rows = rows.assign(clean_cache_bytes=1000.0, cache_bytes=900.0 - 10 * rows["setting"])
    section = task_section.build_section(study | task_section.summarize_study(study, rows), rows, Path())
    assert ("Quality against memory" in [plot.description for plot in section.plots]) == expected
