"""The base class of tasks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from pydantic import PrivateAttr

from mti_jax.analysis.measurement import Measurement, Setting
from mti_jax.analysis.requests import PredictionPair, Requests
from mti_jax.core.arguments import ensure_list
from mti_jax.core.numerics import compute_kl
from mti_jax.core.spec import validate_options
from mti_jax.metrics.metric import Metric
from mti_jax.tasks.datasets.loading import Data, DatasetSpec, read_records, sample_indices
from mti_jax.tasks.datasets.records import Record
from mti_jax.tasks.options import Options
from mti_jax.tasks.resources import Reader, TaskContext
from mti_jax.tasks.score_checks import check_metric_columns, normalize_scores
from mti_jax.tasks.typed_columns import Columns, build_dataset_spec
from mti_models.errors import MTIError, get_first_line
from mti_models.language_model import LanguageModel

if TYPE_CHECKING:
    from mti_jax.tasks.study_plan import ModelLoader, StudyConfig, StudyPlan

ExamplesById = Mapping[int, Record]


class Task(Options):
    """A benchmark: its examples, the requests that they make of a model, and how a prediction is scored.

    A subclass sets `columns` and `metrics`, and implements `build_requests` and `score_prediction`.
    Its annotated attributes are pydantic fields: the options that `evaluate` and an experiment accept.

    Attributes:
        name: Its name in an experiment, and that of its file in a data directory. By default, the class's.
        columns: The columns of its data: a tuple of names of text columns, or a dict of types by name,
            such as `{"options": list[str]}`, which gives the same values from CSV as from JSON.
        dataset: The format and the default source of its data, which `columns` implies.
            None if `load_examples` generates the data.
        requires_data: If False, `dataset` is read only when the user passes data.
        metrics: What is reported, each a `Metric` or the name of a score to average. The first is primary.
            Other scores are only stored in the rows.
        chance_column: The score on which the clean run must beat `score_chance`. None skips that test.
        group_columns: The keys of an example by which the metrics are also reported.
        kind: A label in the manifest of a run.
    """

    name: ClassVar[str]
    columns: ClassVar[Columns] = ()
    dataset: ClassVar[DatasetSpec | None] = None
    requires_data: ClassVar[bool] = True
    metrics: ClassVar[tuple[Metric, ...]] = ()
    chance_column: ClassVar[str | None] = None
    group_columns: ClassVar[tuple[str, ...]] = ()
    kind: ClassVar[str] = "custom"

    _context: TaskContext = PrivateAttr(default_factory=TaskContext)

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        cls.name = getattr(cls, "name", cls.__name__)
        if "columns" in vars(cls):
            cls.dataset = build_dataset_spec(cls.name, cls.columns)
        declared = ensure_list(cls.metrics)
        if not all(isinstance(metric, str | Metric) for metric in declared):
            raise MTIError(f"metrics={cls.metrics!r} is not allowed; use names of scores, or Metric objects")
        cls.metrics = tuple(Metric(item, item) if isinstance(item, str) else item for item in declared)

    @classmethod
    def from_options(cls, options: Mapping[str, Any], context: TaskContext | None = None) -> Self:
        """Validate `options`, whose file and function names `context` resolves."""
        task = cls(**validate_options(f"the task {cls.name}", cls.list_option_names(), options))
        task._context = context or task._context
        return task

    @classmethod
    def list_option_names(cls) -> Collection[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @property
    def context(self) -> TaskContext:
        return self._context

    @property
    def reader(self) -> Reader:
        """How freely its options select a file's content, which limits an experiment's files."""
        return "columns"

    def load_examples(self, data: Data) -> list[Record]:
        """Return all records as JSON-compatible dicts. With `data=None`, they come from the hub."""
        if self.dataset is None:
            raise MTIError(f"{type(self).__name__} must set columns, or implement load_examples")
        return read_records(self.dataset, data)

    def read_data(self, data: Data) -> list[Record]:
        """Call `load_examples`, after rejecting `data` that a task without a `dataset` would ignore."""
        if self.dataset is None and data is not None:
            raise MTIError(f"the task {self.name} generates its examples, so it takes no data")
        return self.load_examples(data)

    def select_examples(self, lm: LanguageModel, records: list[Record], limit: int | None) -> ExamplesById:
        """Return at most `limit` examples by id. An id determines the example's random draws."""
        return sample_records(records, limit)

    def build_requests(self, lm: LanguageModel, examples: ExamplesById) -> Requests:
        """Tokenize `examples` for `lm`, which may have no weights yet."""
        raise MTIError(f"{type(self).__name__} must implement build_requests(lm, examples)")

    def build_timing_requests(self, lm: LanguageModel, examples: ExamplesById) -> Requests:
        """Return requests of which only the inputs are used, so that `lm` needs no trained head."""
        return self.build_requests(lm, examples)

    def score_prediction(self, example: Record, prediction: Any, clean: Any) -> Record:
        """Return the columns that `metrics` read. `clean` is the clean run's prediction for `example`."""
        raise MTIError(f"{type(self).__name__} must implement score_prediction(example, prediction, clean)")

    def score_chance(self, example: Record, clean: Any) -> float:
        """Return the value of `chance_column` that guessing would get."""
        raise MTIError(f"{type(self).__name__} sets chance_column, so it must implement score_chance")

    def describe_example(self, example: Record) -> Record:
        """Return the columns that no attack changes. A report shows "input" and "reference"."""
        return {}

    def get_metrics(self, lm: LanguageModel) -> tuple[Metric, ...]:
        """Return `metrics`. Override it if they depend on the options or on the model."""
        return self.metrics

    def get_kind(self, lm: LanguageModel) -> str:
        return self.kind

    def resolve_options(self, lm: LanguageModel) -> dict[str, Any]:
        """Return all options, with the defaults that depend on `lm` filled in."""
        return {field.alias or name: getattr(self, name) for name, field in type(self).model_fields.items()}

    def prepare(self, lm: LanguageModel, records: list[Record], limit: int | None = None) -> "PreparedTask":
        if not (metrics := self.get_metrics(lm)):
            raise MTIError(f"{type(self).__name__} has no metrics; set them, as in metrics = ('correct',)")
        examples = self.select_examples(lm, records, limit)
        requests = self.build_requests(lm, examples)
        if not isinstance(requests, Requests) or set(requests.inputs.ids.tolist()) != set(examples):
            raise MTIError(
                f"{type(self).__name__}.build_requests must return requests for exactly the keys of "
                "`examples`, from GenerationRequests.from_prompts or ChoiceRequests.from_prompts"
            )
        return PreparedTask(self, examples, requests, metrics)

    def plan_study(self, config: "StudyConfig", load_model: "ModelLoader") -> "StudyPlan":
        """Validate a study of `mti run`, and return its work."""
        from mti_jax.tasks.study_plan import EvaluationStudyPlan  # which imports this module

        return EvaluationStudyPlan(self, config, load_model)


