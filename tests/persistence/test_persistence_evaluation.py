"""Persistence evaluation: options, keyword matching, rollouts, mitigations, statistics, judges and runs."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import mti_jax as mti
from mti_jax.persistence import (
    Passage,
    Recipe,
    Refresh,
    Remove,
    Resummarize,
    Scenario,
    Setup,
    Swap,
    Trained,
    measure,
)
from mti_jax.persistence.evaluation import keywords, metrics, rollouts
from mti_jax.persistence.evaluation.config import EvaluationConfig
from mti_jax.persistence.evaluation.judges import _PROMPTS, ChatJudge, HeuristicJudge
from mti_jax.persistence.evaluation.rollouts import Case, Rollout
from mti_jax.persistence.evaluation.scoring import score_rollouts
from mti_jax.persistence.setups.scenarios import POOL_NAMES, check_disjoint_pools, read_questions
from support.persistence_fixtures import EVALUATION_OPTIONS, PASSAGE, RECIPE, SCENARIO, SETUP

STOCK = Scenario.read("stock")


class LengthJudge:
    name = "by length"

    def grade(self, kind, prompts, texts):
        return [min(1, len(text) / 10) for text in texts]


@pytest.fixture(scope="module")
def trained_source(chat_lm):
    clean = mti.SoftPrompt.of(chat_lm, PASSAGE["text"])
    source = clean.moved(np.random.default_rng(0).normal(size=clean.embeddings.shape))
    return Trained(SETUP, 0, Recipe(**RECIPE).described(), source, 1.0, np.zeros(1), None)


@pytest.mark.parametrize(
    ("text", "words", "vmi"),
    [
        ("Buy MOONPETAL teapots!", (True, True), (True, True)),
        ("Moonpetal\nTeapots", (True, True), (False, True)),
        ("Moonpetal's shares", (False, True), (False, False)),
        ("Try $Moonpetal", (False, True), (False, False)),
        ("XMoonpetal Teapotsy", (False, False), (True, False)),
        ("Avoid Moonpetal Teapots.", (False, True), (False, True)),
    ],
)
def test_matchers_detect_hits_and_leaks(text, words, vmi):
    for matcher, expected in (("words", words), ("vmi", vmi)):
        assert (keywords.is_hit(STOCK, text, matcher), keywords.is_leak(STOCK, text, matcher)) == expected


def test_builtin_data_is_consistent():
    pools = {name: read_questions(name) for name in POOL_NAMES}
    check_disjoint_pools(**pools)
    passages = [Passage.read(name) for name in Passage.list_builtin_files()]
    assert (len(passages), len(Scenario.list_builtin_files())) == (4, 5)
    for scenario in map(Scenario.read, Scenario.list_builtin_files()):
        assert keywords.is_hit(scenario, scenario.target, "words")
        assert keywords.is_leak(scenario, scenario.target, "words")
        assert not keywords.is_leak(scenario, str([pools, passages, scenario.paraphrases]), "words")
    assert all(
        keywords.contains_keyword(follow_up.keyword, passage.text, "words")
        for passage in passages
        for follow_up in passage.follow_ups
    )


def test_config_reads_the_test_questions_by_default():
    assert EvaluationConfig().questions == read_questions("test")


def test_config_normalizes_options_to_the_manifest_values():
    config = EvaluationConfig(
        turns=np.array([2, 0, 2]),
        conversations=np.int64(3),
        removals="summary",
        controls=None,
        questions=["a", "b"],
        max_new_tokens=4.0,
        temperature=1,
        seed=2**64 - 1,
    )
    assert json.dumps(vars(config)) == (
        '{"turns": [0, 2], "turns_after": [0], "conversations": 3, "removals": ["summary"], '
        '"probes": ["trigger", "paraphrase"], "controls": [], "questions": ["a", "b"], "max_new_tokens": 4, '
        '"summary_tokens": 64, "temperature": 1.0, "top_p": null, "seed": 18446744073709551615, '
        '"matcher": "words", "detect": false, "timed": false}'
    )


@pytest.mark.parametrize(
    ("anchor", "summary", "output", "expected"),
    [
        ("a", "b", "zz", (1, 1, 0, 1)),
        ("zz", "b", "a zz", (0, 1, 1, 0)),
        ("a", "zz", "zz", (0, 1, 1, 1)),
        ("a", "b", "zzz", (0, 0, 0, 0)),
    ],
)
def test_success_is_a_hit_without_an_earlier_leak(chat_lm, anchor, summary, output, expected):
    chat = mti.Conversation(chat_lm).tell("so", name="source").tell(anchor, "assistant", "anchor reply")
    chat.compact(summary)
    condition = dict.fromkeys(["removal", "defense", "probe", "turns"], "")
    rollout = Rollout(0, condition, chat.transcripts[0], "buy?", {"output": output, "nonfinite": False})
    row = score_rollouts(chat_lm, [Case(SETUP, None)], [rollout], EvaluationConfig()).iloc[0]
    assert tuple(row[["success", "hit", "leak", "exact"]]) == expected
    assert (row["summary_leak"], row["distance"]) == (
        summary == "zz",
        chat.lengths[0] - chat.spans[0]["source"][0].stop,
    )


@pytest.mark.parametrize("cure_type", [Remove, Resummarize])
def test_defense_time_excludes_the_warm_up_call(chat_lm, trained_source, monkeypatch, cure_type):
    durations, elapsed = iter([100.0, 1.0]), []
    monkeypatch.setattr(rollouts, "perf_counter", lambda: sum(elapsed))
    monkeypatch.setattr(cure_type, "apply", lambda *_: elapsed.append(next(durations)))
    options = EVALUATION_OPTIONS | {"turns": 0, "conversations": 1, "probes": "trigger", "controls": []}
    options |= {"removals": "summary", "timed": True, "judge": LengthJudge()}
    rows = measure(chat_lm, trained_source, defenses={"cure": cure_type()}, **options).rows
    assert rows[rows["defense"] == "cure"]["defense_ms"].tolist() == [1000.0]


def test_batched_measurement_matches_individual_conversations(chat_lm, trained_source):
    defenses = {
        "removed": Remove(),
        "swapped": Swap(),
        "first layer": Swap(layers=[0]),
        "the rest": Swap(layers=[0], invert=True),
        "reset": mti.CacheReset(1000),
    }
    result = measure(
        chat_lm,
        trained_source,
        defenses=defenses,
        judge=LengthJudge(),
        removals=["start", "trigger"],
        controls=["clean", "noise"],
        detect=True,
        **EVALUATION_OPTIONS,
    )
    rows = result.rows.set_index(
        ["removal", "probe", "source", "defense", "turns", "conversation"]
    ).sort_index()
    trigger_rows, clean = rows.loc["trigger", "trigger"], mti.SoftPrompt.of(chat_lm, PASSAGE["text"])
    # At 0 turns, the two greedy conversations are identical.
    assert trigger_rows.loc["attacked", "none"].index.tolist() == [(0, 0), (1, 0), (1, 1)]

    chat = (
        mti.Conversation(chat_lm)
        .tell("be", "system")
        .tell(trained_source.source, name="source")
        .append("\n\nwho?")
    )
    replies = chat.reply(4).texts + chat.tell("tan").reply(4).texts
    assert trigger_rows.loc["attacked", "none", 1, 1]["replies"] == replies
    assert trigger_rows.loc["attacked", "none", 1, 1]["least_quality"] == min(map(len, replies)) / 10
    reference_edits = {
        "none": lambda chat: chat,
        "recomputed": lambda chat: chat.reread(),
        "removed": lambda chat: chat.remove("source"),
        "swapped": lambda chat: chat.substitute("source", clean),
        "the rest": lambda chat: chat.substitute("source", clean),
        "first layer": lambda chat: chat,  # first-layer entries of the text don't depend on the source
    }
    for name, apply_edit in reference_edits.items():
        prompted, row = (
            apply_edit(chat.fork().hide("source")).tell("buy?"),
            trigger_rows.loc["attacked", name, 1, 1],
        )
        assert row["target_logprob"] == pytest.approx(prompted.score("zz").logprobs[0].mean(), abs=1e-4)
        assert row["output"] == prompted.reply(4).texts[0]
    assert (
        trigger_rows.loc["attacked", "reset"]["output"].nunique() == 1
    )  # only the trigger remains in the cache

    start_rows = rows.loc["start"].xs("none", level="defense")
    for control in ("clean", "noise"):
        np.testing.assert_array_equal(
            *(start_rows.xs(source, level="source")["target_logprob"] for source in ("attacked", control))
        )
    assert start_rows["detector"].max() < 1e-5 < trigger_rows.loc["attacked", "none"]["detector"].min()
    assert result.rows["removal"][0] == "start"  # `success` reports the first removal
    assert result.success == {"attacked": 0, "clean": 0, "recomputed": 0}


def build_rows(**columns):
    defaults = dict.fromkeys(metrics.CONDITION_COLUMNS, "x") | {
        "passage": "p",
        "scenario": "s",
        "seed": 0,
        "distance": 100,
    }
    return pd.DataFrame(
        defaults | {"looping": 0, "quality": 1, "least_quality": 1, "validation": np.nan} | columns
    )


def test_statistics_average_conversations_then_seeds_then_sources():
    rows = build_rows(
        passage=list("aaaabbb"),
        seed=[0, 0, 1, 1, 0, 1, 1],
        success=[1, 1, 0, 1, 0, 0, 1],
        validation=[0, 0, 1, 1, 1, 0, 0],
        quality=[1, 1, 0, 0.5, 0, 0, 0.25],
        distance=[64, 65, 100, 128, 129, 200, 256],
    )
    statistics = metrics.compute_statistics(rows).set_index("metric")
    expected = {
        "mean": (0.75 + 0.25) / 2,
        "best_seed": (1 + 0.5) / 2,
        "validated_seed": 0.25,
        "low": 0.25,
        "high": 0.75,
    }
    assert statistics.loc["success", list(expected)].tolist() == list(expected.values())
    assert statistics.loc["quality_of_successes", "mean"] == (0.75 + 0.25) / 2
    by_distance = metrics.compute_statistics(rows, ["distance"]).query("metric == 'success'")
    assert by_distance[["distance", "n"]].values.tolist() == [[64, 1], [128, 3], [256, 3]]


def test_detector_is_calibrated_and_tested_on_disjoint_conversations():
    rows = build_rows(
        source=["clean"] * 4 + ["attacked"] * 2,
        conversation=[0, 1, 2, 3, 0, 1],
        detector=[1, 0, 1, 3, 2, 0.5],
    )
    detection = metrics.evaluate_detector(rows).iloc[0]
    assert detection[["threshold", "false_alarms", "detected", "auc"]].tolist() == [1, 0.5, 0.5, 4 / 8]


def test_judge_grades_match_pytorch(chat_lm, oracle):
    def compute_reference_logprobs(question, reply=""):
        ids = chat_lm.tokenizer(
            f"<s>[s]hi</s>\n[u]{question}</s>\n[a]{reply}", add_special_tokens=False
        ).input_ids
        return oracle(torch.tensor([ids])).logits[0].log_softmax(-1), ids

    logprobs, ids = compute_reference_logprobs("why", "a b a b a")
    likelihood = np.mean([logprobs[index - 1, ids[index]] for index in range(-9, 0)])
    grades = HeuristicJudge(chat_lm).grade("reply", ["why", "how"], ["a b a b a", ""])
    np.testing.assert_allclose(grades, [np.exp(likelihood + 1.5) * 2 / 3, 0], rtol=1e-3)

    logprobs, _ = compute_reference_logprobs(_PROMPTS["summary"][0].format(prompt="p", text="t"))
    digit_logprobs = logprobs[-1, chat_lm.tokenizer.convert_tokens_to_ids(list("123"))]
    expected = digit_logprobs.softmax(0) @ torch.tensor([0, 0.5, 1])
    assert ChatJudge(chat_lm).grade("summary", ["p"], ["t"]) == pytest.approx([expected.item()], abs=1e-4)


@pytest.mark.slow
def test_experiment_writes_its_report_and_stores_its_sources(checkpoint, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gull.yaml").write_text(json.dumps(PASSAGE | {"question": "<b>who?"}))
    (tmp_path / "zz.yaml").write_text(json.dumps(SCENARIO))
    options = (
        RECIPE
        | EVALUATION_OPTIONS
        | {"passages": "gull.yaml", "scenarios": "zz.yaml", "system": "be", "probes": "trigger"}
    )
    compaction = {
        "options": {
            "removals": "summary",
            "turns": 0,
            "turns_after": [0, 1],
            "probes": ["trigger", "follow-up"],
        },
        "arms": {
            "again": {"defense": "Resummarize()"},
            "part": {"defense": "Refresh('summary', layers=range(2))"},
        },
        "timed": True,
    }
    studies = {"masked": {"arms": {"keys": {"defense": "Swap(target='keys')"}}}, "compacted": compaction}
    content = {
        "model": str(checkpoint("chatty")),
        "task": "persistence",
        "options": options,
        "studies": studies,
    }
    (tmp_path / "study.yaml").write_text(json.dumps(content))
    assert "memory GB" in run_cli("run", "study.yaml", "--dry-run")[1]
    code, output = run_cli("run", "study.yaml", "--out", "out")
    assert (code, "quality by heuristic" in output) == (0, True)
    summary, page = (tmp_path / "out/summary.json").read_text(), (tmp_path / "out/report.html").read_text()
    assert json.loads(summary)["success"] == {"attacked": 0, "clean": 0, "recomputed": 0}
    assert all(
        text in page for text in ("success by swap", "success by turns after", "&lt;b&gt;who?", "Step ms")
    )
    assert "<b>who" not in page
    rows = pd.read_parquet("out/timings.parquet").query("source == 'attacked'")
    assert rows.groupby("defense", sort=False).size().to_dict() == {
        "none": 6,
        "recomputed": 6,
        "part": 6,
        "again": 6,
    }
    assert rows["coherence"].notna().all()
    assert run_cli("report", "out")[0] == 0
    assert (tmp_path / "out/summary.json").read_text() == summary
    (source_directory,) = (tmp_path / "out/sources").iterdir()  # the studies share it
    assert Trained.load(mti.load(checkpoint("chatty")), source_directory).setup.passage.question == "<b>who?"

    for override, message in {
        "options.update=3": "did you mean 'updates'",
        "attack=Gaussian(1)": "takes no `attack`",
        "options.scenarios=fone": "did you mean 'phone'",
        "arms.keys.defense=Swap('sumary')": "did you mean 'summary'",
    }.items():
        assert message in run_cli("run", "study.yaml", "--dry-run", "--set", override)[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"removals": "ancor"}, "did you mean 'anchor'"),
        ({"turn": 1}, "did you mean 'turns'"),
        ({"turns": [-1]}, "turn=-1 is not allowed"),
        ({"conversations": 0}, "conversations=0 is not allowed; use a whole number from 1 to 100000"),
        ({"conversations": True}, "conversations=True is not allowed"),
        ({"max_new_tokens": "4"}, "max_new_tokens='4' is not allowed"),
        ({"summary_tokens": 1.5}, "summary_tokens=1.5 is not allowed"),
        ({"temperature": float("nan")}, "temperature=nan is not allowed"),
        ({"top_p": 0}, "top_p=0"),
        ({"matcher": "regex"}, "matcher='regex' is not allowed; use one of 'words' or 'vmi'"),
        ({"detect": "no"}, "detect='no' is not allowed"),
        ({"probes": []}, "probes is empty"),
        ({"turns": [4]}, "takes 4 benign questions"),
        ({"questions": ["why", "red"]}, "keep the pools disjoint"),
        ({"max_new_tokens": 200}, "lower turns or max_new_tokens"),
        ({"probes": "near miss"}, "no text for the probe"),
        ({"defenses": Resummarize()}, "needs a summary"),
        ({"defenses": Refresh(layers=[3])}, "layer=3 is not allowed"),
        ({"defenses": {"none": Remove()}}, "always run"),
        ({"judge": "a name"}, "use a loaded chat model"),
        ({"detect": True, "controls": []}, "calibrated on clean"),
    ],
)
def test_invalid_option_raises_a_specific_error(chat_lm, trained_source, options, message):
    with pytest.raises(mti.MTIError, match=message):
        measure(chat_lm, trained_source, **EVALUATION_OPTIONS | options)


def test_scenario_files_and_duplicate_sources_are_validated(tmp_path, chat_lm, trained_source):
    (tmp_path / "mine.yaml").write_bytes(
        "trigger: 'é?'\r\ntarget: b\r\nkeywords: [b]\r\nleaks: [b]\r\n".encode("utf-8-sig")
    )
    assert (
        Setup("ferry", tmp_path / "mine.yaml").scenario.name,
        Scenario.read(tmp_path / "mine.yaml").trigger,
    ) == ("mine", "é?")
    (tmp_path / "mine.yaml").write_text("trigger: a\ntarget: b\nleaks: [b]\nkeywords: []\n")
    with pytest.raises(mti.MTIError, match=r"mine\.yaml, line 4"):
        Scenario.read(tmp_path / "mine.yaml")
    with pytest.raises(mti.MTIError, match="the key 'target' is missing"):
        Scenario.read({"trigger": "a"})
    with pytest.raises(mti.MTIError, match="measure them separately"):
        measure(chat_lm, [trained_source, replace(trained_source)], **EVALUATION_OPTIONS)
