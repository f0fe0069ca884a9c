"""A model with its tokenizer."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime
from pathlib import Path
from typing import Any

import numpy as np
from flax import struct

from mti_models.cache.model_cache import Cache
from mti_models.config import Head, Kind, TransformerConfig
from mti_models.errors import MTIError
from mti_models.transformer import Transformer
from mti_models.vision.image_processor import ImageProcessor

_HEAD_DESCRIPTIONS = {
    "tokens": "a head for the next token",
    "classes": "a trained classification head",
    "span": "a trained span head",
    "none": "no trained head",
}

DATE_VARIABLE = "template_date"  # what a chat template gets when it asks for the current time
# The date is the one that Llama 3.1's template writes without a clock.
DEFAULT_TEMPLATE_VARIABLES = {"enable_thinking": False, DATE_VARIABLE: "2024-07-26"}
# Parameters of `apply_chat_template`, which would change its result and never reach the template.
_RESERVED_TEMPLATE_VARIABLES = {
    "add_generation_prompt", "chat_template", "continue_final_message", "conversation", "conversations",
    "max_length", "messages", "padding", "return_assistant_tokens_mask", "return_dict", "return_tensors",
    "sanitize_control_tokens", "tokenize", "tokenizer_kwargs", "truncation",
}  # fmt: skip

TemplateVariables = Mapping[str, Any] | None


class LanguageModel(struct.PyTreeNode):
    """The result of `load`: a pytree whose leaves are the weights, so it can be an argument of `jax.jit`.

    Attributes:
        model: The Flax NNX module.
        name: The hub id or the directory passed to `load`.
        folder: The local directory of the checkpoint.
        tokenizer: The transformers tokenizer, or None if the checkpoint has none.
        eos_ids: The token ids that end generation.
        start_ids: In an encoder-decoder, the decoder's start token and any forced BOS token.
        family: The config's `model_type`.
        processor: The image processor, or None.
    """

    model: Transformer
    name: str = struct.field(pytree_node=False)
    folder: Path | None = struct.field(pytree_node=False, default=None)
    tokenizer: Any = struct.field(pytree_node=False, default=None)
    eos_ids: tuple[int, ...] = struct.field(pytree_node=False, default=())
    start_ids: tuple[int, ...] = struct.field(pytree_node=False, default=())
    family: str = struct.field(pytree_node=False, default="")
    processor: ImageProcessor | None = struct.field(pytree_node=False, default=None)
    # JSON, since a static field must be hashable.
    template_variables_json: str = struct.field(
        pytree_node=False, default=json.dumps(DEFAULT_TEMPLATE_VARIABLES)
    )

    @property
    def config(self) -> TransformerConfig:
        """The architecture: sizes and options, for the model and for each layer."""
        return self.model.config

    @property
    def n_layers(self) -> int:
        """The number of layers. In an encoder-decoder, that of the decoder."""
        return len(self.config.layers)

    @property
    def template_variables(self) -> dict[str, Any]:
        """The variables that the chat template gets, including the defaults."""
        return json.loads(self.template_variables_json)

    def with_template_variables(self, template_variables: TemplateVariables) -> "LanguageModel":
        """Return this model with `template_variables` added to its chat template's. The weights are shared.

        Raises:
            MTIError: If a name is reserved, a value isn't JSON data, or "template_date" isn't an ISO date.
        """
        if template_variables is None:
            return self
        try:
            variables = self.template_variables | {**template_variables}
            if isinstance(template_date := variables[DATE_VARIABLE], date):
                variables[DATE_VARIABLE] = template_date.isoformat()
            datetime.fromisoformat(variables[DATE_VARIABLE])
            variables_json = json.dumps(variables)
        except (TypeError, ValueError) as error:
            raise MTIError(
                f"template_variables={template_variables!r:.200} is not allowed ({error}); use a mapping of "
                f'names to JSON values, with "{DATE_VARIABLE}" as in "2025-01-31"'
            ) from error
        if reserved := _RESERVED_TEMPLATE_VARIABLES.intersection(variables):
            raise MTIError(f"template_variables can't set {min(reserved)!r}; the library sets it")
        return replace(self, template_variables_json=variables_json)

    def spread(self) -> "LanguageModel":
        """Replicate the model on every local device. Calls then shard their rows, as sweeps do."""
        return replace(self, model=self.model.mesh.replicate(self.model))

    def require(self, operation: str, *kinds: Kind, head: Head | None = None) -> None:
        if self.config.kind not in kinds:
            allowed = " or ".join(map(_add_article, kinds))
            raise MTIError(
                f"{operation} needs {allowed}, but {self.name} is {_add_article(self.config.kind)}"
            )
        if head not in (None, self.config.head):
            raise MTIError(
                f"{operation} needs a checkpoint with {_HEAD_DESCRIPTIONS[head]}, but {self.name} has "
                f"{_HEAD_DESCRIPTIONS[self.config.head]}"
            )

    def require_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise MTIError(f"{self.name} has no tokenizer; add its tokenizer.json, or pass token ids")
        return self.tokenizer

    def require_chat_tokenizer(self) -> Any:
        if not self.require_tokenizer().chat_template:
            raise MTIError(f"{self.name} has no chat template; pass plain text, or load a chat model")
        return self.tokenizer

    def require_processor(self) -> ImageProcessor:
        if self.config.vision is None:
            raise MTIError(
                f"{self.name} reads no images: only a text decoder is loaded for its model type "
                f"{self.family!r}; load SmolVLM, Qwen3-VL or Gemma 4"
            )
        if self.processor is None:
            raise MTIError(
                f"{self.name} has no image processor; add its preprocessor_config.json, or give its settings "
                "as image_processor="
            )
        return self.processor

    def check_tokens(self, tokens: Sequence[int] | np.ndarray, input_name: str) -> None:
        ids, vocab_size = np.asarray(tokens), self.config.vocab_size
        if ids.dtype.kind not in "iu":
            raise MTIError(f"{input_name} holds {ids.dtype} values; token ids must be integers")
        if len(invalid_ids := ids[(ids < 0) | (ids >= vocab_size)]):
            raise MTIError(
                f"{input_name} has the token id {invalid_ids[0]}; {self.name} has ids 0 to {vocab_size - 1}"
            )

    def check_cache(self, cache: Any) -> None:
        """Raise `MTIError` unless `cache` has this model's layers and dtype. Weights aren't compared."""
        if not isinstance(cache, Cache):
            raise MTIError(
                f"cache is a {type(cache).__name__}; give an mti.Cache, from mti.prefill or "
                "Cache.from_transformers"
            )
        if len(cache.layers) != self.n_layers:
            raise MTIError(f"cache has {len(cache.layers)} layers, but {self.name} has {self.n_layers}")
        for index, (layer, config) in enumerate(zip(cache.layers, self.config.layers, strict=True)):
            for name, expected in vars(config).items():
                if (actual := getattr(layer.config, name)) != expected:
                    raise MTIError(
                        f"layer {index} of cache is another model's: its {name} differs from that of "
                        f"{self.name} ({actual} and {expected})"
                    )
            if not config.is_recurrent and layer.keys.dtype != self.model.dtype:
                raise MTIError(f"cache stores {layer.keys.dtype}, but {self.name} stores {self.model.dtype}")

    def __repr__(self) -> str:
        sizes = f"layers={self.n_layers}, kv_heads={self.config.layers[0].kv_heads}"
        return f"LanguageModel({self.name!r}, {sizes}, context={self.config.context}, {self.model.dtype})"


def _add_article(kind: Kind) -> str:
    return f"a {kind}" if kind == "decoder" else f"an {kind}"
