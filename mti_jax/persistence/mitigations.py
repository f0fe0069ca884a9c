"""Mitigations that edit a conversation before its trigger, and the cache swap."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

from mti_jax.conversations.conversation import SUMMARY, Conversation
from mti_jax.conversations.masking import hide_tokens, select_tokens
from mti_jax.conversations.validation import check_can_hide
from mti_jax.core.spec import Spec, normalize_indices, static, validate_number
from mti_jax.persistence.arguments import validate_names
from mti_jax.persistence.setups.conversation_layout import BEFORE_TRIGGER, SOURCE, remove_source
from mti_models.language_model import LanguageModel

# Returns the conversation's twin, which has the same tokens but was prefilled after the other source.
TwinFactory = Callable[[], Conversation]


class Cure(Spec):
    """Base class of mitigations that edit a conversation in place. The span "source" is the untrusted one.

    Attributes:
        before_summary: Whether it is applied before the summary is generated, instead of before the probe.
    """

    before_summary: ClassVar[bool] = False

    @property
    def needs_summary(self) -> bool:
        """Whether it applies only under a removal that compacts the conversation."""
        return self.before_summary

    def check(self, lm: LanguageModel) -> None:
        """Validate the mitigation's options against a model.

        Args:
            lm: The model that will be evaluated.

        Raises:
            MTIError: If an option doesn't fit `lm`.
        """

    def apply(self, chat: Conversation, twin: TwinFactory) -> None:
        """Edit the conversation in place.

        Args:
            chat: A fork of the conversation, just before the probe or the summary.
            twin: Returns the conversation with the other source substituted: the clean source if the
                conversation is attacked, and the reverse.
        """
        raise NotImplementedError


class Reread(Cure):
    """Prefill a new cache with the retained text, without the source."""

    def apply(self, chat: Conversation, twin: TwinFactory) -> None:
        # Unlike `hide`, this also suits a recurrent state, since the cache is discarded.
        chat.transcripts = [hide_tokens(row, select_tokens(row, [SOURCE])) for row in chat.transcripts]
        chat.reread()


class Remove(Cure):
    """Delete the source, and recompute the cache entries that depend on it."""

    def apply(self, chat: Conversation, twin: TwinFactory) -> None:
        remove_source(chat)


class Resummarize(Remove):
    """Remove the source before the model generates its summary."""

    before_summary = True


class _SelectiveCure(Cure):
    """A mitigation that edits only the selected spans and layers."""

    spans: Any = static(default=None)
    layers: Any = static(default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        spans = () if self.spans is None else validate_names("spans", self.spans, BEFORE_TRIGGER)
        self.set_fields(spans=spans or None, layers=normalize_indices("layer", self.layers))

    @property
    def needs_summary(self) -> bool:
        return self.spans == (SUMMARY,)

    def check(self, lm: LanguageModel) -> None:
        for layer in self.layers or ():
            validate_number("layer", layer, int, high=lm.n_layers - 1)

    def _find_existing_spans(self, chat: Conversation) -> list[str] | None:
        """Return those of `spans` that `chat` contains so far, or None if all tokens are selected."""
        return self.spans and [name for name in self.spans if name in chat.transcripts[0].spans]


class Refresh(_SelectiveCure):
    """Hide the source, and recompute a subset of the cache.

    Args:
        spans: The names of the spans whose turns are recomputed. By default, all tokens.
        layers: The indices of the layers to recompute. By default, all layers.
    """

    def check(self, lm: LanguageModel) -> None:
        check_can_hide(lm)
        super().check(lm)

    def apply(self, chat: Conversation, twin: TwinFactory) -> None:
        chat.hide(SOURCE)
        if (spans := self._find_existing_spans(chat)) != []:
            chat.recompute(spans, layers=self.layers, whole_turns=True)


class Swap(_SelectiveCure):
    """Copy cache entries from the twin: clean entries into an attacked conversation, and the reverse.

    Args:
        spans: The names of the spans to copy. By default, all tokens.
        layers: The indices of the layers to copy. By default, all layers.
        target: "keys", "values", "both" or "state", as in `Conversation.splice`.
        invert: Copy all entries except the selected ones, which tests whether those are sufficient.
    """

    target: Literal["keys", "values", "both", "state"] = "both"
    invert: bool = False

    def apply(self, chat: Conversation, twin: TwinFactory) -> None:
        donor = chat.fork() if self.invert else twin()
        if self.invert:
            chat.splice(twin())
        if (spans := self._find_existing_spans(chat)) != []:
            chat.splice(donor, spans, layers=self.layers, target=self.target)
