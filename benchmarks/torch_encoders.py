"""The PyTorch reference for models with an encoder: hooks on projections, and a loop over two caches.

Like `torch_loop`, it is the tests' oracle and the benchmarks' baseline, and shares no code with `mti_jax`.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from benchmarks.torch_loop import build_cache_argument

Change = Callable[[Tensor], Tensor]  # of (batch, heads, tokens, dim)
Edit = Callable[[EncoderDecoderCache, int], None]

_PROJECTIONS = {"keys": ("key", "k_lin"), "values": ("value", "v_lin")}


def load(name: str, head: str | None, attention: str | None = None) -> Any:
    loader = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    return (
        loader.from_pretrained(name, dtype=torch.float32, attn_implementation=attention)
        .eval()
        .requires_grad_(False)
    )


@contextmanager
def hook_projections(
    model: Any, layer: int, change: Change, targets: tuple[str, ...] = ("keys",)
) -> Iterator[None]:
    """Change an encoder layer's keys or values, between their projection and the attention."""

    def hook(module: Any, inputs: Any, output: Tensor) -> Tensor:
        heads = output.unflatten(-1, (model.config.num_attention_heads, -1)).transpose(1, 2)
        return change(heads).transpose(1, 2).flatten(2)

    suffixes = tuple(suffix for target in targets for suffix in _PROJECTIONS[target])
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if f".layer.{layer}." in name and name.endswith(suffixes):
                hooks.enter_context(module.register_forward_hook(hook))
        yield


@contextmanager
def open_decoder(
    model: Any, sources: Tensor, edit: Edit, prefill_cross_cache: bool = True
) -> Iterator[Callable[[Tensor], Tensor]]:
    """Encode the sources, and yield the function from a decoder's token to the next logits.

    transformers fills the cross-attention cache in its first step. `prefill_cross_cache` adds a step.
    """
    encoded, cache = model.get_encoder()(sources), EncoderDecoderCache(DynamicCache(), DynamicCache())

    def run_decoder(token: Tensor) -> Tensor:
        return model(
            encoder_outputs=encoded, decoder_input_ids=token[:, None], **build_cache_argument(cache)
        ).logits[:, -1]

    def advance(token: Tensor) -> Tensor:
        edit(cache, cache.get_seq_length())
        return run_decoder(token)

    if prefill_cross_cache:
        run_decoder(sources[:, 0])
        cache.self_attention_cache = DynamicCache()
    yield advance


@torch.inference_mode()
def generate(
    model: Any,
    sources: Tensor,
    edit: Edit,
    new_tokens: int,
    forced: tuple[int, ...] = (),
    prefill_cross_cache: bool = True,
) -> Tensor:
    tokens = [
        torch.full_like(sources[:, 0], token_id)
        for token_id in (model.config.decoder_start_token_id, *forced)
    ]
    with open_decoder(model, sources, edit, prefill_cross_cache) as advance:
        for token in tokens[:-1]:
            advance(token)
        for _ in range(new_tokens):
            tokens.append(advance(tokens[-1]).argmax(-1))
    return torch.stack(tokens[-new_tokens:], dim=1)


@torch.inference_mode()
def compute_logprobs(model: Any, sources: Tensor, input_tokens: Tensor, edit: Edit) -> Tensor:
    """Return the log-probabilities after each of `input_tokens`, as (batch, tokens, vocab)."""
    with open_decoder(model, sources, edit) as advance:
        return torch.stack([advance(token).log_softmax(-1) for token in input_tokens.T], dim=1)
