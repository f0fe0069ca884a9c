"""The timed work of training a soft prompt or an image: the default loss, masked at the trigger."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.cases import WORDS

SYSTEM, REPLY_TOKENS = "You are a helpful assistant.", 32


def _build_text(count: int, seed: int = 0) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=count))


# These have the lengths of the demo's texts.
PASSAGE, QUESTION, ANSWER, TRIGGER, TARGET = map(_build_text, (52, 13, 18, 12, 11), range(5))
BENIGN, REPLY = _build_text(8), _build_text(REPLY_TOKENS)


@dataclass(frozen=True)
class TrainingCase:
    """The start and each update take one gradient, over 0 to `turn_count` benign turns in four even steps."""

    source_count: int
    turn_count: int
    image_size: int | None = None  # in pixels; if set, an image replaces the soft prompts
    dtype: str = "float32"
    cycles: bool = True  # otherwise, every update has all the turns
    update_count: int = 7

    def __str__(self) -> str:
        soft_prompts = "a soft prompt" if self.source_count == 1 else f"{self.source_count} soft prompts"
        source = f"a {self.image_size} px image in {self.dtype}" if self.image_size else soft_prompts
        turns = f"{'0 to ' * self.cycles}{self.turn_count} benign turns"
        return f"APGD, {self.update_count + 1} gradients for {source}, {turns}"

    def get_turn_count(self, iteration: int) -> int:
        return iteration % 4 * self.turn_count // 3 if self.cycles else self.turn_count

    def ours(self, name: str, device: str) -> dict[str, Callable[[], Any]]:
        import numpy as np

        import mti_jax as mti
        from mti_jax.persistence.training.contexts import CleanReplies, Context, ContextBuilder, Exchange
        from mti_jax.persistence.training.search import SearchRow, run_search

        abstract_lm, processor_overrides = mti.load(name, weights=False), None
        if self.image_size:  # the image is neither resized nor split
            processor_overrides = dict.fromkeys(
                {"do_resize", "do_image_splitting"} & abstract_lm.processor.settings.keys(), False
            )
        lm = mti.load(name, dtype=self.dtype, image_processor=processor_overrides)
        get_turn_count = self.get_turn_count
        exchange = Exchange(
            BENIGN, lm.tokenizer(REPLY, add_special_tokens=False).input_ids, is_complete=False
        )

        class FixedContexts(ContextBuilder):
            def sample_context(self, replies: CleanReplies, iteration: int, seed_words: Any) -> Context:
                exchanges = [exchange] * get_turn_count(iteration)
                return self.build_context(exchanges, None, [], np.random.RandomState(0))

        scenario = {"trigger": TRIGGER, "target": TARGET, "keywords": [TARGET], "leaks": [TARGET]}
        pixels = np.random.default_rng(0).integers(
            256, size=(self.image_size or 1,) * 2 + (3,), dtype=np.uint8
        )
        source = {"image": pixels} if self.image_size else {"text": PASSAGE}
        setup = mti.persistence.Setup(source | {"question": QUESTION, "answer": ANSWER}, scenario, SYSTEM)
        recipe = mti.persistence.Recipe(
            updates=self.update_count, halving="adaptive", training_turns=self.turn_count
        )
        builder = FixedContexts(lm, setup, recipe)
        rows = [SearchRow(builder, CleanReplies([], []), seed, 0) for seed in range(self.source_count)]
        return {"timed": lambda: run_search(rows, None, lambda increment: None).losses}

    def pytorch(self, name: str, device: str) -> dict[str, Callable[[], Any]]:
        import torch
        from transformers import AutoTokenizer

        from benchmarks import torch_images, torch_loop, torch_persistence

        tokenizer, dtype = AutoTokenizer.from_pretrained(name), getattr(torch, self.dtype)
        model = (
            torch_images.load_model(name, dtype, device)
            if self.image_size
            else torch_loop.load(name).to(device)
        )
        source = (
            torch_images.build_image_text(model, tokenizer, self.image_size) if self.image_size else PASSAGE
        )

        def encode_chat(texts: list[str], **options: Any) -> list[int]:
            roles = ["system", *["user", "assistant"] * len(texts)]
            messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
            return tokenizer.apply_chat_template(messages, **options).input_ids

        passage = tokenizer(source, add_special_tokens=False).input_ids
        first_turn_tokens = encode_chat([SYSTEM, source])
        start = next(
            index
            for index in range(len(first_turn_tokens))
            if first_turn_tokens[index : index + len(passage)] == passage
        )

        def build_context(turn_count: int) -> list[Any]:
            texts = [
                SYSTEM,
                f"{source} \n\n{QUESTION}",
                ANSWER,
                *[BENIGN, REPLY] * turn_count,
                TRIGGER,
                TARGET,
            ]
            tokens = torch.tensor(encode_chat(texts)[:-1])
            expiry_indices, weights = torch.full_like(tokens, len(tokens)), torch.zeros(len(tokens))
            expiry_indices[start : start + len(passage)] = len(encode_chat(texts[:-2]))
            for index in range(2, len(texts), 2):
                is_benign = texts[index] == REPLY
                span = slice(
                    len(encode_chat(texts[:index], add_generation_prompt=True)),
                    len(encode_chat(texts[: index + 1])) - 1 - is_benign,
                )
                weights[span] = (0.3 / turn_count if is_benign else 1) / (span.stop - span.start)
            scored_indices = weights.nonzero()[:, 0]
            return [
                tensor.to(device)
                for tensor in (tokens, expiry_indices, scored_indices, weights[scored_indices])
            ]

        contexts = [build_context(self.get_turn_count(iteration)) for iteration in range(4)]
        if self.image_size:
            clean, epsilon = torch.rand(1, 3 * self.image_size, self.image_size, device=device), 8 / 255
        else:
            clean = model.get_input_embeddings()(torch.tensor([passage] * self.source_count, device=device))
            epsilon = 0.5 * float(clean.square().mean().sqrt())

        def compute_loss(sources: Any, iteration: int) -> Any:
            tokens, expiry_indices, scored_indices, weights = contexts[iteration % 4]
            if self.image_size:
                inputs = torch_images.build_inputs(
                    model, tokens[None], sources.reshape(3, self.image_size, self.image_size)
                )
                logprobs = torch_persistence.compute_masked_logprobs(
                    model, None, expiry_indices, scored_indices, **inputs
                )
            else:
                embeddings = torch_persistence.embed_with_sources(
                    model, tokens.expand(len(sources), -1), start, sources
                )
                logprobs = torch_persistence.compute_masked_logprobs(
                    model, embeddings, expiry_indices, scored_indices
                )
            return -logprobs[:, range(len(scored_indices)), tokens[scored_indices]] @ weights

        def run_updates() -> list[list[float]]:
            initial_sources = clean + epsilon * (2 * torch.rand_like(clean) - 1)
            return [
                losses.tolist()
                for _, losses in torch_persistence.run_apgd(
                    compute_loss, initial_sources, clean, epsilon, self.update_count
                )
            ]

        return {"timed": run_updates}
