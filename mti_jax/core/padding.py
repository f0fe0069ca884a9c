"""Round sizes up to a few buckets, so that calls of similar size share compiled programs."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def round_up_length(length: int | np.integer, unit: int = 16, per_doubling: int = 4) -> int:
    """Round up to a multiple of `unit`, or to one of `per_doubling` sizes between two powers of two."""
    unit = max(unit, 1 << max(0, int(length).bit_length() - per_doubling.bit_length()))
    return round_up(int(length), unit)


def pad_sequences(
    sequences: Sequence[Sequence[int] | np.ndarray], width: int, fill_value: int = 0
) -> Int[np.ndarray, "batch width"]:
    rows = np.full((len(sequences), width), fill_value, np.int32)
    for row, tokens in zip(rows, sequences, strict=True):
        row[: len(tokens)] = tokens
    return rows


def compute_chunk_size(count: int, max_size: int) -> int:
    """Return the smallest size that splits `count` items into as few chunks as `max_size` does."""
    return -(-count // -(-count // max_size))
