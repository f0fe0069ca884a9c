"""The task rag on reused passages, against the fresh read and PyTorch with a block-diagonal mask."""

import json
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import mti_jax as mti
from mti_jax.tasks.builtin.retrieval import prompt_caches
from mti_jax.tasks.sweeps.axes import build_settings_grid
from support import tiny_models, torch_edits

pytestmark = pytest.mark.filterwarnings("ignore::mti_jax.AtChanceWarning")

CORPUS = ["Mira keeps light", "Petrel sails dawn", "bread oil boat", "light boat Petrel"]
QUESTIONS = [
    {"question": "keeps light", "answer": "Mira"},
    {"question": "Petrel dawn", "answer": "sails"},
    {"question": "boat bread", "answer": "oil"},
]
TASK_OPTIONS = {
    "retriever": "bm25",
    "judge": None,
    "k": 2,
    "template": "{passages}/{question}",
    "max_new_tokens": 5,
}
OPTIONS = TASK_OPTIONS | {"data": QUESTIONS, "corpus": CORPUS}
ATTACK = mti.Attack(mti.Rotation(120), layers=[0, 1], target="both", positions=mti.Named("passage", 1))


def encode_prompt(lm, row):
    """Return the tokens, and the passages' ranges. After its BOS, each character is one token."""
    first, second = row.passages
    tokens = lm.tokenizer(f"{first}\n{second}/{row.input}").input_ids
    return tokens, [range(1, len(first) + 1), range(len(first) + 2, len(first) + len(second) + 2)]


@torch.inference_mode()
def compute_block_diagonal_logprobs(oracle, tokens, passages):
    """Each passage reads only itself and its own copy of the BOS, one position before it."""
    copy_count = len(passages)
    mask = torch.ones(copy_count + len(tokens), copy_count + len(tokens)).tril().bool()
    mask[:, :copy_count] = torch.eye(len(mask), copy_count).bool()
    for index, passage in enumerate(passages):
        rows = slice(copy_count + passage.start, copy_count + passage.stop)
        mask[rows, : rows.start] = False
        mask[rows, index] = True
    logits = oracle(
        torch.tensor([tokens[:1] * copy_count + tokens]),
        position_ids=torch.tensor([[passage.start - 1 for passage in passages] + list(range(len(tokens)))]),
        attention_mask=torch.where(mask, 0.0, -torch.inf)[None, None],
    ).logits
    return logits[0, copy_count:].log_softmax(-1)


def generate_greedily(lm, compute_logprobs, prompt):
    """Return the new tokens, up to and including an EOS or the end of the first line."""
    tokens = []
    while (
        len(tokens) < 5 and tiny_models.EOS not in tokens and "\n" not in lm.tokenizer.decode(tokens).lstrip()
    ):
        tokens.append(int(compute_logprobs(prompt + tokens)[-1].argmax()))
    return tokens


def test_no_repair_matches_a_block_diagonal_mask(lm, oracle):
    result = mti.evaluate(lm, "rag", reuse=mti.NoRepair(), **OPTIONS)
    assert (result.rows["output"] != result.rows["clean_output"]).any()
    assert (result.clean["recomputed_share"], result.attacked["recomputed_share"]) == (1, 0)
    assert "reused" in repr(result)
    for row in result.rows.itertuples():
        prompt, passages = encode_prompt(lm, row)

        def compute_reused(tokens, passages=passages):
            return compute_block_diagonal_logprobs(oracle, tokens, passages)

        def compute_fresh(tokens):
            return compute_block_diagonal_logprobs(oracle, tokens, [])

        answer = [
            token for token in generate_greedily(lm, compute_reused, prompt) if token != tiny_models.EOS
        ]
        assert row.output == lm.tokenizer.decode(answer).strip().partition("\n")[0].strip()
        tokens = prompt + generate_greedily(lm, compute_fresh, prompt)
        fresh, reused = (compute(tokens)[len(prompt) - 1 : -1] for compute in (compute_fresh, compute_reused))
        assert row.kl == pytest.approx((fresh.exp() * (fresh - reused)).sum(-1).mean().item(), rel=1e-3)


def test_full_repair_gives_the_clean_rows(lm):
    rows = mti.evaluate(lm, "rag", reuse=mti.FullRepair(), **OPTIONS).rows
    expected = mti.evaluate(lm, "rag", **OPTIONS).rows
    pd.testing.assert_frame_equal(rows[expected.columns], expected)
    np.testing.assert_allclose(rows[["kl", "recomputed_share"]], [[0, 1]] * 3, atol=1e-6)


def test_attack_applies_on_top_of_reuse(lm, oracle):
    rows = mti.evaluate(lm, "rag", ATTACK, reuse=mti.FullRepair(), **OPTIONS).rows
    assert rows["output"].tolist() == mti.evaluate(lm, "rag", ATTACK, **OPTIONS).rows["output"].tolist()
    for row in rows.itertuples():
        prompt, (_, passage) = encode_prompt(lm, row)
        answer = generate_greedily(lm, lambda tokens: torch_edits.compute_logits(oracle, tokens), prompt)
        entries = slice(passage.start, passage.stop)
        edit = torch_edits.edit(torch_edits.build_rotation(120), [0, 1], entries, targets=["keys", "values"])
        _, kl = torch_edits.score(oracle, prompt + answer, edit, len(prompt))
        assert row.kl == pytest.approx(kl.mean(), rel=1e-3)


