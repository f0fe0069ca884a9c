"""Influence that outlives its source in the cache: plant it, measure it, and get rid of it."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
