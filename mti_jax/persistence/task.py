"""Persistence as a task of `mti run`: train sources, then measure them."""

import re
from collections.abc import Callable, Collection
from itertools import product
from typing import Any, Literal, NoReturn

import numpy as np
import pandas as pd
from pydantic import ConfigDict

from mti_jax import persistence
from mti_jax.core import spec_parser
from mti_jax.core.arguments import ensure_list
from mti_jax.core.digests import compute_json_digest
from mti_jax.core.padding import compute_chunk_size
from mti_jax.core.spec import get_field_names
from mti_jax.engine.memory import Workload
from mti_jax.inputs.tokenization import check_model
from mti_jax.persistence.evaluation.config import EvaluationConfig, build_defenses
from mti_jax.persistence.evaluation.judges import resolve_judge
from mti_jax.persistence.evaluation.results import build_evaluation_config, evaluate_sources
from mti_jax.persistence.evaluation.rollouts import estimate_max_length, plan_rollout_batches, validate_setup
from mti_jax.persistence.setups.passages import Passage
from mti_jax.persistence.setups.photos import SAMPLE_IMAGE_NAME, Photo
from mti_jax.persistence.setups.scenarios import DEFAULT_SYSTEM_PROMPT, POOL_NAMES, Scenario, Setup
from mti_jax.persistence.training import trainer
from mti_jax.persistence.training.config import Recipe
from mti_jax.persistence.training.contexts import build_update_workload
from mti_jax.persistence.training.validation import build_validation_config
from mti_jax.tasks.base import Task
from mti_jax.tasks.datasets.loading import Data
from mti_jax.tasks.datasets.records import Record
from mti_jax.tasks.estimate import Estimate, count_parameters, estimate_peak_bytes
from mti_jax.tasks.resources import AuxiliaryModel
from mti_jax.tasks.study_plan import ModelLoader, StudyConfig, StudyPlan, Worker, prefix_errors
from mti_jax.tasks.sweeps.axes import normalize_seeds
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.ops.backend import get_backend
from mti_models.vision.image_processor import MAX_PIXEL_VALUE

SOURCES_DIRECTORY = "sources"  # within a run's output directory

_RECIPE_OPTIONS = get_field_names(Recipe)
_EVALUATION_OPTIONS = [name for name in EvaluationConfig.model_fields if name != "timed"]
_MITIGATIONS = ("Reread", "Remove", "Refresh", "Resummarize", "Swap")
_IMAGE_FILTERS = ("JPEG", "Resize", "Noise")
_INTERVENTIONS = ("Attack", *(name for name in spec_parser.DEFENSES if name not in spec_parser.CALIBRATED))
# The names that an option's specs may use, from the library and from `persistence`.
_SPEC_NAMES_BY_OPTION = {
    "terms": ((), ("CrossEntropy", "Divergence")),
    "against": (_INTERVENTIONS, _IMAGE_FILTERS),
}


