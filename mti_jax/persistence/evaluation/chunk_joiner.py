"""Build the cache that a conversation with a tainted chunk starts from."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax

from mti_jax.conversations.transcript import Content, Transcript
from mti_jax.persistence.setups.conversation_layout import CHUNK
from mti_jax.persistence.setups.scenarios import Setup
from mti_jax.reuse.chunks import Chunk, prefill_chunks
from mti_jax.reuse.joining import Part, join_rows
from mti_jax.reuse.policies import NoRepair, RepairPolicy
from mti_models.cache.model_cache import Cache
from mti_models.language_model import LanguageModel


@dataclass
class ChunkJoiner:
    """Joins the chunks of one batch of conversations. Each distinct chunk is prefilled once.

    Attributes:
        setups: Each row's setup, whose passage is the chunk.
        example_ids: Each row's id, which selects the draw of a random policy together with `seed`.
    """

    lm: LanguageModel
    repair: RepairPolicy | None
    seed: int
    setups: Sequence[Setup]
    example_ids: Sequence[int]
    # By the id of the source, which the caller keeps alive, and the chunk's text.
    _chunks: dict[tuple[int, str], Chunk] = field(default_factory=dict)

    def join_chunks(self, transcripts: Sequence[Transcript], sources: Sequence[Content | None]) -> Cache:
        """Return the entries of each row up to the end of its chunk, which was cached after its source."""
        rows: list[list[Part]] = [
            [row.tokens[: row.spans[CHUNK][0].start], self._get_chunk(setup.passage.text, source)]  # type: ignore[union-attr]
            for row, setup, source in zip(transcripts, self.setups, sources, strict=True)
        ]
        joined = join_rows(self.lm, rows, self.repair or NoRepair(), self.seed, ids=self.example_ids)
        return jax.block_until_ready(joined.cache)

    def _get_chunk(self, text: str, source: Content | None) -> Chunk:
        if (key := (id(source), text)) not in self._chunks:
            (self._chunks[key],) = prefill_chunks(self.lm, text, prefix=source)
        return self._chunks[key]
