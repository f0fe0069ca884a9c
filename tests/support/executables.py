"""Make JAX compile its programs again, at the least cost."""

from jax._src import pjit
from jax._src.interpreters import pxla


def release_executables():
    """Unlike `jax.clear_caches`, keep the traced and lowered programs, which cost as much as compiling."""
    for cache in (pjit._pjit_lower, pxla._cached_compilation):
        cache.cache_clear()
    type(pjit._cpp_pjit_cache_fun_only).clear_all()
