"""Modules in a form that is quick to pass to a compiled function."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, TypeVar, cast

import jax
from jaxtyping import Array

Module = TypeVar("Module")


@dataclass(frozen=True, eq=False)
class _Structure:
    """An interned tree structure, which compares by identity."""

    treedef: Any


_intern_structure = lru_cache(1024)(_Structure)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FlatModule:
    """A proxy for a module. Flattening an NNX module takes as long as a small layer takes to run."""

    leaves: list[Array]
    structure: _Structure = field(metadata={"static": True})

    @cached_property
    def _module(self) -> Any:
        return self.structure.treedef.unflatten(self.leaves)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._module, name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._module(*arguments, **options)


def flatten_module(module: Module) -> Module:
    """Return a proxy for `module` with its current weights."""
    if isinstance(module, FlatModule):
        return module
    leaves, treedef = jax.tree.flatten(module)
    return cast(Module, FlatModule(leaves, _intern_structure(treedef)))
