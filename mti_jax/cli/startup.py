"""Reduce the startup time of the command's process."""

import atexit
import gc
import sys


def skip_pytorch_import() -> None:
    """Keep transformers from importing PyTorch, which takes seconds. Only `verify` needs it."""
    if "transformers" not in sys.modules and "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        import transformers

        transformers.is_torch_available()  # caches the result
        del sys.modules["torch"]  # SciPy would treat the entry as the module


def raise_gc_threshold() -> None:
    """Avoid the many garbage collections during imports and tracing, which traverse all loaded modules."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
