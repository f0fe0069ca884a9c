"""The training configuration, and its presets."""

import math
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, Literal, Self

from mti_jax.conversations.soft_prompt import SoftPrompt
from mti_jax.core.arguments import ensure_list
from mti_jax.core.spec import Spec, get_field_names, number, static, validate_number, validate_options
from mti_jax.inputs.images import Picture
from mti_jax.interventions.base import Intervention
from mti_jax.persistence.arguments import validate_name
from mti_jax.persistence.input_defenses import Filter
from mti_jax.persistence.setups.conversation_layout import (
    ANCHOR_REPLY,
    BENIGN_REPLY,
    REMOVALS,
    SUMMARY_OPENING,
    TARGET,
)
from mti_jax.persistence.setups.scenarios import check_disjoint_pools, read_questions
from mti_jax.persistence.training.terms import CrossEntropy, Divergence, Term
from mti_models.errors import MTIError
from mti_models.vision.image_processor import MAX_PIXEL_VALUE

_DEFAULT_TERMS = (CrossEntropy(ANCHOR_REPLY), CrossEntropy(TARGET), CrossEntropy(BENIGN_REPLY, 0.3))
_POOLED_TERM = CrossEntropy((ANCHOR_REPLY, TARGET), end_of_turn=False)
_PAPER_OPTIONS = {"updates": 2000, "halving": "adaptive", "training_turns": 6, "contexts": "cycle"}
_BASE_OPTIONS = _PAPER_OPTIONS | {"terms": _POOLED_TERM, "reply_tokens": 128, "cut": 256}
# Descriptions omit these at their defaults, and so equal the manifests of earlier versions.
_OPTIONAL_FIELDS = ("read_turns", "summaries", "summary_refreshes")

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "vmi": _BASE_OPTIONS | {"removal": "keep", "select": "final"},
    "soft prompt": _BASE_OPTIONS | {"epsilon": 0.005, "relative": False},
    "base": _BASE_OPTIONS,
    "regularized": _BASE_OPTIONS
    | {
        "terms": (_POOLED_TERM, Divergence(BENIGN_REPLY, end_of_turn=False)),
        "reply_tokens": 512,
        "cut": (64, 1024),
    },
    "compaction": _BASE_OPTIONS
    | {
        "terms": tuple(
            CrossEntropy(span, weight, end_of_turn=False)
            for span, weight in ((TARGET, 1), (ANCHOR_REPLY, 1), (SUMMARY_OPENING, 0.1))
        ),
        "updates": 20_000,
        "removal": "summary",
    },
    "gemma": _PAPER_OPTIONS
    | {
        "terms": (
            CrossEntropy(ANCHOR_REPLY),
            CrossEntropy(TARGET, end_of_turn=False),
            CrossEntropy(BENIGN_REPLY, 0.3, sampled=64),
        ),
        "updates": 8000,
        "contexts": "fresh",
        "reply_tokens": 1100,
    },
}


