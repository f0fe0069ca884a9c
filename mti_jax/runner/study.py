"""One study of an experiment, validated against its model and its data before any weights are read."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax
import pandas as pd

from mti_jax.persistence.task import PersistenceStudyPlan
from mti_jax.runner import schema
from mti_jax.runner.context import RunContext
from mti_jax.tasks.registry import create_task
from mti_jax.tasks.study_plan import prefix_errors
from mti_models.device_memory import require_memory, suggest_smaller_weights
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.loading.loader import load
from mti_models.sharding import DeviceMesh

_LOAD_ARGUMENTS = {
    "dtype",
    "revision",
    "context_length",
    "long_rope",
    "image_processor",
    "template_variables",
    "tensor_parallel",
}


class Study:
    """A model with the work that a task plans for it."""

    def __init__(self, name: str, config: schema.Study, context: RunContext) -> None:
        self.name, self.config, self._context = name, config, context
        self.load_arguments = config.model_dump(include=_LOAD_ARGUMENTS)
        with self.prefix_errors():
            self.plan = create_task(config.task, config.options, context).plan_study(config, self.load_model)
            if not self.plan.supports_reuse and any(arm.reuse for arm in config.arms.values()):
                raise MTIError(f"the key reuse is not allowed with the task {config.task}; use the task rag")
            self.abstract_lm = self.load_model(weights=False)

    def prefix_errors(self) -> AbstractContextManager[None]:
        return prefix_errors(f"study {self.name!r}")

    def load_model(self, weights: bool = True, **overrides: Any) -> LanguageModel:
        name, arguments = str(self.config.model), self.load_arguments | overrides
        if weights:
            return load(name, **arguments)
        # A dry run may be on a machine with fewer devices.
        return self._context.load_abstract_model(name, arguments | {"tensor_parallel": 1})

    def describe_estimate(self) -> dict[str, Any]:
        """Return the study's row in the table of a dry run."""
        columns = {"study": self.name, "model": self.abstract_lm.name, "task": self.config.task}
        return columns | self.plan.estimate(self.config.batch_size).to_columns(self.abstract_lm)

    def check_memory(self) -> None:
        """Require memory for the weights and one batch, which has one row unless `batch_size` is set."""
        with self.prefix_errors():
            model, batch_size = self.abstract_lm.model, self.config.batch_size or 1
            shard_count = DeviceMesh.from_shard_count(self.config.tensor_parallel).shard_count
            weight_bytes, replica_count = model.nbytes / shard_count, jax.local_device_count() // shard_count
            require_memory(weight_bytes, "its weights", suggest_smaller_weights(model.dtype))
            batch_bytes = self.plan.estimate(-(-batch_size // replica_count)).min_bytes / shard_count
            remedy = "lower batch_size" if batch_size > 1 else suggest_smaller_weights(model.dtype)
            require_memory(weight_bytes + batch_bytes, "its weights and one batch", remedy)

    def build_manifest(self, hash_checkpoint: Callable[[str, str | None], str]) -> dict[str, Any]:
        description = self.plan.describe()
        settings = self.config.model_dump(exclude={*schema.Arm.model_fields, "skip", "tensor_parallel"}) | {
            "options": description.pop("options"),
            "template_variables": self.abstract_lm.template_variables,
        }
        weights_digest = hash_checkpoint(str(self.config.model), self.config.revision)
        return {"settings": settings, "weights_sha256": weights_digest} | description

    def list_shared_images(self, rows: pd.DataFrame) -> list[Path]:
        """List the directories in --sources of the optimized images that `rows` name."""
        directory = self._context.sources_directory
        if directory is None or not isinstance(self.plan, PersistenceStudyPlan) or "image" not in rows:
            return []
        return [directory / name for name in rows["image"].dropna().unique()]

    def label_rows(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of all chunks in their stored form, with the study's name as the first column."""
        rows = self.plan.label_rows(rows)
        return pd.concat([pd.Series(self.name, rows.index, name="study"), rows], axis=1)
