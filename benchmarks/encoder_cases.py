"""Benchmark cases for models with an encoder, in mti_jax and in PyTorch. Both start from strings."""

import json
import math
import random
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.cases import SIGMA, WORDS

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LAYER, TORCH_BATCH = 3, 32
# The MTI paper's Table 4, without the attack that it doesn't define.
GRID = [
    *(("Gaussian", sigma) for sigma in (1, 3, 5)),
    *(("Zeroing", rate) for rate in (0.5, 0.8)),
    *(("Rotation", degrees) for degrees in (90, 180)),
    ("Permutation", 1),
]


@dataclass(frozen=True)
class Grid:
    sentences: int
    data_dir: Path | None = None

    def __str__(self) -> str:
        origin = "SST-2" if self.data_dir else "synthetic"
        return f"Table 4's {len(GRID)} settings x {self.sentences} {origin} sentences"

    def records(self) -> list[dict[str, Any]]:
        rng = random.Random(0)
        if self.data_dir:
            lines = (self.data_dir / "sst2.jsonl").read_text().splitlines()
            return rng.sample(list(map(json.loads, lines)), self.sentences)
        lengths = (round(rng.triangular(2, 53, 18)) for _ in range(self.sentences))  # about SST-2's
        return [{"sentence": " ".join(rng.choices(WORDS, k=length)), "label": 1} for length in lengths]

    def ours(self, name: str, device: str) -> dict[str, Callable[[], Any]]:
        import mti_jax as mti

        lm, records = mti.load(name), self.records()
        attacks = {
            f"{corruption_name}({value})": mti.Attack(getattr(mti, corruption_name)(value), layers=[LAYER])
            for corruption_name, value in GRID
        }
        return {"timed": lambda: mti.sweep(lm, records, attacks, task="sst2", progress=False)}

    def pytorch(self, name: str, device: str) -> dict[str, Callable[[], Any]]:
        import torch
        from transformers import AutoTokenizer

        from benchmarks import torch_encoders

        model = torch_encoders.load(name, "SequenceClassification").to(device)
        tokenizer, records = AutoTokenizer.from_pretrained(name), self.records()

        def corrupt(corruption_name: str, value: float, keys: Any, token_mask: Any) -> Any:
            if corruption_name == "Gaussian":
                return keys + value * torch.randn_like(keys)
            if corruption_name == "Zeroing":
                return keys * (torch.rand_like(keys[..., :1]) >= value)
            if corruption_name == "Rotation":
                (first_half, second_half), angle = keys.chunk(2, -1), math.radians(value)
                return math.cos(angle) * keys + math.sin(angle) * torch.cat([-second_half, first_half], -1)
            sort_keys = torch.rand_like(keys[..., :1]) + ~token_mask[:, None, :, None]  # padding stays last
            return keys.take_along_dim(sort_keys.argsort(2), 2)

        @torch.inference_mode()
        def run() -> Any:
            encoded = sorted(tokenizer([record["sentence"] for record in records]).input_ids, key=len)
            logits = []
            for start in range(0, len(encoded), TORCH_BATCH):
                batch = tokenizer.pad(
                    {"input_ids": encoded[start : start + TORCH_BATCH]}, return_tensors="pt"
                ).to(device)
                for setting in [None, *GRID]:
                    edit = setting and partial(corrupt, *setting, token_mask=batch.attention_mask.bool())
                    with torch_encoders.hook_projections(model, LAYER, edit) if edit else nullcontext():
                        logits.append(model(**batch).logits)
            return torch.cat(logits).cpu()

        return {"timed": run}


@dataclass(frozen=True)
class Answer:
    """Generation by an encoder-decoder, with noise on the last four keys of one of its caches."""

    batch: int
    tokens: int
    new_tokens: int
    cache: str = "self"

    def __str__(self) -> str:
        return f"Generate {self.new_tokens} from {self.tokens}, batch {self.batch}, {self.cache}"

    def build_texts(self) -> list[str]:
        words = [word for word in WORDS if word not in ("a", "sees")]  # T5 splits those in two
        rng = random.Random(0)
        return [" ".join(rng.choices(words, k=self.tokens - 1)) for _ in range(self.batch)]

    def ours(self, name: str, device: str) -> dict[str, Callable[[], Any]]:
        import mti_jax as mti

        lm, texts = mti.load(name), self.build_texts()
        attack = mti.Attack(
            mti.Gaussian(SIGMA), layers=[lm.n_layers // 2], positions=mti.Last(4), cache=self.cache
        )
        return {"timed": lambda: mti.generate(lm, texts, attack, max_new_tokens=self.new_tokens, eos_ids=[])}

    def pytorch(self, name: str, device: str) -> dict[str, Callable[[], Any]]:
        import torch
        from transformers import AutoTokenizer

        from benchmarks import torch_encoders

        model, tokenizer = (
            torch_encoders.load(name, "Seq2SeqLM").to(device),
            AutoTokenizer.from_pretrained(name),
        )
        layer, texts = model.config.num_decoder_layers // 2, self.build_texts()

        def add_noise(cache: Any, step: int) -> None:
            if step:
                keys = getattr(cache, f"{self.cache}_attention_cache").layers[layer].keys[:, :, -4:]
                keys.add_(torch.randn_like(keys), alpha=SIGMA)

        def run() -> Any:
            sources = tokenizer(texts, return_tensors="pt").input_ids.to(device)
            return tokenizer.batch_decode(
                torch_encoders.generate(model, sources, add_noise, self.new_tokens, prefill_cross_cache=False)
            )

        return {"timed": run}
