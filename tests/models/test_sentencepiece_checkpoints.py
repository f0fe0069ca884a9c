"""A checkpoint whose only tokenizer file is a SentencePiece model gives that library's ids."""

import io
import json
import shutil

import pytest
import sentencepiece

import mti_jax as mti

CORPUS = [
    "the ferry leaves the harbour at 12 and returns at 18",
    "a gull follows the ferry, and the captain waves",
    "The harbour is quiet when the last ferry has left.",
]
TEXTS = ["The ferry returns at 128.", "two  spaces,\na newline\tand a tab ", "café ﬁve паром 🙂"]
LLAMA_OPTIONS = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "split_digits": True,
}
T5_OPTIONS = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
LLAMA_CONFIG = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}


def replace_tokenizer(directory, filename, trainer_options, tokenizer_config):
    """Leave only a newly trained SentencePiece model in `directory`, and return its processor."""
    for path in (*directory.glob("tokenizer*"), *directory.glob("chat_template*")):
        path.unlink()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=(buffer := io.BytesIO()),
        vocab_size=330 if trainer_options.get("byte_fallback") else 60,
        hard_vocab_limit=False,
        minloglevel=2,
        **trainer_options,
    )
    (directory / filename).write_bytes(buffer.getvalue())
    if tokenizer_config:
        (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return sentencepiece.SentencePieceProcessor(model_proto=buffer.getvalue())


@pytest.mark.parametrize(
    ("name", "filename", "trainer_options", "tokenizer_config"),
    [
        ("llama", "tokenizer.model", LLAMA_OPTIONS, LLAMA_CONFIG),
        ("llama", "tokenizer.model", LLAMA_OPTIONS, {}),
        ("llama", "tokenizer.model", LLAMA_OPTIONS | {"add_dummy_prefix": False}, LLAMA_CONFIG),
        ("llama", "tokenizer.model", {"model_type": "unigram"}, LLAMA_CONFIG),
        ("mistral", "tokenizer.model", LLAMA_OPTIONS, LLAMA_CONFIG),
        ("t5", "spiece.model", T5_OPTIONS, {}),
        ("t5", "spiece.model", T5_OPTIONS | {"byte_fallback": True}, {"tokenizer_class": "T5Tokenizer"}),
    ],
)
def test_ids_equal_sentencepieces(copy_checkpoint, name, filename, trainer_options, tokenizer_config):
    oracle = replace_tokenizer(
        directory := copy_checkpoint(name), filename, trainer_options, tokenizer_config
    )
    tokenizer = mti.load(directory, weights=False).tokenizer
    markers = {"add_bos": tokenizer_config.get("add_bos_token", False), "add_eos": name == "t5"}
    texts = [*TEXTS, "  an indented line"]
    assert tokenizer(texts).input_ids == oracle.encode(texts, **markers)
    assert tokenizer.decode(oracle.encode(TEXTS[0])) == oracle.decode(oracle.encode(TEXTS[0]))


def test_text_is_scored_as_its_sentencepiece_ids(copy_checkpoint):
    oracle = replace_tokenizer(directory := copy_checkpoint("llama"), "tokenizer.model", {}, LLAMA_CONFIG)
    lm = mti.load(directory)
    expected = mti.score(lm, [oracle.encode(CORPUS[0], add_bos=True)]).logprobs[0]
    assert mti.score(lm, CORPUS[0]).logprobs[0].tolist() == expected.tolist()


def test_a_damaged_file_is_named(copy_checkpoint):
    (directory := copy_checkpoint("mistral")).joinpath("tokenizer.model").write_text("not a protocol buffer")
    with pytest.raises(mti.MTIError, match=r"tokenizer\.model of .* is not a SentencePiece model"):
        mti.load(directory)


@pytest.mark.real
@pytest.mark.quick_xla
def test_flan_t5_tokenizes_the_same_without_its_tokenizer_json(tmp_path):
    complete = mti.load("google/flan-t5-small", weights=False)
    shutil.copytree(
        complete.folder, tmp_path / "t5", ignore=shutil.ignore_patterns("tokenizer.json", "*.safetensors")
    )
    (tmp_path / "t5" / "model.safetensors").touch()
    tokenizer = mti.load(tmp_path / "t5", weights=False).tokenizer
    texts = [*TEXTS, "The <extra_id_0> leaves at <extra_id_99>."]
    assert tokenizer(texts).input_ids == complete.tokenizer(texts).input_ids
    assert len(tokenizer) == len(complete.tokenizer)
