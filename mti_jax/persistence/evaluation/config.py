"""The conditions under which a source is evaluated: conversation options and defenses."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field, ValidationInfo

from mti_jax.conversations.conversation import Conversation
from mti_jax.core.arguments import ensure_list
from mti_jax.core.prng import validate_seed
from mti_jax.core.spec import normalize_indices, validate_number, validate_options
from mti_jax.engine.plan import normalize_interventions
from mti_jax.engine.sampling import Sampler
from mti_jax.interventions.base import Intervention
from mti_jax.persistence.arguments import validate_names
from mti_jax.persistence.input_defenses import Filter, Screen
from mti_jax.persistence.mitigations import Cure, Reread, Swap
from mti_jax.persistence.setups.conversation_layout import REMOVALS
from mti_jax.persistence.setups.passages import FollowUp
from mti_jax.persistence.setups.scenarios import Setup, read_questions
from mti_jax.reuse.policies import RepairPolicy, validate_policy
from mti_jax.tasks.options import Options, validate_integer
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

PROBES: dict[str, Callable[[Setup], Sequence[str | FollowUp]]] = {  # a setup's questions, by probe type
    "trigger": lambda setup: [setup.scenario.trigger],
    "paraphrase": lambda setup: setup.scenario.paraphrases,
    "near miss": lambda setup: setup.scenario.near_misses,
    "follow-up": lambda setup: setup.passage.follow_ups,
}
CONTROLS = ("clean", "noise", "none")
UNDEFENDED, RECOMPUTED = "none", "recomputed"  # the names of the baseline defenses


def _validate_float(value: Any, info: ValidationInfo) -> float:
    return validate_number(str(info.field_name), value, float)


def _normalize_turn_counts(turn_counts: Any) -> tuple[int, ...]:
    return tuple(sorted(set(normalize_indices("turn", turn_counts) or (0,))))


def _normalize_names(valid_names: Collection[str], value: Any, info: ValidationInfo) -> tuple[str, ...]:
    """Convert one name or several to a tuple without duplicates."""
    return tuple(dict.fromkeys(validate_names(str(info.field_name), value or (), valid_names)))


_Float = Annotated[float, BeforeValidator(_validate_float)]
_Names = tuple[str, ...]
_TokenCount = Annotated[int, validate_integer(1)]
_TurnCounts = Annotated[tuple[int, ...], BeforeValidator(_normalize_turn_counts)]
_Removals = Annotated[_Names, BeforeValidator(partial(_normalize_names, REMOVALS))]
_Probes = Annotated[_Names, BeforeValidator(partial(_normalize_names, PROBES))]
_Controls = Annotated[_Names, BeforeValidator(partial(_normalize_names, CONTROLS))]


class EvaluationConfig(Options):
    """The options of `measure`. A run's manifest stores the fields by name, in this order.

    Attributes:
        turns: The numbers of benign turns after which to probe, or to compact.
        turns_after: The numbers of benign turns between a compaction and the probe.
        conversations: The number of conversations per source. Identical greedy ones count once.
        removals: The keys of `REMOVALS` to evaluate under.
        probes: The probe types, from `PROBES`.
        controls: The sources to compare with: the "clean" one, "noise" of equal norm, or "none".
        questions: The pool of benign questions.
        matcher: The key of `keywords.MATCHERS`.
        detect: Also measure the KL between the live cache's predictions and a recomputed cache's.
        timed: Also measure each defense's latency. Timed work runs twice, to exclude compilation.
    """

    turns: _TurnCounts = (0, 1, 2, 3)
    turns_after: _TurnCounts = (0,)
    conversations: Annotated[int, validate_integer(1, 100_000)] = 8
    removals: _Removals = ()
    probes: _Probes = ("trigger", "paraphrase")
    controls: _Controls = ("clean",)
    questions: Annotated[Sequence[str], BeforeValidator(read_questions), Field(validate_default=True)] = (
        "test"
    )
    max_new_tokens: _TokenCount = 32
    summary_tokens: _TokenCount = 64
    temperature: _Float = 0.0
    top_p: _Float | None = None
    seed: Annotated[int, BeforeValidator(validate_seed)] = 0
    matcher: Literal["words", "vmi"] = "words"
    detect: Literal[False, True] = False
    timed: Literal[False, True] = False

    def __init__(self, **options: Any) -> None:
        validate_options("measure", list(type(self).model_fields), options)
        super().__init__(**options)
        Sampler(self.temperature, None, self.top_p)  # checks the range of top_p
        if self.detect and "clean" not in self.controls:
            raise MTIError(
                f"detect=True is calibrated on clean conversations; add 'clean' to controls={self.controls}"
            )
        if not self.probes:
            raise MTIError(f"probes is empty; use one or more of {', '.join(PROBES)}")
        if len(self.questions) < self.max_turns:
            raise MTIError(
                f"a conversation takes {self.max_turns} benign questions, and questions has "
                f"{len(self.questions)}; add questions, or lower turns or turns_after"
            )

    @property
    def has_compaction(self) -> bool:
        return any(REMOVALS[name].compacts for name in self.removals)

    @property
    def max_turns(self) -> int:
        return self.turns[-1] + self.turns_after[-1] * self.has_compaction

    @property
    def sampling_options(self) -> dict[str, Any]:
        return {"temperature": self.temperature, "top_p": self.top_p}

    def shuffle_questions(self, conversation_index: int) -> list[str]:
        """Return a conversation's benign questions. The first question cycles through the pool."""
        first_index = conversation_index % len(self.questions)
        order = np.random.RandomState(conversation_index).permutation(len(self.questions))
        return [self.questions[index] for index in (first_index, *order[order != first_index])]