@dataclass(frozen=True)
class PreparedTask:
    """A task with its sampled examples, tokenized for one model."""

    task: Task
    examples: ExamplesById
    requests: Requests
    metrics: tuple[Metric, ...]

    def measure(self, lm: LanguageModel, settings: Sequence[Setting], batch_size: int | None) -> Measurement:
        clean_columns: dict[int, Record] = {}

        def score_pair(pair: PredictionPair) -> Record:
            if pair.example not in clean_columns or not self.requests.is_separable:
                clean_columns[pair.example] = self.describe_clean_run(pair.example, pair.clean)
            scores = self._score(pair.example, pair.attacked, pair.clean)
            # The scores come first, and override a clean column such as "truncated".
            row = scores | clean_columns[pair.example] | scores
            check_metric_columns(self._locate(pair.example), row, self.metrics)
            return row

        return Measurement(lm, self.requests, score_pair, settings, batch_size)

    def _score(self, example_id: int, prediction: Any, clean: Any) -> Record:
        """Return all columns that depend on `prediction`."""
        location = self._locate(example_id)
        try:
            scores = self.task.score_prediction(self.examples[example_id], prediction, clean)
        except MTIError:
            raise
        except Exception as error:
            raise MTIError(f"{location} raised {type(error).__name__}: {get_first_line(error)}") from error
        scores = normalize_scores(location, scores)
        defaults = self.requests.describe_prediction(prediction)
        return scores | {name: value for name, value in defaults.items() if name not in scores}

    def _locate(self, example_id: int) -> str:
        return f"example {example_id}: {type(self.task).__name__}.score_prediction"

    def describe_clean_run(self, example_id: int, clean: Any) -> Record:
        """Return the columns that are the same in every setting."""
        task, example, input_texts = self.task, self.examples[example_id], self.requests.input_texts
        return {
            **({"input": input_texts[example_id]} if input_texts else {}),
            **task.describe_example(example),
            "truncated": example_id in self.requests.truncated_ids,
            **{name: example[name] for name in task.group_columns},
            **{f"clean_{name}": value for name, value in self._score(example_id, clean, clean).items()},
            "chance": task.score_chance(example, clean) if task.chance_column else np.nan,
        }


def sample_records(records: Sequence[Record], limit: int | None) -> dict[int, Record]:
    """Return a sample by index in `records`, so that an example's random draws don't depend on `limit`."""
    return {index: records[index] for index in sample_indices(len(records), limit).tolist()}


def compute_mean_kl(clean: np.ndarray, attacked: np.ndarray) -> float:
    """Return the mean KL divergence between log-probabilities over the last axis."""
    kl = compute_kl(clean, attacked).mean()
    return max(float(kl), 0.0) if np.isfinite(kl) else np.inf
