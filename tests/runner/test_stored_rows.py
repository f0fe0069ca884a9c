"""A run's rows are read back whole, whichever of its two files each study is in."""

import pandas as pd
import pytest

from mti_jax.metrics.metric import TIMING_METRICS
from mti_jax.runner.store import FORMAT, Store

TIMING_COLUMNS = [prefix + metric.name for prefix in ("", "clean_") for metric in TIMING_METRICS]
TASK_COLUMNS = {"arm": "a", "setting": 0, "seed": 0, "example": [0, 1], "score": [0.25, 0.75]}
# The rows of a persistence study have no arm, setting or example.
TABLES = {
    "persistence": pd.DataFrame({"study": "persistence", "seed": 0, "turns": [0, 1]}),
    "timed": pd.DataFrame({"study": "timed", "seed": 0, "defense_ms": [1.5, 2.5]}),
    "split": pd.DataFrame({"study": "split"} | TASK_COLUMNS | dict.fromkeys(TIMING_COLUMNS, (3.5, 4.5))),
}


@pytest.mark.parametrize("names", [["persistence"], ["timed"], ["persistence", "timed"], list(TABLES)])
def test_every_study_is_read_as_it_was_written(names, tmp_path):
    store = Store(tmp_path)
    store.write_file("manifest.json", b'{"format": %d, "libraries": {"mti-jax": "0"}}' % FORMAT)
    timings = [TABLES["timed"]] if "timed" in names else []
    store.write_results([TABLES[name] for name in names if name != "timed"], timings)
    rows = store.read_rows()
    for name in names:
        expected = TABLES[name]
        assert rows[rows["study"] == name][expected.columns].values.tolist() == expected.values.tolist()
