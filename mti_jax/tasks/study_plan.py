"""The work that a task does for one study of `mti run`."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np
import pandas as pd

from mti_jax.analysis.byte_targets import SHARE_AXIS, fit_shares, validate_shares
from mti_jax.analysis.calibrate import calibrate
from mti_jax.analysis.measurement import Setting
from mti_jax.attacks.perturbation import Perturbation
from mti_jax.core.digests import compute_json_digest
from mti_jax.core.spec_parser import REPAIR_POLICIES, parse_attacks, parse_defenses, parse_spec
from mti_jax.defenses.calibration import Calibration
from mti_jax.interventions.base import Intervention
from mti_jax.tasks.base import Task
from mti_jax.tasks.builtin.latency import Latency
from mti_jax.tasks.datasets.loading import TEXT_DATASET, Data, find_data_file
from mti_jax.tasks.estimate import Estimate, estimate_measurement
from mti_jax.tasks.sweeps.axes import build_settings_grid
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

if TYPE_CHECKING:
    from mti_jax.runner import schema

StudyConfig: TypeAlias = "schema.Study"
ModelLoader = Callable[..., LanguageModel]  # loads the study's model; its keywords override those of `load`
# From a chunk to its rows. It calls its second argument with each number of completed units.
Worker = Callable[[np.ndarray, Callable[[float], None]], pd.DataFrame]


class StudyPlan(ABC):
    """A study that has been validated against its data and its model's config, without any weights.

    Attributes:
        chunks: The units of work, in groups whose rows are stored together.
        unit_name: What a chunk holds, for progress messages.
        needs_all_processes: Whether `build_worker` does work that every process of a run shares.
        supports_reuse: Whether it reads the arms' key `reuse`.
    """

    chunks: list[np.ndarray]
    unit_name: ClassVar[str] = "examples"
    needs_all_processes: ClassVar[bool] = False
    supports_reuse: ClassVar[bool] = False

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return its part of the manifest: "options", "kind", and digests of all that its rows depend on."""

    @abstractmethod
    def build_worker(self, lm: LanguageModel) -> Worker: ...

    @abstractmethod
    def estimate(self, batch_size: int | None) -> Estimate: ...

    @abstractmethod
    def release_models(self) -> None:
        """Free the weights of the auxiliary models that its worker has loaded."""

    def label_rows(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of all chunks in their stored form."""
        return rows


class EvaluationStudyPlan(StudyPlan):
    """Scores a task's examples in every setting of every arm."""

    supports_reuse = True

    def __init__(self, task: Task, config: StudyConfig, load_model: ModelLoader) -> None:
        self._config, self._context = config, task.context
        self._records = task.read_data(self._find_data(task))
        self._calibration_records = (
            task.context.read_records(TEXT_DATASET, config.calibrate_on) if config.calibrate_on else []
        )
        self._abstract_lm = load_model(weights=False)
        measured_task = Latency(task=task) if config.timed else task
        self._prepared = measured_task.prepare(self._abstract_lm, self._records, config.limit)
        self._options = task.resolve_options(self._abstract_lm)
        self._perturbations: dict[str, Perturbation] = {}  # by file name
        self._perturbation_digests: dict[str, str] = {}
        self._unreached_shares: dict[tuple[str, float], float] = {}  # the least share, by arm and target
        self._arm_names, self._settings = self._build_settings(None)
        self._prepared.measure(self._abstract_lm, self._settings, config.batch_size)  # validates them
        self.chunks = list(self._prepared.requests.split_into_chunks(config.batch_size))

    def describe(self) -> dict[str, Any]:
        task, points = self._prepared.task, zip(self._arm_names, self._settings, strict=True)
        unreached_shares = [
            {"arm": arm_name, SHARE_AXIS: target, "least_share": share}
            for (arm_name, target), share in self._unreached_shares.items()
        ]
        optional = {"perturbations_sha256": self._perturbation_digests, "unreached_shares": unreached_shares}
        return {
            "options": self._options,
            "data_sha256": compute_json_digest([self._records, self._calibration_records]),
            "others_sha256": self._prepared.requests.compute_digests(),
            "kind": task.get_kind(self._abstract_lm),
            "groups": task.group_columns,
            "points": [{"arm": arm_name, "values": setting.point} for arm_name, setting in points],
            "metrics": list(map(asdict, self._prepared.metrics)),
            "chance_column": task.chance_column,
        } | {key: value for key, value in optional.items() if value}

    def build_worker(self, lm: LanguageModel) -> Worker:
        _, settings = self._build_settings(lm)
        lm = lm if self._config.timed else lm.spread()  # a timing is of one example, on one device
        measurement = self._prepared.measure(lm, settings, self._config.batch_size)
        return lambda chunk, advance: measurement.compute_rows(
            chunk, lambda row_count: advance(row_count / len(settings))
        )

    def estimate(self, batch_size: int | None) -> Estimate:
        return estimate_measurement(self._prepared.measure(self._abstract_lm, self._settings, batch_size))

    def release_models(self) -> None:
        self._prepared.requests.release_models()

    def label_rows(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Sort `rows`, and prepend the columns of the arm and the swept values."""
        rows = rows.sort_values(["setting", "example"], ignore_index=True)
        pairs = zip(self._arm_names, self._settings, strict=True)
        points = pd.DataFrame([{"arm": arm_name} | setting.point for arm_name, setting in pairs])
        points = points.drop(columns="seed").rename(
            columns=lambda name: f"swept_{name}" if name in rows else name
        )
        return pd.concat([points.loc[rows["setting"]].reset_index(drop=True), rows], axis=1)

    def _find_data(self, task: Task) -> Data:
        if self._config.data:
            return self._context.resolve_file(self._config.data, task.reader)
        if task.dataset and task.requires_data and self._context.data_directory:
            return find_data_file(self._context.data_directory, task.dataset)
        return None

    def _load_perturbation(self, path: str, scale: float = 1.0) -> Perturbation:
        """Read each file once, so that the rows come from the content that the manifest records."""
        if path not in self._perturbations:
            resolved_path = Path(self._context.resolve_file(path, "document"))
            self._perturbations[path] = Perturbation.load(resolved_path)
            self._perturbation_digests[path] = hashlib.sha256(resolved_path.read_bytes()).hexdigest()
        return replace(self._perturbations[path], scale=scale)

    def _build_settings(self, lm: LanguageModel | None) -> tuple[list[str], list[Setting]]:
        """Return each setting's arm, and the settings. Without `lm`, calibrations are empty placeholders."""

        @cache
        def get_calibration() -> Any:
            if not self._calibration_records:
                raise MTIError("NormClip() and Detector() need clean text; name a file of it as calibrate_on")
            if lm is None:
                return Calibration({}, self._abstract_lm.config, self._abstract_lm.name)
            return calibrate(lm, [record["text"] for record in self._calibration_records])

        arm_names, settings, plugins = [], [], self._context.plugins
        for name, arm in self._config.arms.items():
            with prefix_errors(f"arm {name!r}"):
                attack = [
                    item
                    for text in arm.attack
                    for item in parse_attacks(text, plugins, self._load_perturbation)
                ]
                defense = [
                    item for text in arm.defense for item in parse_defenses(text, get_calibration, plugins)
                ]
                attack, defense = (_set_default_layers(role, arm.layers) for role in (attack, defense))
                over = {axis: values for axis, values in arm.over.items() if axis != SHARE_AXIS}
                reuse = None if arm.reuse is None else parse_spec(arm.reuse, REPAIR_POLICIES, plugins=plugins)
                _, grid = build_settings_grid(attack, defense, over, arm.seeds, ("study", "arm"), reuse)
                if SHARE_AXIS in arm.over:
                    grid = list(
                        self._fit_settings(name, grid, validate_shares(SHARE_AXIS, arm.over[SHARE_AXIS]))
                    )
            arm_names += [name] * len(grid)
            settings += grid
        if not settings:
            least_share = min(self._unreached_shares.values())
            raise MTIError(f"no arm reaches its {SHARE_AXIS}; the least possible is {least_share:.3g}")
        return arm_names, settings

    def _fit_settings(self, arm_name: str, grid: list[Setting], shares: list[float]) -> Iterator[Setting]:
        """Yield each setting at each of `shares` that its defense reaches, and record the others."""
        lm, requests = self._abstract_lm, self._prepared.requests
        if not (requests.has_static_lengths and (lengths := requests.list_cache_lengths(lm, None))):
            raise MTIError(
                f"{SHARE_AXIS} needs cache lengths that are known before the run, which the task "
                f"{self._prepared.task.name} lacks on {lm.name}; sweep the ratio or the bits instead"
            )
        for setting in grid:
            for fit in fit_shares(lm, requests, lengths, setting.defense, shares):
                if any(axis.rpartition(".")[2] == fit.parameter for axis in setting.point):
                    raise MTIError(
                        f"the axes {SHARE_AXIS!r} and {fit.parameter!r} set the same field; keep one"
                    )
                if fit.is_reached:
                    point = {SHARE_AXIS: fit.target_share} | (
                        {fit.parameter: fit.value} if fit.parameter else {}
                    )
                    yield setting._replace(point=point | setting.point, defense=fit.defense)
                else:
                    self._unreached_shares[arm_name, fit.target_share] = fit.share


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Prepend `prefix` to the message of any `MTIError`."""
    try:
        yield
    except MTIError as error:
        raise MTIError(f"{prefix}: {error}") from error


def _set_default_layers(interventions: list[Intervention], layers: list[int] | None) -> list[Intervention]:
    return [replace(intervention, layers=intervention.layers or layers) for intervention in interventions]
