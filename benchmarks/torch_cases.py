"""PyTorch's side of `cases`."""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from benchmarks import torch_defenses, torch_loop
from benchmarks.cases import DEFENSES, EPSILON, OPTIMIZER_STEPS, TARGET, Case, build_texts


@lru_cache(1)
def load_model(name: str, dtype: str, device: str) -> tuple[Any, Any]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
    return torch_loop.load(name, dtype=dtype).to(device), tokenizer


def build_call(case: Case, name: str, device: str, form: type[torch_loop.Eager]) -> Callable[[], Any]:
    model, tokenizer = load_model(name, case.dtype, device)
    texts, settings = build_texts(case.lengths), case.list_settings(model.config.num_hidden_layers)
    attacked_layer = settings[-1][1]
    if case.kind == "sweep" and case.new_tokens:
        settings = [*settings, (0.0, attacked_layer)]  # the clean run
    noise = _build_noise_edit(case, settings, model)

    def run_case() -> Any:
        side = "left" if case.new_tokens else "right"
        batch = tokenizer(texts, return_tensors="pt", padding=True, padding_side=side).to(device)
        tokens, defense = batch.input_ids, _build_defense(case, device)
        if case.kind == "optimize":
            (target,) = tokenizer(TARGET).input_ids
            entries = slice(-4 if case.positions == "Last(4)" else None, None)
            logits = torch_loop.optimize(
                model, tokens, attacked_layer, entries, target, EPSILON, OPTIMIZER_STEPS, 0.1, form
            )
            return tokenizer.batch_decode(logits.argmax(-1, keepdim=True))
        if not case.new_tokens:
            kl = torch_loop.score(model, tokens, noise, len(settings), defense=defense, form=form)[1]
            return (kl * batch.attention_mask[:, 1:]).sum(-1).cpu()
        padded = partial(form, pad_counts=(batch.attention_mask == 0).sum(1) if case.ragged else None)
        new_tokens = torch_loop.generate(
            model, tokens, noise, case.new_tokens, defense, len(settings), padded
        )
        return tokenizer.batch_decode(new_tokens)

    return run_case


def _build_noise_edit(case: Case, settings: list[tuple[float, int]], model: Any) -> torch_loop.Edit:
    """Settings on one layer share their noise samples, as in `mti_jax`."""
    layers = [layer for _, layer in settings]
    sigmas = torch.tensor([sigma for sigma, _ in settings], dtype=model.dtype, device=model.device)
    slices_by_layer = {
        layer: slice(layers.index(layer), layers.index(layer) + layers.count(layer)) for layer in layers
    }
    start = case.max_length - 1 if case.new_tokens else 0

    def add_noise(keys: Tensor, setting_slice: slice) -> Tensor:
        return keys.addcmul_(sigmas[setting_slice, None, None, None, None], torch.randn_like(keys[0]))

    def edit_cache(cache: Any, step: int) -> None:
        for layer, setting_slice in slices_by_layer.items() if case.positions else ():
            keys = cache.layers[layer].keys.unflatten(0, (len(settings), -1))[
                setting_slice, :, :, : start + step
            ]
            if case.positions in ("Random(4)", "MostAttended(4)"):
                # Random scores replace the attention weights, which PyTorch's fused kernel doesn't return.
                scores = torch.rand(1, case.batch_size, 1, start + step, 1, device=keys.device)
                selected_indices = scores.topk(min(4, start + step), 3).indices.expand(
                    *keys.shape[:3], -1, keys.shape[4]
                )
                keys.scatter_(3, selected_indices, add_noise(keys.gather(3, selected_indices), setting_slice))
            else:
                entries = {"Last(4)": slice(-4, None), "Span(0, 8)": slice(8), "All()": slice(None)}
                add_noise(keys[:, :, :, entries[case.positions]], setting_slice)

    return edit_cache


def _build_defense(case: Case, device: str) -> torch_loop.Defense | None:
    if case.defense is None:
        return None
    limits = torch.tensor([[[0.1, 0.1]], [[100.0, 100.0]]], device=device)
    arguments = DEFENSES[case.defense]
    if arguments is None:
        arguments = (defaultdict(lambda: limits),)
    return getattr(torch_defenses, case.defense.partition("(")[0])(*arguments)
