"""Rank a corpus's passages for a query, by BM25 or by a dense encoder."""

import hashlib
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from uuid import uuid4

import jax
import numpy as np
from jaxtyping import Float

from mti_jax.api.classification import compute_mean_states
from mti_jax.core.digests import compute_json_digest
from mti_jax.core.library_digest import compute_library_digest
from mti_jax.core.spec import validate_number
from mti_jax.engine.plan import Interventions, Plan
from mti_jax.engine.release import guard_memory
from mti_jax.inputs.examples import Examples
from mti_jax.inputs.segments import encode_truncated_pair
from mti_jax.inputs.tokenization import check_model, check_unicode, normalize_examples
from mti_jax.metrics.words import normalize_text, split_search_terms
from mti_jax.tasks.datasets import loading
from mti_jax.tasks.resources import AuxiliaryModel
from mti_models.errors import MTIError, get_first_line
from mti_models.language_model import LanguageModel

BM25 = "bm25"
_MAX_DENSE_TOKENS = 256  # the usual training length of sentence encoders

Embeddings = Float[np.ndarray, "passages hidden"]
_embedding_cache: dict[str, Embeddings] = {}  # the most recently encoded corpus, by its digest


class Retriever:
    """A searchable corpus, which is indexed at the first search.

    Args:
        passages: A list of strings, or a file or `Dataset` with a "text" column and optionally "title".
        encoder: "bm25", or a sentence encoder, by name or loaded. A sentence encoder ranks passages by the
            cosine similarity of mean hidden states.
        folder: The directory in which a dense index is cached for later processes.

    Raises:
        MTIError: If `passages` can't be read, or `encoder` is not an encoder model.
    """

    def __init__(
        self, passages: loading.Data, encoder: Any = BM25, *, folder: str | os.PathLike | None = None
    ) -> None:
        self.passages: list[str] = list(
            dict.fromkeys(
                record["text"] for record in loading.read_records(loading.PASSAGE_DATASET, passages)
            )
        )
        self.encoder = (
            None if isinstance(encoder, str) and encoder == BM25 else AuxiliaryModel("encoder", encoder)
        )
        self.folder = None if folder is None else Path(folder).expanduser()
        if self.encoder:
            check_model(self.encoder.abstract_lm, "dense retrieval", "encoder", head=None)

    def __repr__(self) -> str:
        name = self.encoder.abstract_lm.name if self.encoder else BM25
        return f"Retriever({len(self.passages)} passages, {name!r})"

    @guard_memory('use fewer queries, a smaller corpus or encoder="bm25"')
    def search(
        self, queries: str | Sequence[str], k: int = 3, attack: Interventions = None, *, seed: int = 0
    ) -> list[list[str]]:
        """Retrieve the `k` highest-scoring passages for each query.

        Args:
            queries: One query or several.
            k: The maximum number of passages per query.
            attack: Applied within a dense encoder while it encodes the queries.
            seed: The seed of `attack`.

        Returns:
            A list of passages per query, in descending order of score. BM25 omits passages that share no
            term with the query. The list is empty if the query's embedding isn't finite.

        Raises:
            MTIError: If a query is not a string, `k` is below 1, or `attack` is combined with BM25.
        """
        texts = normalize_examples(queries, "query")
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                raise MTIError(f"queries[{index}]={text!r:.60} is not allowed; use a string")
            check_unicode(f"query {index}", text)
        k, ids = validate_number("k", k, int, low=1), np.arange(len(texts))
        return self.ranked(texts, ids, k, [self.build_plan(texts, ids, attack, seed)])[0]

    def build_plan(self, queries: Sequence[str], ids: Any, attack: Interventions, seed: int) -> Plan:
        if not attack:
            return Plan(())
        if not self.encoder:
            raise MTIError("attack is not allowed, since BM25 has no keys; use a dense retriever")
        bounds = self._tokenize_texts(queries, ids).get_encoder_bounds()
        return Plan.build_validated(self.encoder.abstract_lm, attack, None, seed, bounds)

    def ranked(
        self, queries: Sequence[str], ids: Any, k: int, plans: Sequence[Plan]
    ) -> list[list[list[str]]]:
        """Return the top `k` passages by plan and query. `ids` select the queries' random streams."""
        if not self.encoder:
            query_scores = map(self._compute_bm25_scores, _tokenize_for_bm25(queries))
            return [[self._select_top_k(scores, k) for scores in query_scores]] * len(plans)
        return [
            [self._select_top_k(self._passage_embeddings @ query, k) for query in query_embeddings]
            for query_embeddings in self._embed_texts(queries, ids, plans)
        ]

    def _select_top_k(self, scores: Float[np.ndarray, "passages"], k: int) -> list[str]:
        """Select the top `k` passages whose score isn't NaN. The lower index wins a tie."""
        indices = np.argsort(-scores, kind="stable")[:k]
        return [self.passages[index] for index in indices if not np.isnan(scores[index])]

    def _compute_bm25_scores(self, terms: list[str]) -> Float[np.ndarray, "passages"]:
        scores = self._bm25_index.get_scores_from_ids(self._bm25_index.get_tokens_ids(terms))
        return np.where(scores > 0, scores, np.nan)

    @cached_property
    def _bm25_index(self) -> Any:
        import bm25s

        if not any(passage_terms := _tokenize_for_bm25(self.passages)):
            raise MTIError("passages has only stop words and punctuation; BM25 needs a term to index")
        index = bm25s.BM25()
        index.index(passage_terms, show_progress=False)
        return index

    def _tokenize_texts(self, texts: Sequence[str], ids: Any) -> Examples:
        assert self.encoder is not None
        max_length = min(_MAX_DENSE_TOKENS, self.encoder.max_input_tokens)
        return Examples.from_tokens(
            [encode_truncated_pair(self.encoder.abstract_lm, [text], max_length)[0] for text in texts],
            ids=ids,
        )

    def _embed_texts(
        self, texts: Sequence[str], ids: Any, plans: Sequence[Plan]
    ) -> Float[np.ndarray, "plans texts hidden"]:
        """Return the mean hidden states, normalized to unit length."""
        assert self.encoder is not None
        states = compute_mean_states(self.encoder.lm, self._tokenize_texts(texts, ids), plans, None)
        with np.errstate(all="ignore"):
            return states / np.linalg.norm(states, axis=-1, keepdims=True)

    @cached_property
    def _passage_embeddings(self) -> Embeddings:
        """The dense index, from the in-memory cache, the disk cache or the encoder."""
        assert self.encoder is not None
        digest = _compute_index_digest(self.encoder.lm, self.passages)
        path = self.folder and self.folder / f"{digest}.npy"
        embeddings = _embedding_cache.get(digest)
        if embeddings is None and path and path.exists():
            embeddings = _load_embeddings(path)
        if embeddings is None:
            embeddings = self._embed_texts(self.passages, None, [Plan(())])[0]
        _embedding_cache.clear()
        _embedding_cache[digest] = embeddings
        if path and not path.exists():
            _save_embeddings(path, embeddings)
        return embeddings


