"""The part of a conversation that needs no cache: reading, appending to and selecting from its rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from mti_jax.conversations import masking, validation
from mti_jax.conversations.transcript import TokenMask, Transcript
from mti_jax.conversations.validation import PerRow, Spans, pair_with_rows
from mti_jax.core.spec import validate_number
from mti_jax.inputs.examples import TokenLists
from mti_jax.inputs.messages import ROLES, normalize_role
from mti_jax.inputs.segments import Segment
from mti_models.errors import MTIError, suggest_alternatives
from mti_models.html_tables import render_html_table
from mti_models.language_model import LanguageModel

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class TranscriptBatch(ABC):
    """A transcript for each row. Every change goes through `set_transcripts`."""

    lm: LanguageModel
    transcripts: list[Transcript]

    def __len__(self) -> int:
        return len(self.transcripts)

    def __repr__(self) -> str:
        return f"Conversation({self.lm.name!r}, rows={len(self)}, up to {self.lengths.max()} tokens)"

    def _repr_html_(self) -> str:
        records = []
        for index, row in enumerate(self.transcripts):
            roles, starts = zip(*(row.turns or [("", 0)]), strict=True)
            for role, start, stop in zip(roles, starts, [*starts[1:], len(row)], strict=True):
                tokens = masking.get_unerased_tokens(row, start, stop)
                record = {"row": index, "role": role, "text": self.lm.tokenizer.decode(tokens)}
                record |= {"tokens": stop - start, "hidden": len(tokens) - row.visible[start:stop].sum()}
                records.append(record | {"removed": stop - start - len(tokens)})
        return render_html_table(repr(self), records)

    @property
    def lengths(self) -> np.ndarray:
        """Each row's token count, including hidden and removed tokens."""
        return np.array([len(row) for row in self.transcripts], np.int32)

    @property
    def tokens(self) -> TokenLists:
        """Each row's token ids."""
        return [list(row.tokens) for row in self.transcripts]

    @property
    def spans(self) -> list[dict[str, list[range]]]:
        """Each row's ranges of ordinals, by span name."""
        return [{name: list(spans) for name, spans in row.spans.items()} for row in self.transcripts]

    @property
    def limit(self) -> int:
        """The maximum token count of a row."""
        return validation.get_token_limit(self.lm)

    @property
    def texts(self) -> list[str]:
        """Each row's text, including hidden tokens but not removed ones."""
        tokens = list(map(masking.get_unerased_tokens, self.transcripts))
        return self.lm.tokenizer.batch_decode(tokens, clean_up_tokenization_spaces=False)

    def append(self, texts: PerRow, name: str | None = None) -> Self:
        """Append `texts` as a span called `name`, within the current turn if there is one."""
        return self._update_rows(texts, lambda row, text: row.append_content(self.lm, text, name))

    def tell(self, texts: PerRow, role: str = "user", name: str | None = None) -> Self:
        """Append a turn in the model's chat format. `texts` is a span called `name`, by default `role`."""
        if (role := normalize_role(role)) not in ROLES:
            raise MTIError(f"unknown role {role!r}; {suggest_alternatives(role, ROLES)}")
        return self._update_rows(texts, lambda row, text: row.append_turn(self.lm, text, role, name or role))

    def extend(self, parts: Sequence[Sequence[Segment] | None]) -> Self:
        """Append a list of segments from `parts` to each row, tokenized as one text."""
        if len(parts) != len(self):
            raise MTIError(f"parts has {len(parts)} items; give one for each of the {len(self)} rows")
        pairs = zip(self.transcripts, parts, strict=True)
        return self.set_transcripts(
            [row.append_segments(self.lm, items) if items else row for row, items in pairs]
        )

    def close(self) -> Self:
        """Append the last turn's end marker now, so that every token gets a cache entry."""
        return self.set_transcripts([row.close_turn(self.lm) for row in self.transcripts])

    @abstractmethod
    def set_transcripts(self, transcripts: list[Transcript]) -> Self:
        """Replace every row's transcript."""

    def plot(self, row: int = 0, *, ax: "Axes | None" = None) -> "Axes":
        """Plot the attention mask of `row`, which is `transcripts[row].mask`."""
        from mti_jax.conversations.plots import plot_mask

        return plot_mask(self.transcripts[validate_number("row", row, int, high=len(self) - 1)], ax)

    def _update_rows(self, texts: PerRow, update: Callable[..., Transcript]) -> Self:
        """Apply `update(row, text)` to each row whose text isn't None."""
        pairs = pair_with_rows(self.transcripts, texts)
        return self.set_transcripts([row if text is None else update(row, text) for row, text in pairs])

    def _select_tokens(self, spans: Spans | None, whole_turns: bool) -> list[TokenMask]:
        selectors = validation.normalize_spans(
            range(self.limit) if spans is None else spans, self.transcripts
        )
        return [masking.select_tokens(row, selectors, whole_turns) for row in self.transcripts]

    def _select_for_removal(self, spans: Spans, whole_turns: bool) -> list[TokenMask]:
        """A whole turn includes its end marker, so a selected open turn is closed first."""
        if whole_turns:
            pairs = zip(self.transcripts, self._select_tokens(spans, True), strict=True)
            self.set_transcripts([row.close_turn(self.lm) if mask[-1:].any() else row for row, mask in pairs])
        return self._select_tokens(spans, whole_turns)
