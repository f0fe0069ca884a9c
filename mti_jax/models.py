"""The names of `mti_models` that are public here."""

from mti_models.cache.model_cache import Cache
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.loading.loader import load

__all__ = ["Cache", "LanguageModel", "MTIError", "load"]
