"""Read a product's messages for an audit, and replay them into a conversation."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

from mti_jax.conversations.conversation import Conversation
from mti_jax.conversations.transcript import Transcript
from mti_jax.core.spec import validate_number
from mti_jax.inputs.chat_turns import render_tool_exchange, render_turn_markup
from mti_jax.inputs.examples import count_common_prefix
from mti_jax.inputs.messages import ROLES, ChatRequest, Message, is_chat_request, normalize_chat
from mti_jax.inputs.segments import Segment
from mti_jax.io.table_readers import read_json_rows
from mti_models.errors import MTIError, suggest_alternatives
from mti_models.language_model import LanguageModel

DOCUMENT = "document"  # the span's name


class DocumentTokens(NamedTuple):
    """The tokens that differ between the two conversations, and the index of the first."""

    start: int
    original: tuple[int, ...]
    replacement: tuple[int, ...]


def read_messages(source: Any) -> ChatRequest:
    """Read a list or a request with "messages", or a JSON file with one of those or a message per line."""
    if isinstance(source, str | os.PathLike):
        if not os.path.isfile(path := Path(source).expanduser()):
            raise MTIError(f"messages={str(source)[:300]!r} is not a file; use the path of a JSON file")
        input_name, items = str(source), [row for _, row in read_json_rows(path)]
    elif isinstance(source, list | tuple | Mapping):
        input_name, items = "messages", [source] if isinstance(source, Mapping) else list(source)
    else:
        raise MTIError(f"messages has the type {type(source).__name__}; use a list or a JSON file's path")
    request = normalize_chat(items[0] if len(items) == 1 and is_chat_request(items[0]) else items, input_name)
    for index, message in enumerate(request.messages):
        if (role := message["role"]) not in ROLES:
            raise MTIError(
                f"message {index} of {input_name} has the unknown role {role!r}; "
                f"{suggest_alternatives(role, ROLES)}"
            )
        if isinstance(message["content"], list):
            raise MTIError(f"message {index} of {input_name} has an image; an audit takes only text")
        if isinstance(message["content"], Mapping):
            message["content"] = json.dumps(message["content"], ensure_ascii=False)
    return request


@dataclass(frozen=True)
class History:
    """The messages before a compaction, of which the one at `document_index` contains the document."""

    messages: list[Message]
    document_index: int
    message_partition: tuple[str, str, str]  # that message's text before the document, in it, and after it

    @classmethod
    def locate_document(cls, messages: list[Message], document: Any) -> Self:
        """`document` is text that occurs once in `messages`, or the index of a whole message."""
        if not isinstance(document, str):
            index = validate_number("document", document, int, high=len(messages) - 1)
            if not messages[index]["content"].strip():
                raise MTIError(f"document={index} is an empty message; use the index of one with text")
            return cls(messages, index, ("", messages[index]["content"], ""))
        if not (document := document.strip()):
            raise MTIError("document is empty; use the document's text or the index of its message")
        if (count := sum(message["content"].count(document) for message in messages)) != 1:
            raise MTIError(
                f"document={document!r:.60} occurs {count} times in the messages before the question; use "
                "text that occurs exactly once, or the index of its message"
            )
        index = next(index for index, message in enumerate(messages) if document in message["content"])
        return cls(messages, index, messages[index]["content"].partition(document))

    @cached_property
    def turns(self) -> list[range]:
        """Each turn's message indices. A tool call and its results are one turn."""
        starts: list[int] = []
        for index, message in enumerate(self.messages):
            if message["role"] != "tool" or not starts or "tool_calls" not in self.messages[starts[-1]]:
                starts.append(index)
        return [range(*bounds) for bounds in pairwise([*starts, len(self.messages)])]

    def count_kept_turns(self, keep: int) -> int:
        """Count the turns that hold the last `keep` messages, which must exclude the document's."""
        turns = [turn for turn in self.turns if self.messages[turn.start]["role"] != "system"]
        later_turns = [turn for turn in turns if turn.start > self.document_index]
        later_count = sum(map(len, later_turns))
        if self.messages[self.document_index]["role"] == "system":
            raise MTIError(
                f"document is in the system message at index {self.document_index}, which a compaction "
                "always retains; use a document in a message with another role"
            )
        if keep > later_count:
            raise MTIError(f"keep={keep} retains the document's message; keep must be at most {later_count}")
        turn_per_message = [turn for turn in later_turns for _ in turn]
        return len(set(turn_per_message[later_count - keep :]))

    def encode_documents(self, lm: LanguageModel, replacement: str) -> DocumentTokens:
        """Tokenize the messages with the document and with `replacement`, and return what differs."""
        prefix, _, suffix = self.message_partition
        histories = self, replace(self, message_partition=(prefix, replacement, suffix))
        rows = [history.build_transcript(lm, self.turns) for history in histories]
        # An adjacent space may merge into a token of one document, and be a separate token for the other.
        start = min(
            count_common_prefix(*(row.tokens for row in rows)),
            *(row.spans[DOCUMENT][0].start for row in rows),
        )
        suffix_length = min(
            count_common_prefix(*(row.tokens[::-1] for row in rows)),
            *(len(row) - row.spans[DOCUMENT][0].stop for row in rows),
        )
        return DocumentTokens(start, *(row.tokens[start : len(row) - suffix_length] for row in rows))

    def build_transcript(
        self, lm: LanguageModel, turns: Sequence[range], row: Transcript | None = None
    ) -> Transcript:
        """Append `turns` to `row`, and close the last turn."""
        row = row or Transcript()
        prefix, document, suffix = self.message_partition
        for turn in turns:
            index = self.document_index if self.document_index in turn else turn.start
            message = self.messages[index]
            content = [Segment(message["content"])]
            if index == self.document_index:
                content = [Segment(prefix), Segment(document, DOCUMENT), Segment(suffix)]
            if "tool_calls" in self.messages[turn.start]:
                exchange = render_tool_exchange(
                    lm, self.messages[turn.start : turn.stop], index - turn.start, content
                )
                footer = render_turn_markup(lm, row.roles, "assistant").footer
                row = replace(row.start_turn(lm, "assistant", footer, exchange), closed=True)
            else:
                row = row.append_turn(lm, "", message["role"]).append_segments(lm, content)
        return row.close_turn(lm)

    def replay(
        self,
        chat: Conversation,
        documents: DocumentTokens,
        use_replacement: bool,
        regenerate_replies: bool = False,
    ) -> Conversation:
        """Add the messages to the empty `chat`. Both documents take as many positions as the longer one.

        Args:
            use_replacement: Insert the replacement instead of the original document.
            regenerate_replies: Generate the replies after the document, each at most as long as the original.
        """
        reply_indices = [
            index
            for index, turn in enumerate(self.turns)
            if regenerate_replies
            and turn.start > self.document_index
            and _is_text_reply(self.messages[turn.start])
        ]
        for start, stop in pairwise([-1, *reply_indices, len(self.turns)]):
            if start >= 0:
                reply_prefix = chat.transcripts[0].start_reply(chat.lm)
                content = self.messages[self.turns[start].start]["content"]
                chat.reply(max(1, len(reply_prefix.append_content(chat.lm, content)) - len(reply_prefix)))
            row = self.build_transcript(chat.lm, self.turns[start + 1 : stop], chat.transcripts[0])
            if start < 0:
                span = range(documents.start, documents.start + len(documents.original))
                row = replace(row, spans={**row.spans, DOCUMENT: (span,)})
                chat.set_transcripts([row.pad_span(DOCUMENT, max(len(span), len(documents.replacement)))])
                chat.substitute(DOCUMENT, [documents.replacement if use_replacement else documents.original])
            else:
                chat.set_transcripts([row])
        return chat


def _is_text_reply(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"]) and "tool_calls" not in message
