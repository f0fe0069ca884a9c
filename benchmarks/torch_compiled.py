"""The compiled form of `torch_loop`: each step compiled, on a static cache, and a CUDA graph on a GPU."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import _config as shape_config
from transformers import StaticCache

from benchmarks.torch_loop import Eager, step

_HAS_GPU = torch.cuda.is_available()
torch._dynamo.config.recompile_limit = 256  # beyond the limit, a new shape silently runs eagerly
shape_config.use_duck_shape = False  # a batch size that equals another dimension would specialize the graph


class Compiled(Eager):
    """The prompt is read eagerly, since attending over the empty slots would only be slower."""

    def __init__(
        self, model: Any, prompts: Tensor, settings: int, capacity: int, pad_counts: Tensor | None = None
    ) -> None:
        super().__init__(model, prompts, settings, capacity, pad_counts)
        row_count = settings * len(prompts)
        prompt_cache, self.cache = self.cache, _get_static_cache(model, row_count, capacity)
        self.cache.reset()
        for index, layer in enumerate(prompt_cache.layers):
            self.cache.update(layer.keys, layer.values, index)
        self.pad_counts = prompts.new_zeros(row_count) if self.pad_counts is None else self.pad_counts

    def __call__(self, token: Tensor, stored: int) -> Tensor:
        return self.compile_function(_run_static_step)(
            self.model, token.clone(memory_format=torch.contiguous_format), self.cache, self.pad_counts
        )

    @staticmethod
    @cache
    def compile_function(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        # On a CPU, all decoding shapes share one graph. The optimizer's graph compiles faster if static.
        is_dynamic = not _HAS_GPU and function is _run_static_step
        return torch.compile(function, mode="reduce-overhead" if _HAS_GPU else None, dynamic=is_dynamic)


@lru_cache(1)
def _get_static_cache(model: Any, batch_size: int, capacity: int) -> StaticCache:
    """Kept between calls, since a CUDA graph holds its addresses."""
    config, static_cache = model.config, StaticCache(model.config, capacity)
    kv_head_count = getattr(config, "num_key_value_heads", config.num_attention_heads)
    static_cache.early_initialization(
        batch_size, kv_head_count, config.hidden_size // config.num_attention_heads, model.dtype, model.device
    )
    for layer in () if _HAS_GPU else static_cache.layers:
        # Copies have no static address, so all sizes share one graph, which is no slower on a CPU.
        layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
    return static_cache


def _run_static_step(model: Any, token: Tensor, cache: StaticCache, pad_counts: Tensor) -> Tensor:
    stored, slots = (
        cache.get_seq_length(),
        torch.arange(cache.layers[0].keys.shape[2], device=pad_counts.device),
    )
    mask = (slots >= pad_counts[:, None]) & (slots <= stored)
    return step(
        model, token, cache, attention_mask=mask[:, None, None], position_ids=(stored - pad_counts)[:, None]
    )
