"""A corpus is tokenized in chunks, and gives the windows that one call would."""

import hashlib
import json
import random
from dataclasses import replace
from types import MappingProxyType

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from mti_jax.core.digests import compute_json_digest
from mti_jax.inputs import chunked_tokenization
from mti_jax.inputs.chunked_tokenization import encode_in_chunks
from mti_jax.tasks.builtin.language_modeling import Synthetic, Text

WORDS = ["the", "ferry", "left", "it's", "1234567", ".", "?!", "日本語", "é", "😀", "<br />"]
SEPARATORS = [" "] * 6 + ["", "\n", ".\n", "\n\n", "   ", " \n "]
_RANDOM = random.Random(0)
CORPUS = "".join(_RANDOM.choice(WORDS) + _RANDOM.choice(SEPARATORS) for _ in range(8000))


def train_tokenizer(style):
    tokenizer = Tokenizer(models.BPE())
    if style == "gpt2":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif style == "llama3":  # punctuation takes the newlines after it, and digits are grouped from the left
        pattern = Regex(r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+(?!\S)|\s+")
        tokenizer.pre_tokenizer = pre_tokenizers.Split(pattern, "isolated")
    else:  # a space is added at the start, and tokens may span words
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.train_from_iterator([CORPUS[:5000]], trainers.BpeTrainer(vocab_size=300, show_progress=False))
    return tokenizer


@pytest.mark.parametrize("style", ["gpt2", "llama3", "sentencepiece"])
def test_chunked_tokens_equal_those_of_one_call(monkeypatch, style):
    monkeypatch.setattr(chunked_tokenization, "_CHUNK_LENGTH", 300)
    tokenizer, lengths = train_tokenizer(style), []

    def encode(texts):
        lengths.extend(map(len, texts))
        return [encoding.ids for encoding in tokenizer.encode_batch(texts)]

    assert encode_in_chunks(encode, CORPUS).tolist() == tokenizer.encode(CORPUS).ids
    assert max(lengths) < 1000


@pytest.mark.parametrize("has_bos", [False, True])
@pytest.mark.parametrize("task", [Text(window=2), Text(window=7), Synthetic(window=2), Synthetic(window=7)])
def test_sample_is_drawn_from_all_windows(lm, task, has_bos):
    class ByteTokenizer:
        bos_token_id, decode, added_tokens_decoder = 1, str, MappingProxyType({})

        def __call__(self, texts, **options):
            ids = [[1] * has_bos + [2]] if texts == "a" else [list(text.encode()) for text in texts]
            return type("Encoding", (), {"input_ids": ids[0] if texts == "a" else ids})

    records = [{"text": text} for text in ("abcdefgh", "i", "jklmnopqrstuvwx", "yz")]
    texts = [record["text"] for record in records]
    step = task.window - has_bos
    windows = [
        [1] * has_bos + list(text[start : start + step].encode())
        for text in (texts if isinstance(task, Synthetic) else ["\n".join(texts)])
        for start in range(0, len(text), step)
    ]
    windows = [window for window in windows if len(window) > 1]
    for limit in (3, None):
        indices = sorted(np.random.RandomState(0).permutation(len(windows))[:limit])
        inputs = task.prepare(replace(lm, tokenizer=ByteTokenizer()), records, limit).requests.inputs
        assert (inputs.ids.tolist(), inputs.tokens) == (indices, [windows[index] for index in indices])


def test_data_digest_is_that_of_sorted_json():
    content = [[{"text": "café", "label": 1, "answers": ["a", 0.1, None]}], []]
    assert (
        compute_json_digest(content)
        == hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    )