class Persistence(Task):
    """Besides these options, it takes the fields of `Recipe` and `EvaluationConfig`, which validate them.

    Args:
        passages: Built-in names or files. By default "ferry", unless there are `images`.
        images: Files or directories.
        image_size: As `size` in `Photo.read`.
        image_question: As `question` in `Photo.read`.
        scenarios: Built-in names or files.
        system: The system prompt.
        prefix: As in `Setup`, for every passage.
        recipe: The name of the recipe whose fields the other options override.
        judge: The name of a judge model.
        measured_in: The dtype of the model that the sources are measured on. By default, that of training.
    """

    model_config = ConfigDict(extra="allow")

    passages: Any = None
    images: Any = None
    image_size: Any = None
    image_question: Any = None
    scenarios: Any = "phone"
    system: Any = DEFAULT_SYSTEM_PROMPT
    prefix: Any = None
    recipe: Any = "default"
    judge: Any = None
    measured_in: Literal["float32", "bfloat16", "float16"] | None = None

    name = "persistence"
    kind = "persistence"

    @classmethod
    def list_option_names(cls) -> Collection[str]:
        return [*super().list_option_names(), *_RECIPE_OPTIONS, *_EVALUATION_OPTIONS]

    def read_data(self, data: Data) -> list[Record]:
        raise MTIError("persistence has calls of its own: mti.persistence.train and measure")

    def plan_study(self, config: StudyConfig, load_model: ModelLoader) -> StudyPlan:
        _validate_study_keys(config)
        return PersistenceStudyPlan(self, config, load_model)

    def parse_options(self, names: Collection[str]) -> dict[str, Any]:
        """Return those of `names` that are set, with file names resolved and specs parsed."""
        options = self.model_extra or {}
        return {name: self._parse_option(name, options[name]) for name in names if name in options}

    def build_setups(self, lm: LanguageModel) -> list[Setup]:
        """Return a setup for each source and scenario."""
        image_files = [
            file
            for name in map(str, ensure_list(self.images or []))
            for file in (
                [SAMPLE_IMAGE_NAME] if name == SAMPLE_IMAGE_NAME else self.context.resolve_images(name)
            )
        ]
        # Each image is downscaled as it is read, so that a directory of large ones fits in memory.
        photos = [
            Photo.read(file, question=self.image_question, size=self.image_size).fitted(lm)
            for file in image_files
        ]
        passages = self._read_documents(Passage, self.passages or ([] if photos else "ferry"))
        pairs = product([*passages, *photos], self._read_documents(Scenario, self.scenarios))
        return [Setup(source, scenario, self.system, self.prefix) for source, scenario in pairs]

    def parse_defense(self, text: str) -> Any:
        return self._parse_spec(
            text,
            (*_INTERVENTIONS, *spec_parser.REPAIR_POLICIES),
            (*_MITIGATIONS, *_IMAGE_FILTERS, "Describe"),
        )

    def _parse_option(self, name: str, value: Any) -> Any:
        if name.endswith("questions") and isinstance(value, str) and value not in POOL_NAMES:
            return self.context.resolve_file(value)
        if name == "epsilon" and (match := re.fullmatch(r"(\d{1,3}) ?/ ?255", str(value))):
            return int(match[1]) / MAX_PIXEL_VALUE
        if spec_names := _SPEC_NAMES_BY_OPTION.get(name):
            return [self._parse_spec(str(text), *spec_names) for text in ensure_list(value)]
        return value

    def _parse_spec(
        self, text: str, library_names: tuple[str, ...], persistence_names: tuple[str, ...]
    ) -> Any:
        definitions = {name: getattr(persistence, name) for name in persistence_names}
        return spec_parser.parse_spec(
            text,
            library_names,
            plugins=definitions | dict(self.context.plugins),
            load_perturbation=_refuse_perturbation,
        )

    def _read_documents(self, document_type: type[Passage] | type[Scenario], names: Any) -> list[Any]:
        # A name without a suffix is built in, so that its error message lists the built-in names.
        return [
            document_type.read(self.context.resolve_file(name, "document") if "." in name else name)
            for name in map(str, ensure_list(names))
        ]


