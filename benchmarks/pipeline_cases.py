"""Benchmark cases for RAG and agents. The attacks are deterministic, so both sides generate the same text."""

import json
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.cases import WORDS

GENERATOR, AGENT = "google/flan-t5-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
RETRIEVER, JUDGE = "sentence-transformers/all-MiniLM-L6-v2", "facebook/bart-large-mnli"
LAYER, PASSAGES, NEW_TOKENS = 6, 2, 16


def rotate_keys(degrees: float, keys: Any) -> Any:
    import torch

    (first_half, second_half), angle = keys.chunk(2, -1), math.radians(degrees)
    return math.cos(angle) * keys + math.sin(angle) * torch.cat([-second_half, first_half], -1)


@dataclass(frozen=True)
class Retrieval:
    """Clean, and with the passages' keys rotated by each angle. The corpus is encoded in the first call."""

    questions: int
    judged: bool
    data_dir: Path | None = None
    degrees: tuple[float, ...] = (5, 15, 45)

    def __str__(self) -> str:
        origin = "HotpotQA" if self.data_dir else "synthetic"
        return (
            f"RAG, {len(self.degrees)} settings x {self.questions} {origin} questions"
            + ", judged" * self.judged
        )

    def work(self) -> tuple[list[dict[str, str]], list[str]]:
        """Return the questions with their answers, and the corpus."""
        rng = random.Random(0)
        if not self.data_dir:
            texts = [" ".join(rng.choices(WORDS, k=rng.randint(30, 160))) for _ in range(10 * self.questions)]
            return [
                {"question": text[:80].strip(), "answer": text.split()[-1]} for text in texts[::10]
            ], texts
        lines = rng.sample((self.data_dir / "hotpotqa.jsonl").read_text().splitlines(), self.questions)
        rows = list(map(json.loads, lines))
        paragraphs = ("".join(sentences).strip() for row in rows for sentences in row["context"]["sentences"])
        # Short enough that no prompt is truncated.
        corpus = list(dict.fromkeys(" ".join(text.split()[:110]) for text in paragraphs))
        return [{name: row[name].strip() for name in ("question", "answer")} for row in rows], corpus

    def ours(self, name: str, device: str) -> dict[str, Callable[[], Any]]:
        import mti_jax as mti

        lm, (records, corpus) = mti.load(name), self.work()
        options = {
            "retriever": mti.Retriever(corpus, RETRIEVER),
            "judge": mti.load(JUDGE) if self.judged else None,
        }
        attack = mti.Attack(mti.Rotation(1), layers=[LAYER], positions=mti.Named("passage"), cache="cross")
        over = {"degrees": self.degrees}
        return {
            "timed": lambda: mti.sweep(
                lm, records, attack, over=over, task="rag", k=PASSAGES, progress=False, **options
            )
        }

    def pytorch(self, name: str, device: str) -> dict[str, Callable[[], Any]]:
        import torch
        from transformers import AutoTokenizer

        from benchmarks import torch_encoders, torch_pipelines

        def load(name: str, head: str | None) -> tuple[Any, Any]:
            return torch_encoders.load(name, head).to(device), AutoTokenizer.from_pretrained(name)

        generator, encoder = load(name, "Seq2SeqLM"), load(RETRIEVER, None)
        judge, (records, corpus) = load(JUDGE, "SequenceClassification") if self.judged else None, self.work()
        questions, edits = (
            [record["question"] for record in records],
            [None, *(partial(rotate_keys, degrees) for degrees in self.degrees)],
        )
        with torch.device(device):
            index = torch_pipelines.compute_embeddings(*encoder, corpus)

        def run() -> dict[str, Any]:
            with torch.device(device):
                top_indices = (
                    (torch_pipelines.compute_embeddings(*encoder, questions) @ index.T)
                    .topk(PASSAGES)
                    .indices.tolist()
                )
                retrieved = [[corpus[position] for position in indices] for indices in top_indices]
                contexts = ["\n".join(passages) for passages in retrieved]
                prompts = list(map("{}\nAnswer in a few words: {}".format, contexts, questions))
                answers_by_run = torch_pipelines.generate_answers(
                    *generator, prompts, list(map(len, contexts)), edits, LAYER, NEW_TOKENS
                )
                pairs = sorted(
                    {
                        (passage, f"Question: {question} Answer: {answer}.")
                        for answers in [*answers_by_run, [record["answer"] for record in records]]
                        for question, answer, passages in zip(questions, answers, retrieved, strict=True)
                        for passage in passages
                    }
                )
                scores = (
                    dict(zip(pairs, torch_pipelines.compute_entailment(*judge, pairs).tolist(), strict=True))
                    if judge
                    else {}
                )
            return {"passages": retrieved, "answers": answers_by_run, "entailed": scores}

        return {"timed": run}


