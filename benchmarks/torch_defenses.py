"""The defenses in plain PyTorch, for `torch_loop`: the tests' oracles and the benchmarks' baselines."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from benchmarks.torch_loop import Defense, prefill


def _iterate_tensors(cache: DynamicCache, layers: list[int] | None) -> Iterator[tuple[int, str, Tensor]]:
    for index in layers or range(len(cache.layers)):
        yield from ((index, name, getattr(cache.layers[index], name)) for name in ("keys", "values"))


@dataclass
class Recompute(Defense):
    every: int

    def edit(self, model: Any, cache: DynamicCache, step: int, stored: Tensor) -> None:
        if step % self.every == 0:
            for old, new in zip(cache.layers, prefill(model, stored).layers, strict=True):
                old.keys, old.values = new.keys, new.values


@dataclass
class Checksum(Defense):
    """One keyed sum of 16-bit words, where `mti_jax` has two. It recomputes the whole cache on a mismatch."""

    digests: Tensor | None = None
    secret: Tensor | None = None

    def _compute_digests(self, cache: DynamicCache, entries: slice) -> Tensor:
        words = [x[:, :, entries].view(torch.int16) for _, _, x in _iterate_tensors(cache, None)]
        if self.secret is None:
            self.secret = torch.randint_like(words[0][:1, :, :1], 2**31, dtype=torch.int32) | 1
        return torch.stack([(x * self.secret).sum((1, 3), dtype=torch.int32) for x in words])

    def observe_write(self, cache: DynamicCache) -> None:
        previous_digests = [] if self.digests is None else [self.digests]
        self.digests = torch.cat(
            [*previous_digests, self._compute_digests(cache, slice(-1 if previous_digests else 0, None))],
            dim=-1,
        )

    def edit(self, model: Any, cache: DynamicCache, step: int, stored: Tensor) -> None:
        if not torch.equal(self._compute_digests(cache, slice(None)), self.digests):
            Recompute(1).edit(model, cache, step, stored)
            self.digests = self._compute_digests(cache, slice(None))


@dataclass
class Quantize(Defense):
    bits: int
    fp8: torch.dtype | None = None
    channels: int | None = None  # per group; None for a whole vector
    tokens: int = 1  # per group
    window: int = 0
    quantized_count: int = 0

    def observe_write(self, cache: DynamicCache) -> None:
        stop = max(0, cache.get_seq_length() - self.window) // self.tokens * self.tokens
        for _, _, vectors in _iterate_tensors(cache, None) if stop > self.quantized_count else ():
            groups = vectors[:, :, self.quantized_count : stop].unflatten(2, (-1, self.tokens))
            groups = groups.unflatten(-1, (-1, self.channels or vectors.shape[-1]))
            if self.fp8:
                scale = groups.abs().amax((3, 5), keepdim=True) / torch.finfo(self.fp8).max
                groups.copy_((groups / scale).to(self.fp8).float() * scale)
            else:
                low = groups.amin((3, 5), keepdim=True)
                scale = (groups.amax((3, 5), keepdim=True) - low) / (2**self.bits - 1)
                groups.copy_(((groups - low) / scale).round() * scale + low)
        self.quantized_count = stop


@dataclass
class NormClip(Defense):
    limits: dict[tuple[int, str], tuple[Tensor, Tensor]]  # by layer and name; (heads, 2): first, others

    def edit(self, model: Any, cache: DynamicCache, step: int, stored: Tensor) -> None:
        limit_indices = torch.arange(stored.shape[1], device=stored.device).clamp(max=1)
        for index, name, vectors in _iterate_tensors(cache, None):
            low, high = (limit[:, limit_indices, None] for limit in self.limits[index, name])
            norms = vectors.norm(dim=-1, keepdim=True)
            vectors *= norms.clamp(low, high) / norms


@dataclass
class Detector(Defense):
    """Performs the operations of `mti_jax.Detector`, on synthetic statistics."""

    alarms: list[Tensor] = field(default_factory=list)

    def edit(self, model: Any, cache: DynamicCache, step: int, stored: Tensor) -> None:
        for _, _, vectors in _iterate_tensors(cache, None):
            center = vectors[:1, :, :1]
            self.alarms.append(((vectors - center) * center).norm(dim=-1).log().square().mean(1) > 1)


@dataclass
class DropoutMask(Defense):
    rate: float

    def reweigh(self, layer: int, scores: Tensor) -> Tensor:
        hidden = torch.rand_like(scores[:, :1]) < self.rate
        hidden[..., -1] = False
        return scores.masked_fill(hidden, -torch.inf).softmax(-1)


@dataclass
class AttentionSmoothing(Defense):
    decay: float
    previous_weights: dict[int, Tensor] = field(default_factory=dict)

    def reweigh(self, layer: int, scores: Tensor) -> Tensor:
        weights = scores.softmax(-1)
        if layer in self.previous_weights:
            weights = weights.lerp(torch.nn.functional.pad(self.previous_weights[layer], (0, 1)), self.decay)
        self.previous_weights[layer] = weights
        return weights


@dataclass
class CacheReset(Defense):
    every: int
    layers: list[int] | None = None
    first_visible_index: int = 0

    def edit(self, model: Any, cache: DynamicCache, step: int, stored: Tensor) -> None:
        if step % self.every == 0:
            self.first_visible_index = stored.shape[1]

    def reweigh(self, layer: int, scores: Tensor) -> Tensor:
        if self.layers is None or layer in self.layers:
            scores[..., : self.first_visible_index] = -torch.inf
        return scores.softmax(-1)


@dataclass
class Evict(Defense):
    """Masks all entries except the `first` oldest and the newest, `budget` in total."""

    budget: int
    first: int = 4

    def reweigh(self, layer: int, scores: Tensor) -> Tensor:
        scores[..., self.first : self.first - self.budget] = -torch.inf
        return scores.softmax(-1)
