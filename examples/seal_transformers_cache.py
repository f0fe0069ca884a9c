"""Protect the stored prompt cache of a plain transformers generation. JAX is never imported.

Run `python examples/seal_transformers_cache.py`.
"""

import json
import secrets
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import mti_jax as mti

MODEL = "distilbert/distilgpt2"
CONTEXT = (
    "The ferry to Wren Island leaves at nine, and the last boat returns at six. The lighthouse is closed."
)
QUESTION = " The ferry leaves at"


def store_cache(model: Any, tokens: list[int], key: bytes, directory: Path) -> None:
    """Prefill `tokens`, and write the cache and its manifest to storage that others may change."""
    cache = DynamicCache(config=model.config)
    with torch.no_grad():
        model(torch.tensor([tokens]), cache=cache)
    manifest = mti.seal_cache(cache, key, tokens=[tokens], model_id=model.name_or_path)
    (directory / "manifest.json").write_text(json.dumps(manifest))
    tensors = {
        str(index): torch.stack([layer.keys, layer.values]) for index, layer in enumerate(cache.layers)
    }
    save_file(tensors, directory / "cache.safetensors")


def generate_from_storage(
    model: Any, tokens: list[int], question: list[int], key: bytes, directory: Path
) -> tuple[list[int], list[Any]]:
    """Return the new tokens and the failing blocks. If any fails, the prompt is prefilled again."""
    cache = DynamicCache(config=model.config)
    for index, (keys, values) in load_file(directory / "cache.safetensors").items():
        cache.update(keys, values, int(index))  # copies, so a later change to the file has no effect
    # The tokens and the model id come from this request, never from the storage.
    failures = mti.verify_cache(
        cache, directory / "manifest.json", key, tokens=[tokens], model_id=model.name_or_path
    )
    prompt = torch.tensor([tokens + question])
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        cache=None if failures else cache,
        max_new_tokens=8,
        do_sample=False,
    )
    return output[0, prompt.shape[1] :].tolist(), failures


def flip_stored_bit(directory: Path) -> None:
    path = directory / "cache.safetensors"
    content = bytearray(path.read_bytes())
    content[-1] ^= 0x40  # the highest exponent bit of the last float
    path.write_bytes(content)


def main() -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    tokens, question = tokenizer([CONTEXT, QUESTION]).input_ids
    key = secrets.token_bytes(32)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        store_cache(model, tokens, key, directory)
        for label in ("intact", "one bit flipped"):
            answer, failures = generate_from_storage(model, tokens, question, key, directory)
            print(f"{label}: {tokenizer.decode(answer)!r}, failing blocks: {failures}")
            flip_stored_bit(directory)


if __name__ == "__main__":
    main()
