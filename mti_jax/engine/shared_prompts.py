"""Find the rows that have the same prompt, so that it is prefilled once."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from mti_jax.inputs.examples import Examples
from mti_models.cache.model_cache import Cache
from mti_models.config import TransformerConfig
from mti_models.ops.backend import get_backend

_MIN_REPEATED_FRACTION = 0.1  # of all prompt tokens; fewer don't repay the new shapes and smaller batches


def group_prompts(config: TransformerConfig, examples: Examples) -> Int[np.ndarray, "rows"]:
    """Return, for each row, the index of the first row whose prompt gives the same cache.

    If hardly any prompt repeats, each row gets its own index.
    """
    groups = np.arange(len(examples))
    if examples.override_maps:  # equal tokens may stand for different images
        return groups
    first_rows: dict[tuple, int] = {}
    for row, (tokens, end) in enumerate(zip(examples.tokens, examples.prompt_ends, strict=True)):
        source = examples.sources[row] if examples.sources else ()
        if end or source:
            uses_long_rope = len(tokens) > (config.rope_switch or config.context)
            cached_row = examples.cached_rows and examples.cached_rows[row].row
            key = tuple(tokens[:end]), tuple(source), uses_long_rope, cached_row
            groups[row] = first_rows.setdefault(key, row)
    token_counts, rows = examples.prompt_ends + examples.source_lengths, np.arange(len(examples))
    return (
        groups if token_counts[groups != rows].sum() >= _MIN_REPEATED_FRACTION * token_counts.sum() else rows
    )


def select_cache_rows(cache: Cache, rows: Int[np.ndarray, "batch"]) -> Cache:
    """Return a cache with a copy of each of `rows`. All layers of one shape share a compiled program."""
    rest, *layers = (_gather_rows(part, rows) for part in (replace(cache, layers=()), *cache.layers))
    return replace(rest, layers=tuple(layers))


@jax.jit
def _gather_rows(tree: Any, rows: Array) -> Any:
    return jax.tree.map(lambda array: get_backend().gather(array, rows), tree)
