"""Answer and summary scores, against cases worked by hand and against rouge-score's word overlap."""

import random

import pytest
from rouge_score.rouge_scorer import RougeScorer

from mti_jax.metrics.text_overlap import exact_match, f1, rouge_l


@pytest.mark.parametrize(
    ("prediction", "references", "match", "overlap"),
    [
        ("The  Ferry!\n", ["ferry"], 1, 1),
        ("1,000", ["1000"], 1, 1),
        ("north-west", ["north west"], 0, 0),  # punctuation is removed, not replaced
        ("9 a.m.", ["9 am"], 1, 1),
        ("theatre", ["atre"], 0, 0),
        ("“ferry”", ["ferry"], 0, 0),  # only ASCII punctuation goes
        ("red ferry", ["ferry red"], 0, 1),
        ("red red ferry", ["red boat"], 0, 2 / 5),
        ("old red ferry", ["boat", "red ferry", "ferry"], 0, 4 / 5),
        ("ferry", ["boat", "a ferry"], 1, 1),
        ("", ["ferry"], 0, 0),
        ("the", ["a"], 1, 0),  # v1.1 gives no F1 to two empty answers; v2.0 does
    ],
)
def test_squad_scores(prediction, references, match, overlap):
    assert exact_match(prediction, references) == match
    assert f1(prediction, references) == pytest.approx(overlap)


def test_f1_of_normalized_words_is_rouge_1():
    oracle, draw = RougeScorer(["rouge1"]), random.Random(0)
    for _ in range(200):
        one, other = (" ".join(draw.choices(["x", "y", "z", "7"], k=draw.randrange(7))) for _ in range(2))
        assert f1(one, [other]) == pytest.approx(oracle.score(other, one)["rouge1"].fmeasure)


@pytest.mark.parametrize(
    ("prediction", "reference", "plain", "hotpot"),
    [
        ("Yes.", "yes", 1, 1),
        ("yes it is", "yes", 0.5, 0),
        ("no", "No Doubt", 2 / 3, 0),
        ("noanswer", "noanswer given", 2 / 3, 0),
        ("no way", "No Doubt", 0.5, 0.5),
    ],
)
def test_a_verdict_gets_no_partial_credit(prediction, reference, plain, hotpot):
    assert f1(prediction, [reference]) == pytest.approx(plain)
    assert f1(prediction, [reference], yes_no=True) == pytest.approx(hotpot)


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        ("Boats sailing.", "boat sailed", 1),
        ("one two three four", "one three two", 4 / 7),
        ("red boat\nold port", "old port\nred boat", 0.5),  # rougeLsum would give 1
        ("", "boat", 0),
    ],
)
def test_rouge_l(prediction, reference, expected):
    assert rouge_l(prediction, reference) == pytest.approx(expected)
