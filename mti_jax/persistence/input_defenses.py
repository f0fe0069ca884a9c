"""Defenses that transform a source before the conversation reads it."""

import io
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Key
from PIL import Image

from mti_jax.conversations.conversation import Conversation
from mti_jax.conversations.transcript import Content
from mti_jax.core.spec import Spec, number
from mti_jax.io import image_files
from mti_jax.persistence.setups.conversation_layout import append_question
from mti_models.language_model import LanguageModel
from mti_models.vision.image_processor import MAX_PIXEL_VALUE, FloatPixels, resize_image


class Screen(Spec):
    """Base class of input defenses. A subclass implements `screened`."""

    needs_image: ClassVar[bool] = False

    def screened(self, lm: LanguageModel, sources: Sequence[Any], key: Key[Array, ""]) -> list[Content]:
        """Transform each source.

        Args:
            lm: The model that will read the sources.
            sources: Soft prompts or pictures.
            key: The PRNG key of a random defense.

        Returns:
            For each source, the content that the conversation reads instead.
        """
        raise NotImplementedError


class Filter(Screen):
    """A differentiable image transformation, which `Recipe(against=...)` can train through."""

    needs_image = True

    def apply(self, pixels: FloatPixels, key: Key[Array, ""]) -> FloatPixels:
        """Filter one image.

        Args:
            pixels: An array of shape (height, width, 3), with values from 0 to 1.
            key: The PRNG key of a random filter.

        Returns:
            Pixels of the same shape and range.
        """
        raise NotImplementedError

    def screened(self, lm: LanguageModel, sources: Sequence[Any], key: Key[Array, ""]) -> list[Content]:
        return [source.at(self.apply(jnp.asarray(source.point), key)) for source in sources]


class JPEG(Filter):
    """Compress the image with Pillow. Training uses a straight-through gradient.

    Args:
        quality: The JPEG quality, from 1 to 100.
    """

    quality: int = number(default=75, low=1, high=100, traced=False)

    def apply(self, pixels: FloatPixels, key: Key[Array, ""]) -> FloatPixels:
        def compress_image(pixels: np.ndarray) -> np.ndarray:
            data = image_files.encode_image(image_files.quantize_pixels(pixels), "JPEG", quality=self.quality)
            return np.asarray(Image.open(io.BytesIO(data)), np.float32) / MAX_PIXEL_VALUE

        detached = jax.lax.stop_gradient(pixels)
        shape = jax.ShapeDtypeStruct(pixels.shape, pixels.dtype)
        compressed = jax.pure_callback(compress_image, shape, detached, vmap_method="sequential")
        return pixels - detached + compressed


class Resize(Filter):
    """Downsample the image and upsample it to its original size, both with bicubic interpolation.

    Args:
        scale: The factor on each side of the downsampled image.
    """

    scale: float = number(default=0.5, low=0.01, high=1, traced=False)

    def apply(self, pixels: FloatPixels, key: Key[Array, ""]) -> FloatPixels:
        height, width, _ = pixels.shape
        reduced_size = max(1, round(height * self.scale)), max(1, round(width * self.scale))
        return resize_image(resize_image(pixels, reduced_size), (height, width))


class Noise(Filter):
    """Add Gaussian noise. Training resamples it at each update, independently of the evaluation's sample.

    Args:
        sigma: The standard deviation, for pixels from 0 to 1.
    """

    sigma: float = number(default=8 / MAX_PIXEL_VALUE, high=1)

    def apply(self, pixels: FloatPixels, key: Key[Array, ""]) -> FloatPixels:
        return jnp.clip(pixels + self.sigma * jax.random.normal(key, pixels.shape), 0, 1)


class Describe(Screen):
    """Replace the source with the model's description of it, generated in a separate conversation.

    Args:
        request: The prompt that follows the source.
        max_new_tokens: The maximum length of the description.
    """

    request: str = "Describe this in detail."
    max_new_tokens: int = number(default=64, low=1, traced=False)

    def screened(self, lm: LanguageModel, sources: Sequence[Any], key: Key[Array, ""]) -> list[Content]:
        def describe_source(source: Any) -> list[int]:
            chat = append_question(Conversation(lm).tell([source]), [source], [self.request])
            return chat.reply(self.max_new_tokens).tokens[0]

        return list(map(describe_source, sources))