def _tokenize_for_bm25(texts: Sequence[str]) -> list[list[str]]:
    from bm25s.stopwords import STOPWORDS_EN

    stop_words = set(STOPWORDS_EN)
    return [
        [term for term in split_search_terms(normalize_text(text)) if term not in stop_words]
        for text in texts
    ]


def _compute_index_digest(lm: LanguageModel, passages: list[str]) -> str:
    inputs = [compute_library_digest(), repr(lm.config), lm.tokenizer.get_vocab(), passages]
    digest = hashlib.sha256(compute_json_digest(inputs).encode())
    for weight in jax.tree.leaves(lm.model):
        digest.update(np.asarray(weight).tobytes())
    return digest.hexdigest()


def _load_embeddings(path: Path) -> Embeddings:
    try:
        return np.load(path)
    except (OSError, ValueError, EOFError) as error:
        raise MTIError(
            f"the index {path} is damaged ({get_first_line(error)}); delete it to encode the corpus again"
        ) from error


def _save_embeddings(path: Path, embeddings: Embeddings) -> None:
    temporary_path = path.with_suffix(f".{uuid4().hex}.npy")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(temporary_path, embeddings)
        temporary_path.replace(path)
    except OSError as error:
        raise MTIError(f"can't write the dense index to {path.parent}: {get_first_line(error)}") from error
