"""Tiny random vision-language checkpoints, written by transformers itself."""

import json

import numpy as np
import torch
import transformers
from tokenizers import AddedToken

from support import tiny_models

SPECIAL_TOKENS = ["<image>", "<start>", "<end>", "<video>", "<fake_token_around_image>", "<global-img>"]
SPECIAL_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
IMAGE, START, END, VIDEO = range(tiny_models.VOCAB, tiny_models.VOCAB + 4)
_TEXT = tiny_models.SIZES | {
    "vocab_size": tiny_models.VOCAB + len(SPECIAL_TOKENS),
    "pad_token_id": 0,
    "eos_token_id": tiny_models.EOS,
}
_VISION_ENCODER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 2}

CONFIGS = {
    "idefics3": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _VISION_ENCODER
        | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 12},
        "scale_factor": 2,
        "pad_token_id": 0,
    },
    "qwen3_vl": {
        "text_config": _TEXT
        | {"head_dim": 16, "rope_parameters": tiny_models.ROPE | {"mrope_section": [4, 2, 2]}},
        "vision_config": _VISION_ENCODER
        | {"depth": 3, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 25}
        | {"deepstack_visual_indexes": [0, 1]},
        "vision_start_token_id": START,
        "vision_end_token_id": END,
        "video_token_id": VIDEO,
    },
    "gemma4_unified": {
        "text_config": {key: value for key, value in _TEXT.items() if key != "rope_parameters"}
        | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"]}
        | {"num_hidden_layers": 4, "sliding_window": 7, "head_dim": 8, "global_head_dim": 16}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 5.0},
        "vision_config": {"patch_size": 2, "pooling_kernel_size": 2, "mm_posemb_size": 70}
        | {"mm_embed_dim": 24, "output_proj_dims": 24},
        "audio_config": {},
        "boi_token_id": START,
        "eoi_token_id": END,
        "video_token_id": VIDEO,
    },
}
_NORMALIZATION = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
PROCESSORS = {
    "idefics3": _NORMALIZATION | {"size": {"longest_edge": 24}, "max_image_size": {"longest_edge": 12}},
    "qwen3_vl": _NORMALIZATION | {"size": {"shortest_edge": 64, "longest_edge": 256}, "patch_size": 2},
    "gemma4_unified": {"max_soft_tokens": 12, "patch_size": 2, "pooling_kernel_size": 2},
}
# Like SmolVLM's: no space before an image, and one before a reply that the prompt leaves out.
_TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role[0] }}:{% if m.content[0].type != 'image' %} {% endif %}"
    "{% for part in m.content %}{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}</s>\n"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def build_model(name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        name, image_token_id=IMAGE, **json.loads(json.dumps(CONFIGS[name]))
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    tiny_models.randomize(model)
    for key, buffer in model.named_buffers():
        if key.endswith("layer_scalar"):
            buffer += 0.25 * torch.randn(1)
    return model.eval().requires_grad_(False)


def save(name, directory):
    build_model(name).save_pretrained(directory)
    marker = "<start><image><end>" if name == "qwen3_vl" else "<image>"
    tokenizer = tiny_models.build_tokenizer(_TEMPLATE.replace("MARKER", marker))
    tokenizer.add_tokens(
        [AddedToken(token, special=True, normalized=False) for token in SPECIAL_TOKENS], True
    )
    tokenizer.save_pretrained(directory)
    # Checkpoints store the processor settings in either of these two files.
    if name == "gemma4_unified":
        (directory / "processor_config.json").write_text(json.dumps({"image_processor": PROCESSORS[name]}))
    else:
        (directory / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[name]))


def sample_image(height=14, width=19, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
