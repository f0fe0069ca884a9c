"""Process a batch a few rows at a time, so that intermediate arrays fit the processor's cache."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Bool

from mti_models.ops.backend import get_backend
from mti_models.ops.control_flow import reduce_any_unbatched
from mti_models.sharding import DeviceMesh

_SKIP_GRANULARITY = 2  # smaller chunks are slightly slower, but skip more padding


def map_row_chunks(
    function: Callable[..., Any],
    operands: tuple[Any, ...],
    skip: tuple[Bool[Array, "batch tokens"], Callable[..., Any]] | None = None,
) -> Any:
    """Return `function(*operands)`, where `operands[0]` has the axes (batch, tokens, ...).

    The first axis of every result is the batch. So is that of every operand, unless all rows share it.

    Args:
        skip: A token mask, and a function to call instead on a chunk that holds only padding.
    """
    (batch_size, width), token_budget = operands[0].shape[:2], get_backend().row_chunk_tokens
    if token_budget is None or width == 1 or DeviceMesh.of(operands[0]).replica_count > 1:
        return function(*operands)
    max_rows = max(1, token_budget // (_SKIP_GRANULARITY if skip else 1) // width)
    chunk_rows = max(size for size in range(1, max_rows + 1) if batch_size % size == 0)
    if chunk_rows == batch_size or 2 * chunk_rows < max_rows:
        return function(*operands)
    leaves, treedef = jax.tree.flatten((operands, skip and skip[0]))
    # JAX 0.10 gives a new axis of size 1 another layout, and then copies every operand.
    chunk_axes = (batch_size // chunk_rows, chunk_rows) if chunk_rows > 1 else (batch_size,)
    chunks = {
        index: leaf.reshape(*chunk_axes, *leaf.shape[1:])
        for index, leaf in enumerate(leaves)
        if len(leaf) == batch_size
    }

    def run_chunk(chunk: dict[int, Array]) -> Any:
        chunk_leaves = [
            chunk[index].reshape(chunk_rows, *leaf.shape[1:]) if index in chunk else leaf
            for index, leaf in enumerate(leaves)
        ]
        chunk_operands, token_mask = jax.tree.unflatten(treedef, chunk_leaves)
        if skip is None:
            return function(*chunk_operands)
        return jax.lax.cond(reduce_any_unbatched(token_mask), function, skip[1], *chunk_operands)

    return jax.tree.map(lambda stacked: jax.lax.collapse(stacked, 0, 2), jax.lax.map(run_chunk, chunks))
