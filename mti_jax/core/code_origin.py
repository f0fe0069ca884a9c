"""Tell a user's own code from this library, the standard library and installed packages."""

import importlib.util
import sys
import sysconfig
from collections.abc import Mapping
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

LIBRARY_PACKAGES = ("mti_jax", "mti_models")
_PACKAGE_DIRECTORY_NAMES = {"site-packages", "dist-packages"}


def get_package_name(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def is_library_class(cls: type) -> bool:
    return get_package_name(cls.__module__) in LIBRARY_PACKAGES


@cache
def is_local_file(path: str) -> bool:
    """Return whether `path` is outside the standard library and the directories of installed packages."""
    is_installed = _PACKAGE_DIRECTORY_NAMES.intersection(Path(path).parts) or any(
        Path(path).is_relative_to(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib")
    )
    return not is_installed


def is_local_namespace(namespace: Mapping[str, Any]) -> bool:
    """Return whether a module's globals are those of a user's script, notebook or local module."""
    package_name = get_package_name(namespace.get("__name__"))
    if package_name in LIBRARY_PACKAGES:
        return False
    if package_name == "__main__":
        return True
    if path := namespace.get("__file__") or next(iter(namespace.get("__path__", ())), None):
        return is_local_file(str(path))
    # An extension's submodule has no file, and belongs to its package.
    package = sys.modules.get(package_name)
    if package is not None and vars(package) is not namespace:
        return is_local_namespace(vars(package))
    return package_name not in sys.stdlib_module_names


def find_local_module(name: str) -> ModuleSpec | None:
    """Return the import spec of a local module without executing it, or None for any other name."""
    parent_name, _, last_name = name.rpartition(".")
    if module := sys.modules.get(name):
        return getattr(module, "__spec__", None) if is_local_namespace(vars(module)) else None
    if parent_name:
        parent = find_local_module(parent_name)
        return parent and PathFinder.find_spec(last_name, list(parent.submodule_search_locations or ()))
    if name in sys.modules or (spec := importlib.util.find_spec(name)) is None:
        return None
    path = spec.origin if spec.has_location else None
    namespace = {"__name__": name, "__file__": path, "__path__": spec.submodule_search_locations or ()}
    return spec if is_local_namespace(namespace) else None


def get_module_namespace(module_name: str) -> Mapping[str, Any]:
    """Return the module's globals. A plugin's module isn't registered, and has only its name."""
    return getattr(sys.modules.get(module_name), "__dict__", {"__name__": module_name})
