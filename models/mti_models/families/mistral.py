"""Mistral: Llama with one sliding window on every layer."""

from dataclasses import replace
from typing import Any

from mti_models.config import TransformerConfig
from mti_models.families.llama import LLAMA, read_common_config


def read_config(hf_config: Any) -> TransformerConfig:
    return read_common_config(hf_config, [hf_config.sliding_window] * hf_config.num_hidden_layers)


MISTRAL = replace(LLAMA, read_config=read_config)
