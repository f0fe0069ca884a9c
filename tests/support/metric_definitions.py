"""The metrics of each kind of study, as runs of format 1 define them."""

from mti_jax.metrics.metric import Metric
from mti_jax.runner.migrations import add_metric_definitions


def get_metrics(kind):
    manifest = add_metric_definitions({"studies": {kind: {"kind": kind}}})
    return [Metric(**fields) for fields in manifest["studies"][kind]["metrics"]]
