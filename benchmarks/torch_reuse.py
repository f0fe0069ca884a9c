"""Chunk reuse in plain PyTorch, as a benchmark baseline and as the oracle of the tests.

It serves Llama-style models with default RoPE, and calls transformers' own decoder layers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from benchmarks.torch_loop import build_cache_argument


class TorchChunk(NamedTuple):
    tokens: list[int]
    start: int
    keys: torch.Tensor  # (layers, kv_heads, tokens, dim)
    values: torch.Tensor


class ScatteredCache:
    """The cache that a decoder layer updates: it overwrites the entries at `ordinals`."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        self.keys, self.values, self.ordinals = keys, values, torch.arange(0)

    def update(self, keys: torch.Tensor, values: torch.Tensor, index: int, *_: Any, **__: Any) -> tuple:
        self.keys[index][:, self.ordinals], self.values[index][:, self.ordinals] = keys[0], values[0]
        return self.keys[index][None], self.values[index][None]


@torch.inference_mode()
def prefill_chunk(model: Any, tokens: list[int], prefix: Sequence[int] = ()) -> TorchChunk:
    input_ids = torch.tensor([[*prefix, *tokens]], device=model.device)
    layers = model.model(input_ids, use_cache=True).past_key_values.layers
    keys, values = (torch.cat([getattr(layer, name) for layer in layers]) for name in ("keys", "values"))
    return TorchChunk(tokens, len(prefix), keys[:, :, len(prefix) :], values[:, :, len(prefix) :])


@torch.inference_mode()
def join_chunks(
    model: Any,
    parts: Sequence[TorchChunk | list[int]],
    leading_tokens: int = 0,
    share: float = 0,
    check_layer: int = 1,
) -> ScatteredCache:
    """Repair each chunk's `leading_tokens` (EPIC), or the `share` that deviates most (CacheBlend).

    The result's `ordinals` are those of the repaired tokens and of the parts that are lists of ids.
    """
    decoder = model.model
    cache, tokens, offsets = _concatenate_parts(decoder, parts)
    ordinals = torch.arange(len(tokens), device=tokens.device)
    cache.ordinals = ordinals if share else ordinals[offsets < leading_tokens]
    hidden = decoder.embed_tokens(tokens[cache.ordinals])[None]
    if not len(cache.ordinals):
        return cache
    for index, layer in enumerate(decoder.layers):
        if share and index == check_layer:
            keys = layer.self_attn.k_proj(layer.input_layernorm(hidden))
            keys = _rotate(decoder, keys.unflatten(-1, (-1, cache.keys.shape[-1])).transpose(1, 2), ordinals)
            deviations = (keys[0].float() - cache.keys[index].float()).square().sum((0, 2))
            reused = ordinals[offsets >= 0]
            top = deviations[reused].topk(max(1, int(share * len(reused)))).indices
            cache.ordinals = torch.cat([reused[top], ordinals[offsets < 0]]).sort().values
            hidden = hidden[:, cache.ordinals]
        if index == 0 or (share and index == check_layer):
            is_masked = ordinals > cache.ordinals[:, None]
            mask = hidden.new_zeros(is_masked.shape).masked_fill(is_masked, -torch.inf)[None, None]
            rope_table = decoder.rotary_emb(hidden, cache.ordinals[None])
        hidden = layer(
            hidden, attention_mask=mask, position_embeddings=rope_table, **build_cache_argument(cache)
        )
    return cache


def _concatenate_parts(
    decoder: Any, parts: Sequence[Any]
) -> tuple[ScatteredCache, torch.Tensor, torch.Tensor]:
    """Return the moved entries, the tokens, and each offset in its chunk (-1 outside the chunks)."""
    template = next(part.keys for part in parts if isinstance(part, TorchChunk))
    keys, values, tokens, offsets = [], [], [], []
    for part in parts:
        if isinstance(part, TorchChunk):
            keys.append(_rotate(decoder, part.keys, torch.tensor([len(tokens) - part.start])))
            values.append(part.values)
            tokens += part.tokens
            offsets += range(len(part.tokens))
        else:
            keys.append(template.new_zeros(*template.shape[:2], len(part), template.shape[3]))
            values.append(keys[-1])
            tokens += part
            offsets += [-1] * len(part)
    cache = ScatteredCache(torch.cat(keys, 2), torch.cat(values, 2))
    return cache, *torch.tensor([tokens, offsets], device=template.device)


def _rotate(decoder: Any, keys: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    rope_table = decoder.rotary_emb(keys, positions[None].to(keys.device))
    return apply_rotary_pos_emb(keys[:0], keys, *rope_table)[1]
