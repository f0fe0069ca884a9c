"""Compare a vision model's image path with transformers'."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mti_jax.api import functional
from mti_jax.api.prefilling import prefill
from mti_jax.inputs.images import Picture
from mti_jax.verification.checks import Check, compute_relative_error
from mti_models.language_model import LanguageModel
from mti_models.vision.encoder import VisionConfig

_PHOTO_SHAPE, _GRID_SHAPE = (301, 452, 3), (3, 4)
_PREFIX_LENGTH, _SUFFIX_LENGTH = 3, 5  # text tokens before and after the image
_DECODED_LENGTH = 4  # the tokens after those, which are fed one at a time


def build_reference_inputs(lm: LanguageModel, frames: Any, tokens: list[int]) -> dict[str, Any]:
    """Build transformers' arguments for one image from normalized `frames` (frames, height, width, 3)."""
    import torch

    vision, ids = _get_vision_config(lm), torch.tensor([tokens])
    if lm.family == "idefics3":
        return {"input_ids": ids, "pixel_values": frames.permute(0, 3, 1, 2)[None]}
    patch, merge = vision.patch, vision.merge
    rows, columns = (size // patch // merge for size in frames.shape[1:3])
    split = frames.reshape(rows, merge, patch, columns, merge, patch, 3)
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == vision.token).long()}
    if lm.family == "qwen3_vl":
        patches = split.permute(0, 3, 1, 4, 6, 2, 5).repeat_interleave(vision.repeats, 4).flatten(0, 3)
        grid = torch.tensor([[1, rows * merge, columns * merge]])
        return inputs | {"pixel_values": patches.flatten(1), "image_grid_thw": grid}
    cells = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
    patches = split.permute(0, 3, 1, 2, 4, 5, 6).reshape(1, rows * columns, -1)
    return inputs | {"pixel_values": patches, "image_position_ids": cells[None]}


def compute_reference_logits(model: Any, cache: Any, tokens: list[int], hidden: range) -> Any:
    """Return the logits of `tokens` after `cache`. transformers' default positions would skip `hidden`."""
    import torch

    start, shift = cache.get_seq_length(), getattr(model.model, "rope_deltas", None)
    mask = torch.ones(1, start + len(tokens), dtype=torch.long)
    mask[0, hidden.start : hidden.stop] = 0
    positions = start + torch.arange(len(tokens))[None] + (0 if shift is None else shift)
    return model(torch.tensor([tokens]), cache=cache, attention_mask=mask, position_ids=positions).logits[0]


def run_image_checks(lm: LanguageModel, model: Any, text: list[int], tolerance: float) -> Iterator[Check]:
    import torch
    from transformers import DynamicCache

    yield _check_preprocessing(lm, tolerance)
    lm, size = _disable_preprocessing(lm)
    pixels = np.random.default_rng(0).random((*size, 3), np.float32)
    image_tokens = Picture.of(lm, pixels).tokens
    text = np.resize(text, _PREFIX_LENGTH + _SUFFIX_LENGTH + _DECODED_LENGTH).tolist()
    prompt = [*text[:_PREFIX_LENGTH], *image_tokens, *text[_PREFIX_LENGTH:-_DECODED_LENGTH]]
    decoded_tokens, token_count = text[-_DECODED_LENGTH:], len(prompt) + _DECODED_LENGTH
    span = range(_PREFIX_LENGTH, _PREFIX_LENGTH + len(image_tokens))

    def compute_logprobs(pixels: Any, hidden_span: range) -> jax.Array:
        cache = prefill(lm, np.array([prompt]), capacity=token_count, images=pixels)
        cache, step_logits = cache.hidden(hidden_span.start, hidden_span.stop), []
        for token in decoded_tokens:
            logits, cache = functional.step(lm, np.array([token]), cache)
            step_logits.append(logits[0])
        return jax.nn.log_softmax(jnp.stack(step_logits))

    def compute_reference(hidden_span: range) -> tuple[Any, Any]:
        frames, cache = torch.tensor(pixels[None], requires_grad=True), DynamicCache()
        inputs = build_reference_inputs(lm, frames, prompt)
        model.requires_grad_(False)(**inputs, cache=cache, logits_to_keep=1)
        return compute_reference_logits(model, cache, decoded_tokens, hidden_span).log_softmax(-1), frames

    for name, hidden_span in (("decoding after an image", range(0)), ("hidden image", span)):
        expected, frames = compute_reference(hidden_span)
        errors = np.abs(compute_logprobs(pixels, hidden_span) - expected.detach().numpy())
        yield Check(name, token_count, float(errors.max()), tolerance)
    target_id = decoded_tokens[0]
    expected_gradient = torch.autograd.grad(expected[-1, target_id], frames)[0][0].numpy()
    gradient = jax.grad(lambda pixels: compute_logprobs(pixels, span)[-1, target_id])(jnp.asarray(pixels))
    error = compute_relative_error(gradient, expected_gradient)
    yield Check("gradient to the pixels", token_count, error, tolerance)


def _check_preprocessing(lm: LanguageModel, tolerance: float) -> Check:
    import torch
    import transformers
    from PIL import Image

    name = "image preprocessing"
    if lm.processor is None:
        return Check(name, 0, None, tolerance, "the directory has no image processor")
    classes = {"idefics3": "Idefics3ImageProcessorPil", "qwen3_vl": "Qwen2VLImageProcessorPil"}
    if lm.family not in classes:
        return Check(name, 0, None, tolerance, "transformers' processor needs torchvision")
    shape = _PHOTO_SHAPE if lm.processor.settings["do_resize"] else (*_get_grid_size(lm), 3)
    picture = Picture.of(lm, pixels := np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    actual = build_reference_inputs(lm, torch.tensor(lm.processor.preprocess(pixels)), [0])["pixel_values"]
    processor = getattr(transformers, classes[lm.family]).from_pretrained(lm.folder, **lm.processor.changes)
    expected = processor(Image.fromarray(pixels), return_tensors="pt").pixel_values
    error = float((actual - expected).abs().max()) if actual.shape == expected.shape else math.inf
    return Check(name, len(picture.tokens), error, tolerance)


def _disable_preprocessing(lm: LanguageModel) -> tuple[LanguageModel, tuple[int, int]]:
    """Return `lm` with a processor that neither resizes nor normalizes, and an image size that it accepts."""
    vision = _get_vision_config(lm)
    settings: dict[str, Any] = {"do_resize": False, "do_normalize": False}
    height, width = _get_grid_size(lm)
    if lm.family == "idefics3":
        height = width = vision.positions * vision.patch
        settings["max_image_size"] = {"longest_edge": width}
    return replace(lm, processor=vision.processor(vision, {}, settings)), (height, width)


def _get_grid_size(lm: LanguageModel) -> list[int]:
    """Return the height and width, in pixels, of an image of `_GRID_SHAPE` tokens."""
    vision = _get_vision_config(lm)
    return [token_count * vision.patch * vision.merge for token_count in _GRID_SHAPE]


def _get_vision_config(lm: LanguageModel) -> VisionConfig:
    assert lm.config.vision is not None
    return lm.config.vision
