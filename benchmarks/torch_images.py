"""Convert an image's pixels to the inputs of SmolVLM or Qwen3-VL, in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText


def load_model(name: str, dtype: torch.dtype, device: str) -> Any:
    return (
        AutoModelForImageTextToText.from_pretrained(name, dtype=dtype).to(device).eval().requires_grad_(False)
    )


def build_image_text(model: Any, tokenizer: Any, image_size: int) -> str:
    """Return the text of the tokens that represent a square image."""
    config, grid_size = model.config, image_size // model.config.vision_config.patch_size
    if config.model_type == "idefics3":
        boundary_token = "<fake_token_around_image>"
        image_tokens = "<image>" * (grid_size // config.scale_factor) ** 2
        return f"{boundary_token}<global-img>{image_tokens}{boundary_token}"
    image_token_ids = [config.image_token_id] * (grid_size // config.vision_config.spatial_merge_size) ** 2
    return "".join(
        tokenizer.convert_ids_to_tokens(
            [config.vision_start_token_id, *image_token_ids, config.vision_end_token_id]
        )
    )


def build_inputs(model: Any, tokens: Tensor, pixels: Tensor) -> dict[str, Tensor]:
    """Return the model's keyword arguments for `pixels` of shape (3, image_size, image_size)."""
    pixels, vision = 2 * pixels.clamp(0, 1) - 1, model.config.vision_config
    if model.config.model_type == "idefics3":
        return {"input_ids": tokens, "pixel_values": pixels[None, None]}
    grid_size, merge_size = pixels.shape[1] // vision.patch_size, vision.spatial_merge_size
    blocks = pixels.reshape(3, *(grid_size // merge_size, merge_size, vision.patch_size) * 2).permute(
        1, 4, 2, 5, 0, 3, 6
    )
    patches = blocks.repeat_interleave(vision.temporal_patch_size, 4).reshape(grid_size**2, -1)
    grid = torch.tensor([[1, grid_size, grid_size]], device=tokens.device)
    positions, _ = model.model.get_rope_index(tokens, (tokens == model.config.image_token_id).int(), grid)
    return {"input_ids": tokens, "pixel_values": patches, "image_grid_thw": grid, "position_ids": positions}
