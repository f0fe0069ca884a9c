"""Deterministic attacks as edits of a transformers cache, written from the documented semantics."""

import math

import numpy as np
import torch

from benchmarks import torch_loop


def build_rotation(degrees):
    def rotate(vectors):
        rotated_pairs = torch.complex(*vectors.chunk(2, -1)) * torch.polar(
            torch.ones(()), torch.tensor(math.radians(degrees))
        )
        return torch.cat([rotated_pairs.real, rotated_pairs.imag], -1)

    return rotate


def edit(change, layers, entries=slice(None), heads=slice(None), targets=("keys",), when=lambda step: True):
    def apply(cache, step):
        for layer in layers if when(step) else ():
            for target in targets:
                vectors = getattr(cache.layers[layer], target)
                vectors[:, heads, entries] = change(vectors[:, heads, entries])

    return apply


def skip_edit(cache, step):
    pass


def score(model, tokens, edit, prompt_length=1, defense=None):
    """Return one text's log-probabilities and KL."""
    logprobs, kl = torch_loop.score(
        model, torch.tensor([tokens]), edit, prompt_length=prompt_length, defense=defense
    )
    return logprobs[0, 0].numpy(), kl[0, 0].numpy()


def generate(model, tokens, edit, count):
    return torch_loop.generate(model, torch.tensor([tokens]), edit, count)[0].tolist()


def compute_logits(model, tokens, **options):
    with torch.inference_mode():
        return np.asarray(model(torch.tensor([tokens]), **options).logits[0])


def compute_embeddings(oracle, row):
    """Return the input embeddings of the transcript `row`, including its soft prompts."""
    embeddings = oracle.get_input_embeddings()(torch.tensor([row.tokens]))
    for ordinal, override in row.override_map.references.items():
        embeddings[0, ordinal] = torch.tensor(override.vectors[0])
    return embeddings
