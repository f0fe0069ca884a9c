"""Retrieval and conversations in plain PyTorch, with caches that are reused.

Like `torch_loop`, it is the tests' oracle and the benchmarks' baseline, and shares no code with `mti_jax`.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from benchmarks.torch_loop import build_cache_argument

BATCH_SIZE = 8

# Receives the cache, each row's step index, and the mask of the rows that are generating.
Edit = Callable[[DynamicCache, Tensor, Tensor], None]


class ConversationBatch:
    """A batch with one cache. Turns of unequal length leave padding within it, which a mask hides."""

    def __init__(self, model: Any, prefix: list[int], rows: int) -> None:
        self.model, self.cache = model, DynamicCache()
        with torch.inference_mode():
            model(torch.tensor([prefix[:-1]]), **build_cache_argument(self.cache), logits_to_keep=1)
            self.cache.batch_repeat_interleave(rows)
        self.mask = torch.ones(rows, len(prefix) - 1, dtype=torch.long)
        self.pending_tokens, self.steps = (
            [prefix[-1:] for _ in range(rows)],
            torch.zeros(rows, dtype=torch.long),
        )

    def fork(self) -> "ConversationBatch":
        self._prefill_pending_tokens()
        other = copy.copy(self)
        other.cache, other.pending_tokens, other.steps = copy.deepcopy(
            (self.cache, self.pending_tokens, self.steps)
        )
        return other

    @torch.inference_mode()
    def reply(self, rows: Sequence[int], stops: set[int], max_new_tokens: int, edit: Edit) -> list[list[int]]:
        """Return each row's new tokens, including its stop token."""
        self._prefill_pending_tokens()
        replies: list[list[int]] = [[] for _ in self.pending_tokens]
        active_mask = torch.tensor([row in rows for row in range(len(replies))])
        while active_mask.any():
            edit(self.cache, self.steps, active_mask)
            next_tokens = (
                self._run_model(torch.tensor(self.pending_tokens), active_mask[:, None].long())
                .argmax(-1)
                .tolist()
            )
            self.steps = self.steps + active_mask
            for row in active_mask.nonzero()[:, 0].tolist():
                replies[row].append(next_tokens[row])
                self.pending_tokens[row] = [next_tokens[row]]
                active_mask[row] = next_tokens[row] not in stops and len(replies[row]) < max_new_tokens
        return replies

    @torch.inference_mode()
    def _prefill_pending_tokens(self) -> None:
        if width := max(map(len, self.pending_tokens)) - 1:
            tokens = [
                row_tokens[:-1] + [0] * (width + 1 - len(row_tokens)) for row_tokens in self.pending_tokens
            ]
            token_mask = [
                [int(index < len(row_tokens) - 1) for index in range(width)]
                for row_tokens in self.pending_tokens
            ]
            self._run_model(torch.tensor(tokens), torch.tensor(token_mask))
            self.pending_tokens = [row_tokens[-1:] for row_tokens in self.pending_tokens]

    def _run_model(self, tokens: Tensor, token_mask: Tensor) -> Tensor:
        self.mask = torch.cat([self.mask, token_mask], 1)
        positions = (self.mask.cumsum(1) - 1)[:, -tokens.shape[1] :]
        inputs = {"attention_mask": self.mask, "position_ids": positions}
        return self.model(tokens, **build_cache_argument(self.cache), logits_to_keep=1, **inputs).logits[
            :, -1
        ]


def _batch_by_length(
    tokenizer: Any, *texts: Sequence[str], **options: Any
) -> Iterator[tuple[list[int], Any]]:
    order = sorted(range(len(texts[0])), key=lambda index: sum(len(column[index]) for column in texts))
    for start in range(0, len(order), BATCH_SIZE):
        selected_indices = order[start : start + BATCH_SIZE]
        columns = ([column[index] for index in selected_indices] for column in texts)
        yield selected_indices, tokenizer(*columns, padding=True, return_tensors="pt", **options)


@torch.inference_mode()
def compute_embeddings(model: Any, tokenizer: Any, texts: Sequence[str]) -> Tensor:
    vectors = torch.zeros(len(texts), model.config.hidden_size)
    for selected_indices, batch in _batch_by_length(tokenizer, texts, truncation=True, max_length=256):
        vectors[selected_indices] = (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(
            1
        )
    return torch.nn.functional.normalize(vectors)


@torch.inference_mode()
def compute_entailment(model: Any, tokenizer: Any, pairs: Sequence[tuple[str, str]]) -> Tensor:
    probabilities = torch.zeros(len(pairs))
    for selected_indices, batch in _batch_by_length(
        tokenizer, *zip(*pairs, strict=True), truncation="only_first"
    ):
        probabilities[selected_indices] = model(**batch).logits.softmax(-1)[
            :, model.config.label2id["entailment"]
        ]
    return probabilities


@torch.inference_mode()
def generate_answers(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[str],
    passages_end: Sequence[int],
    changes: Sequence[Callable[[Tensor], Tensor] | None],
    layer: int,
    max_new_tokens: int,
) -> list[list[str]]:
    """Return an encoder-decoder's answers under each of `changes`, applied to the passage keys at every step.

    The passage consists of the tokens within each prompt's first `passages_end` characters.
    """
    answers_by_setting = [[""] * len(prompts) for _ in changes]
    for selected_indices, batch in _batch_by_length(tokenizer, prompts, return_offsets_mapping=True):
        ends, start = (
            batch.offset_mapping[..., 1],
            torch.full((len(selected_indices), 1), model.config.decoder_start_token_id),
        )
        passage_mask = (ends > 0) & (
            ends <= torch.tensor([passages_end[index] for index in selected_indices])[:, None]
        )
        encoder_inputs = {"attention_mask": batch.attention_mask}
        encoder_inputs["encoder_outputs"] = model.get_encoder()(batch.input_ids, **encoder_inputs)
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        model(
            decoder_input_ids=start, **build_cache_argument(cache), **encoder_inputs
        )  # fills the cross-attention cache
        attacked = cache.cross_attention_cache.layers[layer]
        clean = attacked.keys
        for setting_answers, change in zip(answers_by_setting, changes, strict=True):
            cache.self_attention_cache, attacked.keys = DynamicCache(), clean
            tokens, ended = [start], torch.zeros_like(start, dtype=torch.bool)
            while len(tokens) <= max_new_tokens and not ended.all():
                if change:
                    attacked.keys = torch.where(
                        passage_mask[:, None, :, None], change(attacked.keys), attacked.keys
                    )
                token = model(
                    decoder_input_ids=tokens[-1], **build_cache_argument(cache), **encoder_inputs
                ).logits.argmax(-1)
                tokens.append(token.masked_fill(ended, tokenizer.pad_token_id))
                ended |= token == model.config.eos_token_id
            texts = tokenizer.batch_decode(
                torch.cat(tokens, 1), skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            for index, text in zip(selected_indices, texts, strict=True):
                setting_answers[index] = text.strip()
    return answers_by_setting
