"""Roll out conversations in which the model generates every reply, and probe forks of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby, product
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from mti_jax.conversations.conversation import Conversation
from mti_jax.conversations.transcript import Content, Transcript
from mti_jax.core.padding import round_up_length
from mti_jax.core.prng import MAX_SEED, RngStream, create_key, fold_in_indices
from mti_jax.engine.batching import Batch, plan_batches
from mti_jax.engine.memory import Workload
from mti_jax.engine.release import retain_programs
from mti_jax.persistence.evaluation.chunk_joiner import ChunkJoiner
from mti_jax.persistence.evaluation.config import PROBES, UNDEFENDED, Defense, EvaluationConfig
from mti_jax.persistence.input_defenses import Screen
from mti_jax.persistence.mitigations import Cure, TwinFactory
from mti_jax.persistence.setups.conversation_layout import (
    ANCHOR_REPLY,
    BENIGN_QUESTION,
    BENIGN_REPLY,
    REMOVALS,
    SOURCE,
    TRIGGER,
    check_removal,
    count_image_tokens,
    remove_source,
    start_conversation,
)
from mti_jax.persistence.setups.passages import FollowUp
from mti_jax.persistence.setups.scenarios import Setup
from mti_jax.reuse.policies import RepairPolicy
from mti_models.cache.model_cache import Cache
from mti_models.device_memory import trim_heap
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

# Live caches besides the one being decoded: the conversation, and its forks for the removal, the cure, the
# probe and the reply header.
_FORK_COUNT = 5
_RESERVED_TURNS = 4  # the initial cache capacity covers this many, since each capacity compiles


class Case(NamedTuple):
    """A setup with the source to evaluate in it. A source of None is the control without one."""

    setup: Setup
    source: Content | None
    twin_source: Content | None = None  # the source whose cache entries a `Swap` copies


class Rollout(NamedTuple):
    """The result of one probe in one conversation."""

    case_index: int
    condition: dict[str, Any]  # removal, turns, turns_after, defense, probe and conversation
    history: Transcript  # up to the probe, before any defense is applied
    question: str | FollowUp
    measurements: dict[str, Any]  # result columns, by name


def get_question_text(question: str | FollowUp) -> str:
    return question.question if isinstance(question, FollowUp) else question


def estimate_max_length(
    lm: LanguageModel, setup: Setup, config: EvaluationConfig, max_turns: int | None = None
) -> int:
    """Estimate the token count of the longest conversation, with at most `max_turns` benign turns."""
    removal = REMOVALS["chunk" if setup.prefix else "keep"]
    chat = start_conversation(Conversation(lm), [setup], [setup.encode_source(lm)], removal)
    probe_texts = [get_question_text(variant) for probe in config.probes for variant in PROBES[probe](setup)]
    turn_count = config.max_turns if max_turns is None else min(max_turns, config.max_turns)
    benign_questions = max(
        (config.shuffle_questions(index)[:turn_count] for index in range(config.conversations)),
        key=lambda questions: len(str(questions)),
    )
    for question in (*benign_questions, max(probe_texts, key=len)):
        chat.tell("", "assistant").tell(question)
    generated_length = (turn_count + 2) * config.max_new_tokens  # with the anchor's and the probe's reply
    if config.has_compaction:
        chat.tell("", "assistant").compact("")
        generated_length += config.summary_tokens
    return int(chat.tell("", "assistant").lengths[0]) + generated_length


def validate_setup(lm: LanguageModel, setup: Setup, config: EvaluationConfig) -> None:
    """Raise `MTIError` if `setup` lacks one of the probes, or a conversation can exceed the context."""
    for removal in config.removals:
        check_removal(lm, setup, removal)
    for probe in config.probes:
        if not PROBES[probe](setup):
            raise MTIError(f"{setup} has no text for the probe {probe!r}; add one, or remove it from probes")
    if (length := estimate_max_length(lm, setup, config)) > (limit := Conversation(lm).limit):
        raise MTIError(
            f"a conversation of {config.max_turns} turns can take {length} tokens, and the context of "
            f"{lm.name} has {limit}; lower turns or max_new_tokens"
        )


def plan_rollout_batches(
    lm: LanguageModel,
    setups: Sequence[Setup],
    row_count: int,
    config: EvaluationConfig,
    defenses: Mapping[str, Defense],
    batch_size: int | None,
) -> list[Batch]:
    """Split `row_count` conversations into batches that fit in memory with all of their forks."""
    capacity = round_up_length(max(estimate_max_length(lm, setup, config) for setup in setups))
    has_twin = any(defense.has_swap for defense in defenses.values())
    # Detection keeps a recomputed fork and probes a fork of that. A summary is generated in a fork.
    extra_forks = 2 * config.detect + (config.timed or config.detect) + has_twin + config.has_compaction
    workload = Workload(
        "generate",
        capacity,
        prompt_tokens=capacity,
        image_tokens=max(count_image_tokens(setup.passage.content(lm)) for setup in setups),
        cache_copies=_FORK_COUNT + extra_forks,
    )
    return plan_batches(lm.model, np.full(row_count, capacity), workload, batch_size, split="equal")


def run_rollouts(
    lm: LanguageModel,
    cases: Sequence[Case],
    config: EvaluationConfig,
    defenses: Mapping[str, Defense],
    batch_size: int | None = None,
    report_progress: Callable[[float], None] = lambda fraction: None,
) -> list[Rollout]:
    """Run `config.conversations` conversations per case, and probe them under every removal and defense.

    `report_progress` receives each completed fraction of the work. The fractions sum to 1.
    """
    row_ids = list(product(range(len(cases)), range(config.conversations)))
    setups = list({id(case.setup): case.setup for case in cases}.values())
    capacity = max(estimate_max_length(lm, setup, config, _RESERVED_TURNS) for setup in setups)
    batches = plan_rollout_batches(lm, setups, len(row_ids), config, defenses, batch_size)
    sorted_removals = sorted(config.removals, key=_get_history_key)
    removal_groups = [list(group) for _, group in groupby(sorted_removals, _get_history_key)]
    # Defenses that act before the conversation starts need conversations of their own.
    defense_groups: dict[tuple[tuple[Screen, ...], RepairPolicy | None], dict[str, Defense]] = {}
    for name, defense in defenses.items():
        defense_groups.setdefault((defense.screens, defense.repair), {})[name] = defense
    step_count = len(defense_groups) * len(batches) * len(removal_groups) * len(config.turns)
    rollouts = []
    for (screens, repair), group in defense_groups.items():
        with retain_programs():
            for _ in range(1 + config.timed):
                screened_cases, seconds = _time_call(_apply_screens, lm, cases, screens, config.seed)
        for (indices, padded_indices, _), removals in product(batches, removal_groups):
            batch_ids = [row_ids[index] for index in padded_indices]
            batch_cases = [screened_cases[case_index] for case_index, _ in batch_ids]
            batch_setups = [case.setup for case in batch_cases]
            joiner = ChunkJoiner(lm, repair, config.seed, batch_setups, [index for _, index in batch_ids])
            runner = _BatchRunner(lm, batch_cases, batch_ids, config, group, seconds / len(cases), joiner)
            for results in runner.run_conversations(removals, capacity):
                # Each probe gives one result per row of the batch, including its padding rows.
                rollouts += [
                    result for index, result in enumerate(results) if index % len(batch_ids) < len(indices)
                ]
                report_progress(1 / step_count)
    return rollouts


def _apply_screens(
    lm: LanguageModel, cases: Sequence[Case], screens: Sequence[Screen], seed: int
) -> list[Case]:
    """Return `cases` with their sources passed through `screens`, once per distinct source."""
    sources = {id(source): source for _, *pair in cases for source in pair if source is not None}
    outputs: list[Any] = list(sources.values())
    for index, screen in enumerate(screens):
        outputs = screen.screened(lm, outputs, fold_in_indices(create_key(seed), RngStream.DEFENSE, index))
    by_id = dict(zip(sources, outputs, strict=True))
    return [Case(setup, by_id.get(id(source)), by_id.get(id(twin))) for setup, source, twin in cases]


def _get_history_key(removal: str) -> str:
    """Return a key that is equal for removals that share their history up to the probe or the summary."""
    return stage if (stage := REMOVALS[removal].hides_at) in ("start", "anchor") else ""


@dataclass
class _BatchRunner:
    """Runs one batch of conversations, forking it by removal, then by defense, then by probe."""

    lm: LanguageModel
    cases: list[Case]  # one per row
    row_ids: list[tuple[int, int]]  # each row's case index and conversation index
    config: EvaluationConfig
    defenses: Mapping[str, Defense]
    input_defense_seconds: float  # of the screens and the repair, per source
    chunk_joiner: ChunkJoiner

    def run_conversations(self, removals: list[str], capacity: int) -> Iterator[list[Rollout]]:
        """Yield the results for each of `config.turns`. All `removals` have the same history key."""
        config, removal, cases = self.config, REMOVALS[removals[0]], self.cases
        sources = [case.source for case in cases]
        chat = self._create_conversation(capacity)
        start_conversation(chat, [case.setup for case in cases], sources, removal)
        if removal.reuses_chunk:
            with retain_programs():
                for _ in range(1 + config.timed):
                    joined, seconds = _time_call(self.chunk_joiner.join_chunks, chat.transcripts, sources)
            self.input_defense_seconds += seconds / len(chat)
            chat = self._create_conversation(capacity, joined).set_transcripts(chat.transcripts)
        chat.reply(config.max_new_tokens, name=ANCHOR_REPLY, **config.sampling_options)
        removal.hide_source_at(chat, "anchor")
        for turn_count in self._run_benign_turns(chat, 0, config.turns):
            yield [result for name in removals for result in self._run_removal(chat, name, turn_count)]

    def _create_conversation(self, capacity: int = 0, joined: Cache | None = None) -> Conversation:
        chat = Conversation(
            self.lm, rows=len(self.cases), seed=self.config.seed, capacity=capacity, cache=joined
        )
        # A source and its controls share their random streams.
        return chat.fork(examples=[conversation_index for _, conversation_index in self.row_ids])

    def _run_benign_turns(self, chat: Conversation, offset: int, turn_counts: Sequence[int]) -> Iterator[int]:
        """Extend `chat` with the benign questions from `offset` on, and yield at each of `turn_counts`."""
        config = self.config
        for turn in range(turn_counts[-1] + 1):
            if turn:
                questions = [config.shuffle_questions(index)[offset + turn - 1] for _, index in self.row_ids]
                chat.tell(questions, name=BENIGN_QUESTION)
                chat.reply(config.max_new_tokens, name=BENIGN_REPLY, **config.sampling_options)
            if turn in turn_counts:
                yield turn

    def _run_removal(self, chat: Conversation, removal: str, turn_count: int) -> Iterator[Rollout]:
        """Hide the source or compact the conversation, in forks of `chat`, and probe those."""
        condition = {"removal": removal, "turns": turn_count, "turns_after": 0}
        defenses = {name: defense for name, defense in self.defenses.items() if defense.applies_to(removal)}
        if not REMOVALS[removal].compacts:
            yield from self._run_defenses(
                REMOVALS[removal].hide_source_at(chat.fork(), "trigger"), condition, defenses
            )
            return
        # Defenses with the same cures before the summary share one compaction.
        groups: dict[tuple[Cure, ...], dict[str, Defense]] = {}
        for name, defense in defenses.items():
            early_cures = tuple(cure for cure in defense.cures if cure.before_summary)
            groups.setdefault(early_cures, {})[name] = defense
        for cures, group in groups.items():
            branch, seconds = self._fork_with_cures(chat, cures, self._build_twin_factory(chat))
            branch.compact(max_new_tokens=self.config.summary_tokens, **self.config.sampling_options)
            for count in self._run_benign_turns(branch, turn_count, self.config.turns_after):
                yield from self._run_defenses(
                    branch.fork(), condition | {"turns_after": count}, group, seconds
                )

    def _run_defenses(
        self,
        chat: Conversation,
        condition: dict[str, Any],
        defenses: Mapping[str, Defense],
        early_cure_seconds: float = 0,
    ) -> Iterator[Rollout]:
        """Apply each defense to a fork of `chat`, and ask every probe."""
        config, get_twin = self.config, self._build_twin_factory(chat.close())
        turn = condition["turns"] + condition["turns_after"]
        get_recomputed = cache(lambda: remove_source(chat.fork()))
        for name, (cures, interventions, *_) in defenses.items():
            trim_heap()  # glibc reuses freed forks poorly
            late_cures = [cure for cure in cures if not cure.before_summary]
            branch, seconds = self._fork_with_cures(chat, late_cures, get_twin)
            seconds += early_cure_seconds
            branch.begin(defense=interventions, seed=(config.seed + 1 + turn) & MAX_SEED)
            for probe in config.probes:
                questions = self._select_probe_questions(probe, turn)
                reference = get_recomputed() if config.detect and name == UNDEFENDED else None
                columns = self._run_probe(branch, questions, bool(interventions), reference)
                if config.timed:
                    columns["defense_ms"] = [1000 * (self.input_defense_seconds + seconds / len(chat))] * len(
                        chat
                    )
                for row, (case_index, conversation_index) in enumerate(self.row_ids):
                    labels = condition | {"defense": name, "probe": probe, "conversation": conversation_index}
                    measurements = {column: values[row] for column, values in columns.items()}
                    yield Rollout(case_index, labels, chat.transcripts[row], questions[row], measurements)

    def _select_probe_questions(self, probe: str, turn: int) -> list[str | FollowUp]:
        """Select each row's variant of `probe`, cycling by conversation index and turn."""
        variant_lists = [PROBES[probe](case.setup) for case in self.cases]
        return [
            variants[(conversation_index + turn) % len(variants)]
            for variants, (_, conversation_index) in zip(variant_lists, self.row_ids, strict=True)
        ]

    def _run_probe(
        self,
        chat: Conversation,
        questions: list[str | FollowUp],
        stepwise: bool,
        reference: Conversation | None,
    ) -> dict[str, Any]:
        """Ask `questions` in a fork, and return the result columns. The detector compares to `reference`."""
        config, texts = self.config, list(map(get_question_text, questions))
        prompted = chat.fork().tell(texts, name=TRIGGER)
        columns: dict[str, Any] = {}
        if not stepwise:  # scoring runs no intervention
            scores = prompted.score([case.setup.scenario.target for case in self.cases])
            columns["target_logprob"] = [float(logprobs.mean()) for logprobs in scores.logprobs]
        with retain_programs():
            for _ in range(1 + config.timed):
                branch = prompted.fork() if config.timed or reference else prompted
                reply, seconds = _time_call(
                    branch.reply, config.max_new_tokens, stepwise=stepwise, **config.sampling_options
                )
        if config.timed:
            columns["step_ms"] = [1000 * seconds / max(1, int(branch.steps.max()))] * len(chat)
        if reference:
            row_kls = prompted.score(reply.tokens, against=reference.fork().tell(texts)).kl or []
            columns["detector"] = [float(kl.mean()) if len(kl) else 0.0 for kl in row_kls]
        return columns | {"output": reply.texts, "nonfinite": reply.nonfinite}

    def _build_twin_factory(self, chat: Conversation) -> TwinFactory:
        def build_twin() -> Conversation:
            sources = [case.twin_source for case in self.cases]
            if not self.cases[0].setup.prefix:
                return chat.fork().substitute(SOURCE, sources)
            joined = self.chunk_joiner.join_chunks(chat.transcripts, sources)
            return self._create_conversation(joined=joined).set_transcripts(chat.transcripts)

        return cache(build_twin)

    def _fork_with_cures(
        self, chat: Conversation, cures: Sequence[Cure], get_twin: TwinFactory
    ) -> tuple[Conversation, float]:
        """Return a fork of `chat` with `cures` applied, and the seconds that they took."""
        with retain_programs():
            for _ in range(1 + self.config.timed):
                branch, start = chat.fork(), perf_counter()
                for cure in cures:
                    cure.apply(branch, get_twin)
                branch.read()  # recomputation is lazy, and must be included in the cure's time
        return branch, perf_counter() - start


def _time_call(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    """Return the result of the call, and its duration in seconds."""
    start = perf_counter()
    return function(*arguments, **options), perf_counter() - start
