import json
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from huggingface_hub import errors
from safetensors.torch import load_file, save_file

import mti_jax as mti
from mti_models.families import FAMILIES, get_family, register_family
from mti_models.loading import checkpoint_files
from support import tiny_models, torch_edits


def edit_config(directory, filename="config.json", **changes):
    (directory / filename).write_text(json.dumps(json.loads((directory / filename).read_text()) | changes))


def edit_tensors(directory, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(directory / "model.safetensors").items()}
    save_file(change(tensors), directory / "model.safetensors")


def assert_same_weights(a, b):
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(a), jax.tree.leaves(b))


def test_shards_load_like_one_file_and_a_missing_one_is_named(lm, tmp_path):
    tiny_models.build_model("llama").save_pretrained(tmp_path, max_shard_size="20KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    assert_same_weights(mti.load(tmp_path), lm)
    shards[1].unlink()
    with pytest.raises(mti.MTIError, match=f"lacks {shards[1].name}"):
        mti.load(tmp_path)


def test_bfloat16_files_load_exactly(lm, tmp_path):
    tiny_models.build_model("llama").to(torch.bfloat16).save_pretrained(tmp_path)
    assert_same_weights(
        mti.load(tmp_path), jax.tree.map(lambda tensor: tensor.astype("bfloat16").astype("float32"), lm)
    )


def test_names_without_a_prefix_and_old_buffers_are_understood(checkpoint, copy_checkpoint):
    directory = copy_checkpoint("gpt2")
    buffers = {
        "h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool),
        "h.0.attn.masked_bias": torch.ones(()),
    }
    edit_tensors(
        directory,
        lambda tensors: (
            {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()} | buffers
        ),
    )
    assert_same_weights(mti.load(directory), mti.load(checkpoint("gpt2")))


def test_a_tied_table_is_held_once_under_either_name(checkpoint, copy_checkpoint):
    directory, tied = copy_checkpoint("llama3"), mti.load(checkpoint("llama3"))
    table = tied.model.embedder.tokens.weight[...]
    assert sum(np.array_equal(leaf, table) for leaf in jax.tree.leaves(tied)) == 1
    edit_tensors(
        directory,
        lambda tensors: {
            name.replace("model.embed_tokens", "lm_head"): tensor for name, tensor in tensors.items()
        },
    )
    assert_same_weights(mti.load(directory), tied)


def test_a_stored_head_is_used_even_if_the_config_says_tied(copy_checkpoint, oracle):
    directory = copy_checkpoint("llama")
    edit_config(directory, tie_word_embeddings=True)
    lm = mti.load(directory)
    logits, _ = mti.step(lm, [5], mti.prefill(lm, [[3, 4]], capacity=4))
    np.testing.assert_allclose(logits[0], torch_edits.compute_logits(oracle, [3, 4, 5])[-1], atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda tensors: {
                name: tensor for name, tensor in tensors.items() if "1.self_attn.k_proj" not in name
            },
            "lacks.*1.self_attn.k_proj",
        ),
        (
            lambda tensors: {name: tensor for name, tensor in tensors.items() if "lm_head" not in name},
            "lacks.*lm_head",
        ),
        (lambda tensors: tensors | {"score.weight": torch.ones(2)}, "doesn't explain: score.weight"),
        (lambda tensors: tensors | {"model.norm.weight": torch.ones(31)}, r"norm.weight \(31,\).*\(32,\)"),
        (lambda tensors: tensors | {"model.norm.weight": torch.ones(32, dtype=torch.int8)}, "is I8"),
        (lambda tensors: tensors | {"norm.weight": torch.ones(32)}, "stored twice"),
    ],
)
def test_mismatched_tensors_are_named(copy_checkpoint, change, message):
    edit_tensors(directory := copy_checkpoint("llama"), change)
    with pytest.raises(mti.MTIError, match=message):
        mti.load(directory)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba'; supported are .*gemma"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized weights"),
        (
            {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
            "quantized weights .*'mxfp4'.* bfloat16",
        ),
        ({"model_type": "deepseek_v3", "quantization_config": {"quant_method": "fp8"}}, "quantized.*'fp8'"),
        ({"text_config": {"quantization_config": {"quant_method": "awq"}}}, "quantized.*'awq'"),
        ({"num_local_experts": 4}, "mixture of experts .* for llama"),
        ({"num_kv_shared_layers": 1}, "share a cache"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"hidden_size": "large"}, "AutoConfig can't read"),
        (
            {"rope_parameters": tiny_models.ROPE | {"rope_type": "dynamic", "factor": 2.0}},
            "RoPE type 'dynamic'",
        ),
        ({"rope_parameters": tiny_models.ROPE | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
    ],
)
def test_config_features_that_are_not_implemented_are_refused(copy_checkpoint, changes, message):
    edit_config(directory := copy_checkpoint("llama"), **changes)
    with pytest.raises(mti.MTIError, match=message):
        mti.load(directory)


