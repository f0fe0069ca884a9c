"""The benchmark case for chunk reuse: the time from stored chunks to a joined and repaired cache."""

from dataclasses import dataclass
from typing import Any

from benchmarks.cases import Calls, build_texts, load_without_eos

# Maps the name of a policy, with its default fields, to the options of `torch_reuse.join_chunks`.
POLICIES: dict[str, dict[str, Any]] = {
    "NoRepair": {},
    "EPIC": {"leading_tokens": 16},
    "CacheBlend": {"share": 0.15, "check_layer": 1},
}
PREFIX_LENGTH = 24


@dataclass(frozen=True)
class JoinCase:
    """The chunks are prefilled before the timed call, which starts from the prefix's string."""

    chunk_count: int
    chunk_length: int
    policy: str | None  # one of POLICIES, or None for a fresh read of the whole text

    def __str__(self) -> str:
        work = f"Join with {self.policy}" if self.policy else "Fresh read"
        return f"{work}, {self.chunk_count} chunks of {self.chunk_length} after {PREFIX_LENGTH}"

    def build_texts(self) -> list[str]:
        return build_texts([PREFIX_LENGTH] + [self.chunk_length] * self.chunk_count)

    def ours(self, name: str, device: str) -> Calls:
        import mti_jax as mti
        from mti_jax.core.padding import round_up_length

        lm, (prefix, *texts) = load_without_eos(name), self.build_texts()

        def read_fresh() -> Any:
            tokens = lm.tokenizer([prefix + "".join(texts)]).input_ids
            return mti.prefill(lm, tokens, capacity=round_up_length(len(tokens[0])))

        if self.policy is None:
            return {"timed": read_fresh}
        chunks, repair = mti.prefill_chunks(lm, texts), getattr(mti, self.policy)()
        return {"timed": lambda: mti.join_chunks(lm, prefix, chunks, repair)}

    def pytorch(self, name: str, device: str) -> Calls:
        from transformers import AutoTokenizer

        from benchmarks import torch_loop, torch_reuse

        model, tokenizer = torch_loop.load(name).to(device), AutoTokenizer.from_pretrained(name)
        prefix, *texts = self.build_texts()
        if self.policy is None:
            text = prefix + "".join(texts)
            return {"timed": lambda: torch_reuse.prefill_chunk(model, tokenizer(text).input_ids)}
        chunks = [torch_reuse.prefill_chunk(model, tokens) for tokens in tokenizer(texts).input_ids]
        options = POLICIES[self.policy]
        return {
            "timed": lambda: torch_reuse.join_chunks(model, [tokenizer(prefix).input_ids, *chunks], **options)
        }