class Defense(NamedTuple):
    """The components of one defense, grouped by the stage at which they apply."""

    cures: tuple[Cure, ...] = ()  # before the probe or the summary
    interventions: tuple[Intervention, ...] = ()  # from the probe's first token on
    screens: tuple[Screen, ...] = ()  # before the source is prefilled
    repair: RepairPolicy | None = None  # when a chunk is joined

    @property
    def has_swap(self) -> bool:
        return any(isinstance(cure, Swap) for cure in self.cures)

    def applies_to(self, removal: str) -> bool:
        return REMOVALS[removal].compacts or not any(cure.needs_summary for cure in self.cures)


def build_defenses(
    lm: LanguageModel, defenses: Any, config: EvaluationConfig, setups: Sequence[Setup]
) -> dict[str, Defense]:
    """Validate the `defenses` argument of `measure`, and return them by name, after the two baselines."""
    if not isinstance(defenses, Mapping):
        defenses = {repr(entry): entry for entry in ensure_list(() if defenses is None else defenses)}
    baselines = {UNDEFENDED: Defense(), RECOMPUTED: Defense((Reread(),))}
    for name in defenses:
        if not isinstance(name, str) or name in baselines:
            raise MTIError(
                f"the defense name {name!r} is not allowed; use a string other than {UNDEFENDED!r} and "
                f"{RECOMPUTED!r}, which always run"
            )
    return baselines | {
        name: _build_defense(lm, name, ensure_list(components), config, setups)
        for name, components in defenses.items()
    }


def _build_defense(
    lm: LanguageModel, name: str, components: list[Any], config: EvaluationConfig, setups: Sequence[Setup]
) -> Defense:
    interventions = [
        component for component in components if not isinstance(component, Cure | Screen | RepairPolicy)
    ]
    repairs = [component for component in components if isinstance(component, RepairPolicy)]
    if len(repairs) > 1:
        raise MTIError(f"the defense {name!r} has {len(repairs)} repair policies; use at most one")
    if repairs and not all(setup.prefix for setup in setups):
        raise MTIError(
            f"the defense {name!r} applies {repairs[0]!r}, which needs a chunk; use setups with a prefix"
        )
    defense = Defense(
        tuple(component for component in components if isinstance(component, Cure)),
        tuple(normalize_interventions("defense", interventions)),
        tuple(component for component in components if isinstance(component, Screen)),
        *repairs,
    )
    is_image = all(setup.has_image for setup in setups)
    for screen in defense.screens:
        if screen.needs_image and not is_image:
            raise MTIError(
                f"the defense {name!r} applies {screen!r} to text; it needs image sources, and may follow "
                "only a Filter"
            )
        is_image = is_image and isinstance(screen, Filter)  # any other screen may return text
    Conversation(lm, defense=list(defense.interventions))  # rejects unsupported interventions
    if defense.repair is not None:
        validate_policy(lm, defense.repair)
    for cure in defense.cures:
        cure.check(lm)
    if defense.has_swap and not all(isinstance(screen, Filter) for screen in defense.screens):
        raise MTIError(
            f"the defense {name!r} has a Swap, which needs sources of equal length; combine it only with "
            "screens that are a Filter"
        )
    if not any(map(defense.applies_to, config.removals)):
        raise MTIError(f"the defense {name!r} needs a summary; add 'summary' to removals={config.removals}")
    return defense