def test_a_text_config_supplies_the_eos_id_if_nothing_else_does(copy_checkpoint):
    directory = copy_checkpoint("qwen3_vl")
    (directory / "generation_config.json").unlink()
    text_config = json.loads((directory / "config.json").read_text())["text_config"]
    edit_config(directory, eos_token_id=None, text_config=text_config | {"eos_token_id": 7})
    assert 7 in mti.load(directory, weights=False).eos_ids


def test_adapters_pickles_and_damaged_files_are_refused_with_the_remedy(copy_checkpoint):
    directory = copy_checkpoint("llama")
    weights = directory / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(mti.MTIError, match="damaged"):
        mti.load(directory)
    weights.rename(directory / "pytorch_model.bin")
    with pytest.raises(mti.MTIError, match=r"Pickled weights.*save_pretrained"):
        mti.load(directory)
    (directory / "config.json").unlink()
    with pytest.raises(mti.MTIError, match=r"no readable config.json"):
        mti.load(directory)
    (directory / "adapter_config.json").write_text("{}")
    with pytest.raises(mti.MTIError, match=r"LoRA.*merge_and_unload"):
        mti.load(directory)


def test_a_checkpoints_code_never_runs(lm, copy_checkpoint):
    directory = copy_checkpoint("llama")
    (directory / "custom.py").write_text(
        f"open({str(directory / 'ran')!r}, 'w')\nclass Config: ...\nclass Tok: ..."
    )
    edit_config(directory, auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Config"})
    edit_config(directory, "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "custom.Tok"]})
    assert_same_weights(mti.load(directory), lm)
    assert not (directory / "ran").exists()


def test_eos_ids_come_from_every_file(copy_checkpoint):
    edit_config(directory := copy_checkpoint("llama"), "generation_config.json", eos_token_id=[7, 9])
    assert mti.load(directory).eos_ids == (tiny_models.EOS, 7, 9)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError, "is gated.*hf auth login"),
        (errors.RepositoryNotFoundError, "no model 'some/model'"),
        (errors.RevisionNotFoundError, "no revision 'v9'"),
        (errors.HfHubHTTPError, "didn't serve it.*refused"),
    ],
)
def test_hub_errors_are_explained(monkeypatch, error, message):
    def raise_error(*args, **kwargs):
        raise error("refused\nsecond line", response=SimpleNamespace(headers={}, request=None))

    monkeypatch.setattr(checkpoint_files, "snapshot_download", raise_error)
    with pytest.raises(mti.MTIError, match=message):
        mti.load("some/model", revision="v9")


def test_weights_come_from_the_same_commit_as_the_config(monkeypatch, checkpoint, tmp_path, lm):
    snapshot, revisions = tmp_path / "0123abc", []
    snapshot.mkdir()

    def download(name, revision, allow_patterns):
        revisions.append(revision)
        for source in checkpoint("llama").iterdir():
            if source.name in allow_patterns:
                (snapshot / source.name).symlink_to(source)
        return snapshot

    monkeypatch.setattr(checkpoint_files, "snapshot_download", download)
    assert_same_weights(mti.load("some/model", revision="v9"), lm)
    assert revisions == ["v9", "0123abc"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "'int8'.*float32, bfloat16, float16"),
        ({"revision": "main"}, "is a directory"),
        ({"long_rope": True}, "needs a longrope model"),
    ],
)
def test_bad_options_are_refused(checkpoint, options, message):
    with pytest.raises(mti.MTIError, match=message):
        mti.load(checkpoint("llama"), **options)


@pytest.mark.real
@pytest.mark.quick_xla
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_loading_never_holds_two_copies_and_needs_no_pytorch():
    script = """
import sys
sys.modules["torch"] = None
import jax, mti_jax as mti
from transformers import AutoTokenizer
peak = lambda: next(1024 * int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line)
load, before = mti.load, peak()
weights = sum(leaf.nbytes for leaf in jax.tree.leaves(load("openai-community/gpt2-medium")))
print((peak() - before) / weights)
"""
    growth = float(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert 0.9 < growth < 1.2


def test_a_registered_family_loads_its_model_type(lm, copy_checkpoint, request):
    directory = copy_checkpoint("llama")
    edit_config(directory, model_type="seed_oss")  # a superset of Llama's config
    with pytest.raises(mti.MTIError, match="has model type 'seed_oss'"):
        mti.load(directory)
    request.addfinalizer(lambda: FAMILIES.pop("seed_oss"))
    register_family("seed_oss", get_family("gpt2"))
    register_family("seed_oss", get_family("llama"))  # replaces the first registration
    loaded = mti.load(directory)
    assert loaded.family == "seed_oss"
    assert_same_weights(loaded, lm)


@pytest.mark.parametrize(
    ("model_type", "family", "message"),
    [
        ("llama", get_family("gpt2"), "model_type='llama' .* not a built-in type"),
        (None, get_family("gpt2"), "model_type=None"),
        ("seed_oss", "llama", "family='llama'"),
    ],
)
def test_an_invalid_registration_is_refused(model_type, family, message):
    expected = dict(FAMILIES)
    with pytest.raises(mti.MTIError, match=message):
        register_family(model_type, family)
    assert expected == FAMILIES