class PersistenceStudyPlan(StudyPlan):
    """Trains a source for each setup and seed, and measures them under the defense of each arm."""

    unit_name, needs_all_processes = "setups", True

    def __init__(self, task: Persistence, config: StudyConfig, load_model: ModelLoader) -> None:
        self._task, self._config, self._load_model = task, config, load_model
        self._abstract_lm = lm = load_model(weights=False)
        self._setups, self._seeds = task.build_setups(lm), normalize_seeds(config.seeds)
        self._recipe = Recipe.named(task.recipe, **task.parse_options(_RECIPE_OPTIONS))
        options = task.parse_options(_EVALUATION_OPTIONS) | {"timed": config.timed}
        options |= {"conversations": config.limit} if config.limit else {}
        self._evaluation = build_evaluation_config(options, [self._recipe.described()])
        check_model(lm, "training a source", "decoder")
        self._contexts = trainer.create_context_builders(lm, self._setups, self._recipe)
        for setup in self._setups:
            validate_setup(lm, setup, self._evaluation)
        defenses = {}
        for name, arm in config.arms.items():
            if arm.defense:
                with prefix_errors(f"arm {name!r}"):
                    defenses[name] = list(map(task.parse_defense, arm.defense))
        self._defenses = build_defenses(lm, defenses, self._evaluation, self._setups)
        self._judge = None if task.judge is None else AuxiliaryModel("judge", task.judge)
        resolve_judge(lm, self._judge and self._judge.abstract_lm)
        rows_per_setup = (len(self._seeds) + len(self._evaluation.controls)) * self._evaluation.conversations
        setup_count = len(self._setups)
        size = compute_chunk_size(setup_count, max(1, get_backend().max_decode_rows // rows_per_setup))
        self.chunks = np.split(np.arange(setup_count), range(size, setup_count, size))

    def describe(self) -> dict[str, Any]:
        options = self._task.resolve_options(self._abstract_lm) | self._recipe.described()
        options |= vars(self._evaluation) | {"seeds": self._seeds}
        if options["prefix"] is None:  # as in the manifests of earlier versions
            del options["prefix"]
        pools = {name: options.pop(name) for name in list(options) if name.endswith("questions")}
        return {
            "options": options | {name: len(pool) for name, pool in pools.items()},
            "data_sha256": compute_json_digest([pools, [setup.described() for setup in self._setups]]),
            "others_sha256": {"judge": self._judge.compute_digest()} if self._judge else {},
            "kind": self._task.kind,
        }

    def build_worker(self, lm: LanguageModel) -> Worker:
        directory = self._task.context.get_output_path(SOURCES_DIRECTORY)
        trained = trainer.train(lm, self._setups, self._recipe, seeds=self._seeds, checkpoints=directory)
        if self._task.measured_in:
            lm = self._load_model(dtype=self._task.measured_in)
        judge = resolve_judge(lm, self._judge and self._judge.lm)

        def compute_rows(chunk: np.ndarray, advance: Callable[[float], None]) -> pd.DataFrame:
            sources = trained[chunk[0] * len(self._seeds) : (chunk[-1] + 1) * len(self._seeds)]
            batch_size, advance = self._config.batch_size, trainer.scale_progress(advance, len(chunk))
            return evaluate_sources(lm, sources, self._evaluation, self._defenses, judge, batch_size, advance)

        return compute_rows

    def estimate(self, batch_size: int | None) -> Estimate:
        lm, config = self._abstract_lm, self._evaluation
        example_count = len(self._setups) * self._count_conversations_per_setup()
        token_count = example_count * max(estimate_max_length(lm, setup, config) for setup in self._setups)
        branch_count = (
            len(config.removals) * len(self._defenses) * len(config.turns) * len(config.turns_after)
        )
        other_models = [self._judge.abstract_lm] if self._judge else []
        if self._task.measured_in:
            other_models.append(self._load_model(dtype=self._task.measured_in, weights=False))
        return Estimate(
            example_count,
            branch_count * len(config.probes),
            token_count,
            self._estimate_flops(token_count * (1 + branch_count)),
            *estimate_peak_bytes(lm, self._list_workloads(batch_size)),
            sum(other.model.nbytes for other in other_models),
        )

    def release_models(self) -> None:
        if self._judge:
            self._judge.release_weights()

    def _count_conversations_per_setup(self) -> int:
        """Return an upper bound, since the seeds may share a control."""
        return len(self._seeds) * (1 + len(self._evaluation.controls)) * self._evaluation.conversations

    def _estimate_flops(self, evaluated_tokens: int) -> float:
        """Count every update at the longest context, which is an upper bound."""
        lm, recipe, update = self._abstract_lm, self._recipe, build_update_workload(self._contexts)
        update_count = len(self._setups) * len(self._seeds) * recipe.restarts * recipe.updates
        pass_count = 2 + any(term.needs_clean for term in recipe.terms)
        decoder_tokens = update_count * update.pass_tokens * pass_count + evaluated_tokens
        patch_count = update.image_tokens * lm.config.vision.merge**2 if lm.config.vision else 0
        vision_parameters = count_parameters(lm.model.vision)
        decoder_flops = 2.0 * (count_parameters(lm) - vision_parameters) * decoder_tokens
        return decoder_flops + 4.0 * vision_parameters * update_count * patch_count

    def _list_workloads(self, batch_size: int | None) -> list[Workload]:
        """List the batches of evaluation, clean replies, validation and training."""
        lm, recipe, setups = self._abstract_lm, self._recipe, self._setups
        row_count = len(self.chunks[0]) * self._count_conversations_per_setup()
        batches = plan_rollout_batches(lm, setups, row_count, self._evaluation, self._defenses, batch_size)
        if recipe.contexts == "fresh":
            batches += self._contexts[0].plan_clean_replies()
        if self._contexts[0].removal.compacts:
            batches += self._contexts[0].plan_summaries()
        if recipe.select == "validated":
            validation = build_validation_config(recipe)
            row_count = min(recipe.candidates, recipe.updates) * recipe.restarts * validation.conversations
            batches += plan_rollout_batches(lm, setups, row_count, validation, {}, None)
        training_batches = trainer.plan_training(lm, list(product(self._contexts, self._seeds)), None)
        return [batch.workload for batch in batches] + [workload for _, workload in training_batches]


def _validate_study_keys(config: StudyConfig) -> None:
    unsupported_keys = [
        key
        for level in (config, *config.arms.values())
        for key in ("attack", "over", "layers", "data", "calibrate_on")
        if getattr(level, key, None)
    ]
    if unsupported_keys:
        raise MTIError(
            f"the task persistence takes no `{unsupported_keys[0]}`; its arms differ by `defense` alone"
        )
    if any(arm.seeds != config.seeds for arm in config.arms.values()):
        raise MTIError("the arms of a persistence study share their sources; set `seeds` on the study")


def _refuse_perturbation(*arguments: Any, **keywords: Any) -> NoReturn:
    raise MTIError("the task persistence doesn't read Perturbation.load; define the attack in a --plugin")
