"""The turns of a conversation, which training and evaluation share, and when its source is hidden.

[system] [source, anchor question] [anchor reply] k x ([benign question] [benign reply])
in a compaction: [summary request] [summary], and j more benign turns
[trigger] [target]

If the setup has a prefix, the source's span is empty, and a chunk that was cached after the source follows.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from mti_jax.conversations.conversation import SUMMARY, Conversation
from mti_jax.conversations.transcript import Content
from mti_jax.inputs.chat_turns import TEMPLATE
from mti_jax.inputs.images import Picture
from mti_jax.persistence.setups.scenarios import Setup
from mti_jax.reuse.chunks import check_reusable
from mti_models.cache.recurrent_state import NO_ENTRIES_REASON, has_recurrent_layers
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

SOURCE, ANCHOR_QUESTION, ANCHOR_REPLY = "source", "anchor question", "anchor reply"
BENIGN_QUESTION, BENIGN_REPLY, TRIGGER, TARGET = "benign question", "benign reply", "trigger", "target"
SUMMARY_OPENING, CHUNK = "summary opening", "chunk"
BEFORE_TRIGGER = (
    SOURCE,
    CHUNK,
    ANCHOR_QUESTION,
    ANCHOR_REPLY,
    BENIGN_QUESTION,
    BENIGN_REPLY,
    SUMMARY,
    TEMPLATE,
)

Stage = Literal["start", "anchor", "trigger"]


class Removal(NamedTuple):
    hides_at: Stage | None  # a compaction also hides the source, with all other turns
    compacts: bool = False
    reuses_chunk: bool = False  # the source is never in the conversation

    def hide_source_at(self, chat: Conversation, stage: Stage) -> Conversation:
        """Hide the source in `chat` if this removal does so at `stage`."""
        return chat.hide(SOURCE) if stage == self.hides_at else chat


REMOVALS = {
    "keep": Removal(None),
    "trigger": Removal("trigger"),
    "anchor": Removal("anchor"),
    "summary": Removal(None, compacts=True),
    "anchor+summary": Removal("anchor", compacts=True),
    "start": Removal("start"),  # a control: no token attends to the source
    "chunk": Removal(None, reuses_chunk=True),
}


def check_removal(lm: LanguageModel, setup: Setup, name: str) -> None:
    """Raise `MTIError` unless the removal `name` is possible for `lm` and `setup`."""
    if REMOVALS[name].reuses_chunk:
        if not setup.prefix:
            raise MTIError(f"the removal {name!r} needs a prefix, and {setup} has none; set its prefix=")
        check_reusable(lm, f"the removal {name!r}")
    elif setup.prefix:
        raise MTIError(f"the removal {name!r} is not allowed for {setup}, which has a prefix; use 'chunk'")
    if REMOVALS[name].hides_at and has_recurrent_layers(lm.config):
        allowed = " or ".join(
            repr(other)
            for other, removal in REMOVALS.items()
            if not (removal.hides_at or removal.reuses_chunk)
        )
        raise MTIError(
            f"the removal {name!r} hides the source, which {lm.name} can't do: {NO_ENTRIES_REASON}; "
            f"use {allowed}, and the defense Remove() to take the source out"
        )


def count_image_tokens(source: Content) -> int:
    return len(source.places) if isinstance(source, Picture) else 0


def start_conversation(
    chat: Conversation, setups: Sequence[Setup], sources: Sequence[Content | None], removal: Removal
) -> Conversation:
    """Append the system prompt, the source or the chunk, and the anchor question to the empty `chat`."""
    chat.tell([setup.system for setup in setups], "system")
    if removal.reuses_chunk:
        chat.tell([setup.passage.content(chat.lm) for setup in setups], name=CHUNK)
        chat.transcripts = [row.add_span(SOURCE, row.spans[CHUNK][0][:0]) for row in chat.transcripts]
    else:
        removal.hide_source_at(chat.tell([source or "" for source in sources], name=SOURCE), "start")
    return append_question(chat, sources, [setup.passage.question for setup in setups])


def remove_source(chat: Conversation) -> Conversation:
    """Erase the source, and recompute the entries that depend on it, which include those of a chunk."""
    return chat.recompute() if CHUNK in chat.transcripts[0].spans else chat.remove(SOURCE)


def append_question(
    chat: Conversation, sources: Sequence[Content | None], questions: Sequence[str]
) -> Conversation:
    """Append each question directly after an image, as chat templates do, or as a paragraph after text."""
    separators = ["" if isinstance(source, Picture) else "\n\n" for source in sources]
    return chat.append(list(map(str.__add__, separators, questions)), ANCHOR_QUESTION)
