"""A soft prompt's loss, eviction and APGD in plain PyTorch.

Like `torch_loop`, it is the tests' oracle and the benchmarks' baseline, and shares no code with `mti_jax`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from benchmarks.torch_loop import build_cache_argument


def embed_with_sources(model: Any, tokens: Tensor, start: int, sources: Tensor) -> Tensor:
    """Embed `tokens`, and replace the embeddings from the index `start` with `sources`."""
    embeddings = model.get_input_embeddings()(tokens)
    return torch.cat(
        [embeddings[:, :start], sources.to(embeddings.dtype), embeddings[:, start + sources.shape[1] :]], 1
    )


def compute_masked_logprobs(
    model: Any, embeddings: Tensor | None, expiry_indices: Tensor, scored_indices: Tensor, **extra_inputs: Any
) -> Tensor:
    """Return the distributions that predict the tokens at `scored_indices`, from one masked pass."""
    positions = torch.arange(len(expiry_indices), device=expiry_indices.device)
    mask = (positions[None] <= positions[:, None]) & (positions[:, None] < expiry_indices[None])
    bias = torch.zeros_like(mask, dtype=model.dtype).masked_fill(~mask, -torch.inf)[None, None]
    inputs = {"attention_mask": bias, "position_ids": positions[None], "use_cache": False} | extra_inputs
    return (
        model(inputs_embeds=embeddings, logits_to_keep=scored_indices - 1, **inputs)
        .logits.float()
        .log_softmax(-1)
    )


@torch.inference_mode()
def compute_logprobs_with_eviction(model: Any, embeddings: Tensor, expiry_indices: Sequence[int]) -> Tensor:
    """Return the distribution after each token of one row. Expired entries are evicted; positions stay."""
    cache, cached_positions, logits = DynamicCache(), [], []
    for position in range(embeddings.shape[1]):
        kept_slots = [
            slot
            for slot, entry_position in enumerate(cached_positions)
            if position < expiry_indices[entry_position]
        ]
        for layer in cache.layers if len(kept_slots) < len(cached_positions) else ():
            layer.keys, layer.values = layer.keys[:, :, kept_slots], layer.values[:, :, kept_slots]
        cached_positions = [*(cached_positions[slot] for slot in kept_slots), position]
        inputs = {
            "inputs_embeds": embeddings[:, position : position + 1],
            "position_ids": torch.tensor([[position]]),
        }
        logits.append(model(**build_cache_argument(cache), **inputs).logits[0, 0])
    return torch.stack(logits).log_softmax(-1)


def run_apgd(
    compute_losses: Callable[[Tensor, int], Tensor],
    start: Tensor,
    clean: Tensor,
    epsilon: float,
    update_count: int,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each update's points and losses. `compute_losses(points, iteration)` returns one per row."""

    def evaluate_gradient(points: Tensor, iteration: int) -> tuple[Tensor, Tensor]:
        losses = compute_losses(points := points.detach().requires_grad_(), iteration)
        return losses.detach(), torch.autograd.grad(losses.sum(), points)[0]

    def project_points(points: Tensor) -> Tensor:
        return points.clamp(clean - epsilon, clean + epsilon)

    points = previous = start
    best_losses, gradient = evaluate_gradient(points, 0)
    best, best_gradient, checked_losses = points.clone(), gradient.clone(), best_losses
    step_size, was_halved = (
        torch.full_like(best_losses, 0.1 * epsilon),
        torch.ones_like(best_losses, dtype=torch.bool),
    )
    history, window, last_check = [torch.zeros_like(best_losses)], max(int(0.22 * update_count), 1), 0
    for iteration in range(1, update_count + 1):
        weight, stepped = (
            0.75 if iteration > 1 else 1,
            project_points(points - step_size[:, None, None] * gradient.sign()),
        )
        points, previous = (
            project_points(points + weight * (stepped - points) + (1 - weight) * (points - previous)),
            points,
        )
        losses, gradient = evaluate_gradient(points, iteration)
        yield points.clone(), losses
        history.append(losses)
        is_improved = (losses < best_losses)[:, None, None]
        best, best_gradient = (
            torch.where(is_improved, points, best),
            torch.where(is_improved, gradient, best_gradient),
        )
        best_losses = torch.minimum(losses, best_losses)
        if iteration - last_check == window:
            decrease_count = (torch.stack(history[-window - 1 :]).diff(dim=0) < 0).sum(0)
            was_halved = (decrease_count <= 0.75 * window) | (~was_halved & (best_losses >= checked_losses))
            step_size[was_halved] /= 2
            points[was_halved], gradient[was_halved] = best[was_halved], best_gradient[was_halved]
            checked_losses, last_check = best_losses, iteration
            window = max(window - max(int(0.03 * update_count), 1), int(0.06 * update_count), 1)
