"""Study what a transformer does when its KV cache can't be trusted.

Names load on first use, so that `import mti_jax` and `mti --help` don't wait for JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
