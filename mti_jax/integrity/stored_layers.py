"""One row of one layer as NumPy views: the form in which both kinds of cache are hashed."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from mti_jax.integrity.digests import Arrays, RowHash, has_set_bits

_ENTRY_NAMES = ("keys", "values")
TOKEN_DIFFERENCE = "token_difference"  # the tokens that our `Cache` records, XOR the caller's


@dataclass
class StoredLayer:
    """One row of one layer. Position 0 is the row's first token, so left padding has negative positions."""

    length: int = 0  # the position after the last entry
    start: int = 0  # the position of the first entry that is still stored
    window: int = 0  # 0 if there is none
    entries: Arrays = field(default_factory=dict)  # axis 1 has the positions [start, length)
    annotations: Arrays = field(default_factory=dict)  # axis 1 has the positions from 0
    state: Arrays = field(default_factory=dict)  # what any new token may change
    cross: Arrays = field(default_factory=dict)  # what depends on an encoder's input alone

    @classmethod
    def from_arrays(cls, arrays: Arrays, length: int, window: int | None) -> Self:
        """Group arrays by their names, which are those of `Cache.get_arrays`."""
        parts: dict[str, dict[str, np.ndarray]] = {"entries": {}, "state": {}, "cross": {}}
        for name, array in arrays.items():
            part = "entries" if name in _ENTRY_NAMES else "cross" if name.startswith("cross_") else "state"
            parts[part][name] = array
        return cls(length, 0, window or 0, **parts)

    def discard_inconsistent_entries(self) -> None:
        """Without one key and one value for each position, count all entries as missing."""
        counts = [array.shape[1:2] for array in self.entries.values()]
        if counts != [(self.length - self.start,)] * len(_ENTRY_NAMES):
            self.start, self.entries = self.length, {}

    def slice_entries(self, start: int, stop: int) -> dict[str, np.ndarray]:
        return {
            name: array[:, start - self.start : stop - self.start] for name, array in self.entries.items()
        }

    def hash_span(self, row_hash: RowHash, layer_index: int, start: int, stop: int) -> str:
        """Return the digest of the entries of the positions [start, stop), with their nonzero annotations."""
        arrays = self.slice_entries(start, stop)
        if self.annotations:
            arrays |= drop_zeros({name: array[:, start:stop] for name, array in self.annotations.items()})
        return row_hash.hash_arrays("entries", layer_index, self.window, start, stop, arrays)

    def hash_state(self, row_hash: RowHash, layer_index: int) -> str | None:
        if not self.state:
            return None
        return row_hash.hash_arrays("state", layer_index, self.window, 0, self.length, self.state)

    def hash_cross(self, row_hash: RowHash, layer_index: int) -> str | None:
        """The digest binds no token, so it stays valid as the cache grows."""
        return (
            row_hash.hash_arrays("cross", layer_index, self.window, 0, 0, self.cross) if self.cross else None
        )

    def find_first_read(self, window: int) -> int:
        """Return the first position that the next token attends to."""
        return max(0, self.length - window + 1) if window else 0


def count_rows(layers: Iterable[Arrays]) -> int:
    return max((len(array) for arrays in layers for array in arrays.values()), default=0)


def select_row(arrays: Arrays, row: int) -> dict[str, np.ndarray]:
    return {name: array[row] for name, array in arrays.items() if row < len(array)}


def drop_zeros(arrays: Arrays) -> dict[str, np.ndarray]:
    return {name: array for name, array in arrays.items() if has_set_bits(array)}
