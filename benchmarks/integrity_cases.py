"""The benchmark case for `verify_cache`, beside the prefill that computes the same cache again."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.cases import Calls, load_without_eos

_VERIFY_COUNT = 20  # so the goal of 5% holds if this row is faster than its prefill


@dataclass(frozen=True)
class CacheWork:
    """The form "ours" works on our `Cache`, and the form "pytorch" on a transformers cache."""

    action: str  # "Verify" or "Prefill"
    token_count: int

    def __str__(self) -> str:
        repeats = f", {_VERIFY_COUNT} times" if self.action == "Verify" else ""
        return f"{self.action} a sealed cache of {self.token_count} tokens{repeats}"

    @property
    def tokens(self) -> list[list[int]]:
        return [list(range(self.token_count))]

    def ours(self, name: str, device: str) -> Calls:
        import jax

        import mti_jax as mti

        prefill = partial(mti.prefill, load_without_eos(name), self.tokens, capacity=self.token_count)
        return self._build_calls(lambda: jax.block_until_ready(prefill()), name)

    def pytorch(self, name: str, device: str) -> Calls:
        import torch

        from benchmarks import torch_cases, torch_loop

        model, _ = torch_cases.load_model(name, "float32", device)
        tokens = torch.tensor(self.tokens, device=device)
        return self._build_calls(torch.no_grad()(lambda: torch_loop.prefill(model, tokens)), name)

    def _build_calls(self, prefill: Any, name: str) -> Calls:
        import mti_jax as mti

        if self.action == "Prefill":
            return {"timed": prefill}
        cache, options = prefill(), {"key": bytes(32), "tokens": self.tokens, "model_id": name}
        verify = partial(mti.verify_cache, cache, mti.seal_cache(cache, **options), **options)
        assert verify() == []
        return {"timed": lambda: [verify() for _ in range(_VERIFY_COUNT)]}


INTEGRITY_CASES = [CacheWork(action, count) for count in (19, 131, 997) for action in ("Prefill", "Verify")]
