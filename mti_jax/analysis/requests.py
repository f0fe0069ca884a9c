"""The base class of requests."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from mti_jax.engine.batching import Batch, split_by_length
from mti_jax.engine.encoder_pass import plan_encoder_batches
from mti_jax.engine.forced_runs import plan_scoring
from mti_jax.engine.plan import Plan
from mti_jax.inputs.examples import Examples
from mti_jax.interventions.base import Intervention
from mti_jax.interventions.context import SequenceBounds, Spans
from mti_jax.interventions.event_tables import EventLog
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.ops.backend import get_backend

if TYPE_CHECKING:
    from mti_jax.reuse.policies import RepairPolicy
    from mti_jax.tasks.resources import AuxiliaryModel

Record = dict[str, Any]

_BATCHES_PER_CHUNK = 8
_MIN_EXAMPLES_PER_CHUNK = 16  # so that long prompts are still decoded in batches


class PredictionPair(NamedTuple):
    """The predictions for one example, without and with the plan at index `setting`."""

    setting: int
    example: int
    clean: Any
    attacked: Any
    statistics: Mapping[str, float] = {}  # of the attacked run's events, if the requests report them
    log: EventLog | None = None


class CacheLengths(NamedTuple):
    """What the bytes of one example's cache depend on, besides the plan."""

    token_count: int  # the self-attention entries written by the last step
    source_length: int  # the cross-attention entries
    prompt_end: int  # the entries stored at step 0
    spans: Spans


def count_cache_bytes(lm: LanguageModel, plan: Any, lengths: Sequence[CacheLengths]) -> np.ndarray:
    """Return the bytes of each example's cache, under a plan from `Requests.build_plan`."""
    *counts, spans = zip(*lengths, strict=True)
    return plan.count_cache_bytes(lm, *map(np.array, counts), spans)


@dataclass(kw_only=True)
class Requests:
    """Examples, tokenized for one model. A subclass defines what is predicted for each.

    Attributes:
        inputs: One or more rows for each example, with the example's id.
        input_texts: The default of the column "input", by id. It may be empty.
        truncated_ids: The examples whose inputs were truncated.
        is_separable: Whether the attacked run can use other weights than the clean run.
        has_static_lengths: Whether `get_cache_lengths` needs no prediction.
    """

    inputs: Examples
    input_texts: Mapping[int, str] = field(default_factory=dict)
    truncated_ids: Set[int] = frozenset()
    _cache_lengths: dict[int, CacheLengths] = field(default_factory=dict, init=False, repr=False)

    is_separable: ClassVar[bool] = True
    has_static_lengths: ClassVar[bool] = True

    def predict(
        self, lm: LanguageModel, rows: np.ndarray, plans: Sequence[Any], batch_size: int | None
    ) -> Iterator[PredictionPair]:
        """Yield a pair for each plan and each example that `rows` of `inputs` belong to."""
        raise NotImplementedError

    def describe_prediction(self, prediction: Any) -> Record:
        """Return the columns that a task's scores needn't include, at least "nonfinite"."""
        return {"nonfinite": False}

    def get_cache_lengths(self, lm: LanguageModel, example_id: int, prediction: Any) -> CacheLengths | None:
        """Return an example's entry counts at the last step, if there is a cache.

        An example with several rows has those of its longest, and generation counts all of `max_new_tokens`.
        """
        if lm.config.kind == "encoder":
            return None
        if not self._cache_lengths:
            bounds = self.get_bounds(lm)
            for row in np.argsort(bounds.last):
                self._cache_lengths[int(bounds.examples[row])] = CacheLengths(
                    bounds.last[row] + 1,
                    bounds.source_lengths[row],
                    bounds.first[row],
                    self.inputs.spans[row] if self.inputs.spans else {},
                )
        return self._cache_lengths[example_id]

    def list_cache_lengths(self, lm: LanguageModel, batch_size: int | None) -> list[CacheLengths]:
        """Return each example's lengths in the clean run, which is made unless `has_static_lengths`."""
        predictions: dict[int, Any] = dict.fromkeys(self.inputs.ids.tolist())
        for chunk in () if self.has_static_lengths else self.split_into_chunks(batch_size):
            rows, plans = np.flatnonzero(np.isin(self.inputs.ids, chunk)), [self.build_plan(lm, [], [], 0)]
            predictions |= {pair.example: pair.clean for pair in self.predict(lm, rows, plans, batch_size)}
        return [lengths for item in predictions.items() if (lengths := self.get_cache_lengths(lm, *item))]

    def get_bounds(self, lm: LanguageModel) -> SequenceBounds:
        return self.inputs.get_encoder_bounds() if lm.config.kind == "encoder" else self.inputs.get_bounds()

    def build_plan(
        self, lm: LanguageModel, attack: list[Intervention], defense: list[Intervention], seed: int
    ) -> Any:
        """Validate one setting, and return it in the form that `predict` takes."""
        return Plan.build_validated(lm, attack, defense, seed, self.get_bounds(lm))

    def add_reuse(self, lm: LanguageModel, plan: Any, policy: "RepairPolicy", seed: int) -> Any:
        """Return `plan` from `build_plan`, with prompts joined from chunks that `policy` repairs."""
        raise MTIError(f"reuse={policy!r} is not allowed, since this task has no passages; use the task rag")

    def split_into_chunks(self, batch_size: int | None) -> Iterator[np.ndarray]:
        """Yield the ids of examples of similar length, in whole batches. A run stores each chunk's rows."""
        example_ids, first_rows = np.unique(self.inputs.ids, return_index=True)
        lengths, pending = (self.inputs.lengths + self.inputs.source_lengths)[first_rows], []
        for batch, _ in split_by_length(
            lengths, lambda width, _: max(1, get_backend().max_pass_tokens // width), batch_size
        ):
            pending.append(example_ids[batch])
            if len(pending) >= _BATCHES_PER_CHUNK and sum(map(len, pending)) >= _MIN_EXAMPLES_PER_CHUNK:
                yield np.concatenate(pending)
                pending = []
        if pending:
            yield np.concatenate(pending)

    def list_batches(
        self, lm: LanguageModel, rows: np.ndarray, plans: Sequence[Any], batch_size: int | None
    ) -> list[Batch]:
        """Return the batches that `predict` runs, to estimate their memory. `lm` needn't have weights."""
        if lm.config.kind == "encoder":
            return plan_encoder_batches(lm.model, self.inputs[rows], batch_size)
        return [batch for batch, _ in plan_scoring(lm.model, self.inputs[rows], plans, batch_size)]

    def list_auxiliary_models(self) -> list["AuxiliaryModel"]:
        return []

    def compute_digests(self) -> dict[str, str]:
        """Return a digest of everything that predictions depend on besides the model and the examples."""
        return {}

    def release_models(self) -> None:
        """Free the weights of the auxiliary models that `predict` has loaded."""