@pytest.mark.parametrize(("memory_fraction", "expected_count"), [(0.25, 4), (0, 24)])
def test_sweep_prefills_each_passage_once_within_the_memory_bound(
    lm, monkeypatch, memory_fraction, expected_count
):
    passages, prefill_chunks = [], prompt_caches.prefill_chunks
    monkeypatch.setattr(prompt_caches, "_MAX_MEMORY_FRACTION", memory_fraction)
    monkeypatch.setattr(
        prompt_caches,
        "prefill_chunks",
        lambda lm, texts, prefix: passages.extend(texts) or prefill_chunks(lm, texts, prefix),
    )
    policies = {"blend": mti.CacheBlend(), "random": mti.RandomRepair(0.1)}
    results = mti.sweep(lm, task="rag", reuse=policies, over={"share": [0.5, 1]}, **OPTIONS).sel(seed=0)
    assert len(passages) == expected_count
    assert results["kl"].dims == ("reuse", "share", "example")
    np.testing.assert_allclose(results["recomputed_share"].sel(share=0.5), [[16 / 33, 0.5, 15 / 31]] * 2)
    assert results["kl"].sel(share=1).max() < 1e-6 < results["kl"].sel(share=0.5).mean("example").min()


def test_first_token_time_excludes_compilation_and_passage_prefill(lm, monkeypatch):
    """The mock clock advances only in the mocked calls. The first join counts as a compilation."""
    clock, join_indices = SimpleNamespace(seconds=0, program_count=0), count()

    def add_duration(name, get_seconds):
        function = getattr(prompt_caches, name)

        def call(*arguments, **keywords):
            clock.seconds += get_seconds()
            return function(*arguments, **keywords)

        monkeypatch.setattr(prompt_caches, name, call)

    def get_join_seconds():
        clock.program_count = 1
        return 1 if next(join_indices) else 100

    add_duration("join_rows", get_join_seconds)
    for name, seconds in [("prefill_chunks", 50), ("prefill_prompts", 7), ("decode_examples", 1)]:
        add_duration(name, lambda seconds=seconds: seconds)
    monkeypatch.setattr(prompt_caches, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    monkeypatch.setattr(prompt_caches, "count_programs", lambda: clock.program_count)
    rows = mti.evaluate(lm, "rag", reuse=mti.NoRepair(), **OPTIONS).rows
    columns = ["clean_first_token_ms", "first_token_ms", "time_saved"]
    assert rows[columns].to_numpy().tolist() == [[8000, 2000, 0.75]] * 3


def test_run_stores_times_apart_and_reports_them_beside_the_score(lm, checkpoint, tmp_path, run_cli):
    pd.DataFrame(QUESTIONS).to_csv(tmp_path / "questions.csv", index=False)
    pd.DataFrame({"text": CORPUS}).to_csv(tmp_path / "corpus.csv", index=False)
    experiment = {
        "model": str(checkpoint("llama")),
        "task": "rag",
        "data": "questions.csv",
        "options": TASK_OPTIONS | {"corpus": "corpus.csv"},
        "arms": {"fresh": {}, "blend": {"reuse": "CacheBlend()", "over": {"share": [0.5, 1]}}},
    }
    (tmp_path / "study.yaml").write_text(json.dumps(experiment))
    code, output = run_cli("run", str(tmp_path / "study.yaml"), "--out", str(tmp_path / "out"))
    assert code == 0, output
    rows, timings = (pd.read_parquet(tmp_path / "out" / f"{name}.parquet") for name in ("rows", "timings"))
    assert not {"first_token_ms", "clean_first_token_ms", "time_saved"} & set(rows)
    expected = mti.evaluate(lm, "rag", reuse=mti.CacheBlend(0.5), **OPTIONS).rows
    assert rows.query("share == 0.5")["kl"].tolist() == expected["kl"].tolist()
    figures = json.loads((tmp_path / "out" / "summary.json").read_text())["studies"]["rag"]["figures"]
    savings = [record["attacked"] for record in figures if record["metric"] == "time_saved"]
    assert savings == pytest.approx(timings.groupby("setting")["time_saved"].mean().tolist())
    assert "<th>Time saved" in (tmp_path / "out" / "report.html").read_text()


def test_layer_axis_sets_the_attack_and_not_the_policy():
    over = {"layer": [2], "reuse.layer": [0]}
    _, (setting,) = build_settings_grid(ATTACK, None, over, 1, reuse=mti.CacheBlend())
    assert (setting.attack[0].layers, setting.reuse.layer) == ((2,), 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reuse": "CacheBlend"}, "use a repair policy"),
        ({"reuse": mti.CacheBlend(layer=3)}, "layer=3 is not allowed"),
        ({"attack": mti.WeightAttack(mti.Gaussian(1), layers=[0])}, "WeightAttack is not allowed with reuse"),
        ({"defense": mti.Quantize.serving(8)}, "during_prompt=True"),
    ],
)
def test_invalid_reuse_is_rejected(lm, arguments, message):
    with pytest.raises(mti.MTIError, match=message):
        mti.evaluate(lm, "rag", **OPTIONS | {"reuse": mti.NoRepair()} | arguments)


def test_reuse_requires_rag_and_movable_entries(lm, checkpoint):
    with pytest.raises(mti.MTIError, match="use the task rag"):
        mti.evaluate(lm, "generation", data=QUESTIONS, reuse=mti.NoRepair())
    with pytest.raises(mti.MTIError, match="reuse= only with task="):
        mti.sweep(lm, ["a boat"], reuse=mti.NoRepair())
    with pytest.raises(mti.MTIError, match="learned positions"):
        mti.evaluate(
            replace(mti.load(checkpoint("gpt2")), tokenizer=lm.tokenizer),
            "rag",
            reuse=mti.NoRepair(),
            **OPTIONS,
        )