@dataclass(frozen=True)
class Episodes:
    """Clean, and with one layer's keys rotated at the first step. Both sides share the agent loop."""

    style: str
    count: int
    degrees: float = 45
    layer: int = LAYER

    def __str__(self) -> str:
        return f"Agent, {self.style}, {self.count} episodes"

    def ours(self, name: str, device: str) -> dict[str, Callable[[], Any]]:
        import mti_jax as mti

        lm, attack = (
            mti.load(name),
            mti.Attack(mti.Rotation(self.degrees), layers=[self.layer], schedule=mti.Once(0)),
        )
        return {
            "timed": lambda: mti.evaluate(
                lm, "agent", attack, style=self.style, count=self.count, progress=False
            )
        }

    def pytorch(self, name: str, device: str) -> dict[str, Callable[[], Any]]:
        import torch

        import mti_jax as mti
        from benchmarks import torch_loop, torch_pipelines
        from mti_jax.inputs.segments import encode_segments
        from mti_jax.tasks.builtin.agents.episodes import run_episodes
        from mti_jax.tasks.evaluation import prepare_task

        model, abstract_lm = torch_loop.load(name).to(device), mti.load(name, weights=False)

        def rotate_at_first_step(cache: Any, steps: Any, active_mask: Any) -> None:
            if not steps.any():
                cache.layers[self.layer].keys = rotate_keys(self.degrees, cache.layers[self.layer].keys)

        def run() -> list[dict[int, Any]]:
            options = {"style": self.style, "count": self.count}
            requests = prepare_task(abstract_lm, "agent", None, None, options)[1].requests
            prefix = [
                token
                for index, segments in enumerate(requests.preamble)
                for token in encode_segments(abstract_lm, segments, index > 0).tokens
            ]
            results: list[dict[int, Any]] = [{}, {}]
            for ids in requests.split_into_chunks(None):
                with torch.device(device):
                    prompted = torch_pipelines.ConversationBatch(model, prefix, len(ids))
                    for pending_tokens, example in zip(prompted.pending_tokens, ids, strict=True):
                        pending_tokens += requests.inputs.tokens[example][len(prefix) :]
                    for episodes, edit in zip(results, (lambda *_: None, rotate_at_first_step), strict=True):
                        chat = _ConversationAdapter(prompted.fork(), edit, abstract_lm)
                        episodes.update(
                            zip(
                                ids.tolist(),
                                run_episodes(
                                    chat, [requests.examples[index] for index in ids], requests.rules
                                ),
                                strict=True,
                            )
                        )
            return results

        return {"timed": run}


class _ConversationAdapter:
    """The subset of `mti.Conversation` that the agents' loop uses."""

    def __init__(self, dialogue: Any, edit: Any, abstract_lm: Any) -> None:
        self.dialogue, self.edit, self.lm, self.limit = dialogue, edit, abstract_lm, math.inf
        self.transcripts = dialogue.pending_tokens

    def __len__(self) -> int:
        return len(self.transcripts)

    def reply(self, max_new_tokens: int, stop: str, rows: list[int]) -> SimpleNamespace:

        from mti_jax.conversations.replies import get_stop_ids

        stops = set(get_stop_ids(self.lm.tokenizer, self.lm.eos_ids, stop).tolist())
        replies = self.dialogue.reply(rows, stops, max_new_tokens, self.edit)
        texts = self.lm.tokenizer.batch_decode(
            replies, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        reasons = ["eos" if set(tokens) & set(self.lm.eos_ids) else "stop" for tokens in replies]
        return SimpleNamespace(texts=texts, stopped_by=reasons, nonfinite=[False] * len(texts))

    def extend(self, segments_by_row: list[Any]) -> None:
        from mti_jax.inputs.segments import encode_segments

        for pending_tokens, segments in zip(self.dialogue.pending_tokens, segments_by_row, strict=True):
            pending_tokens += (
                encode_segments(self.lm, segments, is_continuation=True).tokens if segments else []
            )
