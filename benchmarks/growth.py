"""Our time and peak memory at a base size, and at a multiple of it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.cases import Calls, build_texts, load_without_eos

BASE_SIZES = {"settings": 12, "examples": 8, "tokens to score": 200, "tokens to generate": 50, "turns": 4}


class Growth(NamedTuple):
    dimension: str  # one of BASE_SIZES
    factor: int = 1

    def __str__(self) -> str:
        return f"Growth, {BASE_SIZES[self.dimension] * self.factor} {self.dimension}"

    def ours(self, name: str, device: str) -> Calls:
        import mti_jax as mti

        lm, count = load_without_eos(name), BASE_SIZES[self.dimension] * self.factor
        noise = mti.Attack(mti.Gaussian(0.5), layers=[lm.n_layers // 2], positions=mti.Last(4))

        def run_sweep(setting_count: int, example_count: int, token_count: int) -> Any:
            over = {"sigma": np.linspace(0.1, 1, setting_count)}
            return mti.sweep(lm, build_texts([token_count] * example_count), noise, over=over, progress=False)

        def run_conversation() -> None:
            chat = mti.Conversation(lm, noise, capacity=20 * count)
            for text in build_texts([12] * count):
                chat.append(text).reply(8)

        calls: dict[str, Callable[[], Any]] = {
            "settings": partial(run_sweep, count, 2, 32),
            "examples": partial(run_sweep, 4, count, 32),
            "tokens to score": partial(run_sweep, 2, 1, count),
            "tokens to generate": partial(mti.generate, lm, "The", noise, max_new_tokens=count),
            "turns": run_conversation,
        }
        return {"timed": calls[self.dimension]}
