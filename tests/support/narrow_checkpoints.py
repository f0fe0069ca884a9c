"""Narrow copies of the hub's checkpoints, with random weights.

A copy keeps the family, head, depth, context length and tokenizer, so it accepts the same layer indices and
inputs. All copies have the same widths, so those of one family share their compiled programs.
"""

import json
import shutil

import torch
import transformers

_HIDDEN_SIZE, _MLP_SIZE, _HEAD_COUNT = 64, 32, 2
_WIDTHS = {  # by each family's key in config.json
    **dict.fromkeys(("hidden_size", "n_embd", "dim", "d_model"), _HIDDEN_SIZE),
    **dict.fromkeys(
        ("intermediate_size", "hidden_dim", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"), _MLP_SIZE
    ),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads"), _HEAD_COUNT),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), _HEAD_COUNT),
    **dict.fromkeys(("head_dim", "d_kv"), _HIDDEN_SIZE // _HEAD_COUNT),
    "num_key_value_heads": 1,
}


def save_narrow_copy(source_directory, directory):
    """Write the copy to `directory`. `source_directory` needs no weights."""
    shutil.copytree(
        source_directory, directory, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True
    )
    fields = json.loads((directory / "config.json").read_text(), object_hook=_replace_widths)
    if "vision_config" in fields:  # no intervention can name its layers
        fields["vision_config"]["num_hidden_layers"] = 1
    (directory / "config.json").write_text(json.dumps(fields))
    config = transformers.AutoConfig.from_pretrained(directory)
    torch.manual_seed(0)
    getattr(transformers, config.architectures[0])(config).save_pretrained(directory)


def _replace_widths(fields):
    return {key: _WIDTHS.get(key, value) for key, value in fields.items()}