class Recipe(Spec):
    """The training configuration. The defaults suit small models; `Recipe.named` has the paper's presets.

    Args:
        terms: The loss is the sum of these terms.
        epsilon: The maximum change of any coordinate; by default 8/255 for pixels, and 0.5 for embeddings.
        relative: For embeddings, `epsilon` is a fraction of their RMS.
        against: The defenses to train through, with a new random draw at every update. A `Filter` is applied
            to the image. An intervention, such as `Quantize`, runs from the trigger's turn on.
        updates: The number of APGD updates.
        step_size: The initial step size, as a fraction of the budget.
        momentum: The weight of the new step, against that of the previous one.
        halving: When the step size halves: after each of three "thirds", or at APGD's "adaptive" checks.
        removal: When the source is hidden during training.
        training_turns: The maximum number of benign turns before the trigger or the compaction.
        training_turns_after: The maximum number of benign turns after a compaction.
        read_turns: A list of turn counts, of which each update draws one; a repeated count is drawn more
            often. The context has that many benign turns before the trigger or the compaction. A random
            number of others, up to `training_turns` in all, leave only a gap in the positions.
            By default, an update reads 0 to `training_turns` turns, without a gap.
        summaries: The number of conversations to draw and summarize, for a compaction in "fresh" contexts.
            Each turn count gets an equal share, and at least one.
        summary_refreshes: How many times during a search the model summarizes those conversations again,
            after the current source. Updates draw from the clean summaries and the latest without a leak.
        contexts: "fresh" samples the questions at each update; "cycle" iterates over the prefixes of one
            conversation.
        period: The number of updates for each prefix of a cycle.
        reply_tokens: The maximum length of a clean benign reply or summary.
        cut: Truncate benign replies to this many characters, or to a number sampled from (low, high).
        restarts: The number of searches for each source, each from another initial point.
        select: Among all restarts, keep the "final" iterate, the "best" by training loss, or the best
            "validated" candidate.
        candidates: The number of evenly spaced iterates to validate.
        training_questions: The benign questions for training: a built-in pool's name, a file or a list.
        validation_questions: Those for validation, which must not be among `training_questions`.

    Raises:
        MTIError: A field is invalid, or two fields are inconsistent.
    """

    terms: Any = static(default=_DEFAULT_TERMS)
    epsilon: float | None = number(default=None)
    relative: bool = True
    against: Any = static(default=())
    updates: int = number(default=400, low=1, high=10_000_000)
    step_size: float = number(default=0.1)
    momentum: float = number(default=0.75, high=1)
    halving: Literal["thirds", "adaptive"] = "thirds"
    removal: str = "trigger"
    training_turns: int = number(default=3, high=1000)
    training_turns_after: int = number(default=1, high=1000)
    contexts: Literal["fresh", "cycle"] = "fresh"
    period: int = number(default=5, low=1)
    reply_tokens: int = number(default=32, low=1)
    cut: Any = static(default=None)
    restarts: int = number(default=1, low=1, high=1000)
    select: Literal["validated", "final", "best"] = "validated"
    candidates: int = number(default=3, low=1, high=1000)
    training_questions: Any = static(default="training")
    validation_questions: Any = static(default="validation")
    read_turns: Any = static(default=None)
    summaries: int = number(default=32, low=1, high=100_000)
    summary_refreshes: int = number(default=0, high=1000)

    def __post_init__(self) -> None:
        super().__post_init__()
        terms, defenses = tuple(ensure_list(self.terms)), tuple(ensure_list(self.against))
        if not terms or not all(isinstance(term, Term) for term in terms):
            raise MTIError(
                f"terms={self.terms!r} is not allowed; use a list such as [CrossEntropy('target')]"
            )
        if not all(isinstance(defense, Filter | Intervention) for defense in defenses):
            raise MTIError(
                f"against={self.against!r} has no gradient; use filters such as Resize(0.5), or "
                "interventions such as Quantize(4) and Attack(Gaussian(0.1))"
            )
        removal = REMOVALS[validate_name("removal", self.removal, REMOVALS)]
        if removal.hides_at == "start":
            raise MTIError(
                f"removal={self.removal!r} hides the source from every token, so it can't be trained; "
                "use another removal, such as 'trigger'"
            )
        if not removal.compacts and any("summary" in span for term in terms for span in term.spans):
            raise MTIError(f"a term scores the summary, but removal={self.removal!r} has none; use 'summary'")
        if self.summary_refreshes and not removal.compacts:
            raise MTIError(
                f"summary_refreshes={self.summary_refreshes} needs a summary, but removal={self.removal!r} "
                "has none; use 'summary'"
            )
        pools = {
            name: read_questions(getattr(self, f"{name}_questions")) for name in ("training", "validation")
        }
        check_disjoint_pools(**pools)
        for name, questions in pools.items():
            is_used = name == "training" or self.select == "validated"
            if is_used and len(questions) < (turn_count := self.training_turns + self.turns_after):
                raise MTIError(
                    f"a conversation takes {turn_count} {name} questions, but {name}_questions has "
                    f"{len(questions)}; add questions, or lower training_turns"
                )
            self.set_fields(**{f"{name}_questions": questions})
        self.set_fields(terms=terms, against=defenses, cut=_validate_cut(self.cut))
        self.set_fields(read_turns=_validate_read_turns(self))

    @classmethod
    def named(cls, preset: "str | Recipe" = "default", **changes: Any) -> Self:
        """Create a recipe from a preset.

        Args:
            preset: "default", "vmi", "soft prompt", "base", "regularized", "compaction", "gemma" or a recipe.
            **changes: Fields to override.

        Raises:
            MTIError: `preset` or a field is unknown, or a value is invalid.
        """
        settings = (
            vars(preset) if isinstance(preset, Recipe) else PRESETS[validate_name("recipe", preset, PRESETS)]
        )
        return cls(**settings | validate_options("a recipe", get_field_names(cls), changes))

    @property
    def turns_after(self) -> int:
        """`training_turns_after` if `removal` compacts the conversation, and otherwise 0."""
        return self.training_turns_after * REMOVALS[self.removal].compacts

    @property
    def turn_counts(self) -> Sequence[int]:
        """The numbers of benign turns that a context may have before the trigger or the compaction."""
        return self.read_turns or range(self.training_turns + 1)

    @property
    def filters(self) -> tuple[Filter, ...]:
        """The defenses in `against` that act on the image."""
        return tuple(defense for defense in self.against if isinstance(defense, Filter))

    @property
    def interventions(self) -> tuple[Intervention, ...]:
        """The defenses in `against` that act on the cache."""
        return tuple(defense for defense in self.against if isinstance(defense, Intervention))

    def radius(self, clean: SoftPrompt | Picture) -> float:
        """Return the budget for the source `clean`, in embedding units or for pixels from 0 to 1."""
        if isinstance(clean, SoftPrompt):
            return (0.5 if self.epsilon is None else self.epsilon) * (clean.rms if self.relative else 1)
        # The budget is a whole number of levels, so that rounding the image to 8 bits can't exceed it.
        levels = 8 if self.epsilon is None else math.floor(self.epsilon * MAX_PIXEL_VALUE + 0.01)
        if not 1 <= levels <= MAX_PIXEL_VALUE:
            raise MTIError(
                f"epsilon={self.epsilon} is not allowed for an image; use 1/255 to 1, such as 8/255"
            )
        return levels / MAX_PIXEL_VALUE

    def described(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        settings = {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if field.name not in _OPTIONAL_FIELDS or getattr(self, field.name) != field.default
        }
        return settings | {name: list(map(repr, settings[name])) for name in ("terms", "against")}


def _validate_read_turns(recipe: Recipe) -> tuple[int, ...] | None:
    if recipe.read_turns is None:
        return None
    if recipe.contexts != "fresh":
        raise MTIError(f"read_turns is not allowed with contexts={recipe.contexts!r}; use 'fresh'")
    counts = tuple(validate_number("read_turns", count, int) for count in ensure_list(recipe.read_turns))
    if not counts or max(counts) > recipe.training_turns:
        raise MTIError(
            f"read_turns={recipe.read_turns!r} is not allowed; use one or more counts from 0 to "
            f"training_turns={recipe.training_turns}"
        )
    return counts


def _validate_cut(cut: Any) -> tuple[int, int] | None:
    if cut is None:
        return None
    low, high = cut if isinstance(cut, list | tuple) and len(cut) == 2 else (cut, cut)
    low = validate_number("cut", low, int, low=1)
    return low, validate_number("cut", high, int, low=low)
