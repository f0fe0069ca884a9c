"""Requests that run an agent's episodes, each in one row of a conversation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from mti_jax.analysis.requests import CacheLengths, PredictionPair, Requests
from mti_jax.conversations.conversation import Conversation
from mti_jax.core.digests import compute_json_digest
from mti_jax.core.padding import compute_chunk_size, round_up_length
from mti_jax.engine.batching import Batch, plan_batches
from mti_jax.engine.memory import Workload, count_hook_bytes
from mti_jax.engine.plan import Plan, find_query_counts
from mti_jax.inputs.examples import count_common_prefix
from mti_jax.inputs.segments import Segment
from mti_jax.inputs.spans import GENERATED
from mti_jax.interventions.base import Intervention
from mti_jax.interventions.context import SequenceBounds
from mti_jax.tasks.builtin.agents.episodes import Episode, EpisodeConfig, run_episodes
from mti_jax.tasks.datasets.records import Record
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

_EPISODES_PER_CHUNK = 40
_CACHE_COPIES = 3  # after the question, before a reply, and after the input that the reply follows
_PREALLOCATED_STEPS = 3  # of `max_new_tokens` each

Preamble = list[list[Segment]]  # the instruction and the worked examples, split as an episode's turns are


@dataclass(kw_only=True)
class EpisodeRequests(Requests):
    """A prediction is an `Episode`. `inputs` hold each episode up to its first step."""

    examples: Mapping[int, Record]
    rules: EpisodeConfig
    preamble: Preamble
    chat: bool
    corpus: list[str]

    has_static_lengths = False

    def get_cache_lengths(self, lm: LanguageModel, example_id: int, prediction: Episode) -> CacheLengths:
        prompt_length = self.inputs.lengths[self.inputs.ids == example_id][0]
        return CacheLengths(prediction.entry_count, 0, prompt_length - 1, prediction.spans)

    def get_bounds(self, lm: LanguageModel) -> SequenceBounds:
        start, rules = int(self.inputs.lengths.max()), self.rules
        after_question = [range(start, lm.config.context)]
        spans = {
            "question": [range(start)],
            "tool": after_question * (rules.max_steps - 1),
            GENERATED: after_question * rules.max_steps,
        }
        bounds = self.inputs.get_bounds(rules.max_steps * rules.max_new_tokens)
        return bounds._replace(spans={"self": {name: ranges for name, ranges in spans.items() if ranges}})

    def build_plan(
        self, lm: LanguageModel, attack: list[Intervention], defense: list[Intervention], seed: int
    ) -> Plan:
        plan = super().build_plan(lm, attack, defense, seed)
        Conversation(lm).follow(plan)  # rejects interventions that a conversation doesn't support
        return plan

    def split_into_chunks(self, batch_size: int | None) -> Iterator[np.ndarray]:
        """Sort by difficulty, so that the episodes of a batch end at the same step."""
        ids, size = self.inputs.ids, self._get_chunk_size(batch_size)
        ids = ids[np.argsort([self.examples[example_id]["difficulty"] for example_id in ids], kind="stable")]
        return (ids[start : start + size] for start in range(0, len(ids), size))

    def compute_digests(self) -> dict[str, str]:
        return {"corpus": compute_json_digest(self.corpus), "preamble": compute_json_digest(self.preamble)}

    def list_batches(
        self, lm: LanguageModel, rows: np.ndarray, plans: Sequence[Plan], batch_size: int | None
    ) -> list[Batch]:
        """Return the batches of a full chunk, so that every chunk has the same shapes."""
        capacity = round_up_length(self._capacity)
        # The preamble is stored once for all rows, except in the layers that a plan edits.
        preamble_length = count_common_prefix(self.inputs.tokens[0], self.inputs.tokens[-1])
        unshared_fraction = (
            max(len(plan.layers) if plan.is_local else lm.n_layers for plan in plans) / lm.n_layers
        )
        workload = Workload(
            "generate",
            capacity - int(preamble_length * (1 - unshared_fraction)),
            prompt_tokens=self.rules.max_new_tokens,
            cache_copies=_CACHE_COPIES,
            hook_bytes=count_hook_bytes(lm.model, plans, recording=False),
            query_counts=find_query_counts(plans),
        )
        lengths = np.full(self._get_chunk_size(batch_size), capacity)
        batches = plan_batches(lm.model, lengths, workload, batch_size, split="equal")
        return [batch for batch in batches if batch.indices[0] < len(rows)]

    def predict(
        self, lm: LanguageModel, rows: np.ndarray, plans: Sequence[Plan], batch_size: int | None
    ) -> Iterator[PredictionPair]:
        batches, row_ids = self.list_batches(lm, rows, plans, batch_size), self.inputs.ids[rows].tolist()
        prefix = start_conversation(lm, self.preamble, self.chat, self._capacity)
        for indices, padded_indices, _ in batches:
            ids = [row_ids[index] for index in indices.tolist() if index < len(rows)]
            padded_ids = [row_ids[index % len(rows)] for index in padded_indices.tolist()]
            examples = [self.examples[example_id] for example_id in ids]
            questions = [self.examples[example_id]["question"] for example_id in padded_ids]
            conversation = prefix.fork([0] * len(padded_ids), examples=padded_ids)
            conversation.extend(list(map(self.rules.style.render_question, questions)))
            clean = run_episodes(conversation.fork(), examples, self.rules)
            for setting, plan in enumerate(plans):
                attacked = clean
                if plan.interventions:
                    fork = conversation.fork().follow(plan)
                    # A plan that acts on the prompt can't share the clean run's entries.
                    attacked = run_episodes(
                        fork.reread() if plan.steps_prompt else fork, examples, self.rules
                    )
                yield from map(partial(PredictionPair, setting), ids, clean, attacked)

    @property
    def _capacity(self) -> int:
        return int(self.inputs.lengths.max()) + _PREALLOCATED_STEPS * self.rules.max_new_tokens

    def _get_chunk_size(self, batch_size: int | None) -> int:
        count = len(self.inputs)
        return min(count, batch_size) if batch_size else compute_chunk_size(count, _EPISODES_PER_CHUNK)


def start_conversation(lm: LanguageModel, preamble: Preamble, chat: bool, capacity: int = 0) -> Conversation:
    """Return a conversation of one row that holds `preamble`."""
    conversation = Conversation(lm, capacity=capacity)
    try:
        if chat:
            return conversation.tell("").extend([list(chain.from_iterable(preamble))]).tell("", "assistant")
        for segments in preamble:
            conversation.extend([segments])
        return conversation
    except MTIError as error:
        raise MTIError(f"can't start with the worked examples: {error}") from error
