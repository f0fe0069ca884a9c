"""Text metrics and matchers in any script, against hand-computed values and the official English scores."""
# ruff: noqa: RUF001

import re
import string
import unicodedata
from collections import Counter
from functools import partial

import bm25s
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from mti_jax.metrics.text_overlap import exact_match, f1, matches_with_numbers, mentions, rouge_l
from mti_jax.persistence.evaluation.judges import compute_distinct_trigram_ratio
from mti_jax.persistence.evaluation.keywords import MATCHERS
from mti_jax.tasks.builtin.retrieval.retrievers import Retriever, _tokenize_for_bm25

decompose = partial(unicodedata.normalize, "NFD")
OFFICIAL_ROUGE = RougeScorer(["rougeL"], use_stemmer=True)
FRAGMENTS = ["a", "An", "the", "Boats", "sailing", "1,000", "x_y", " ", " ", "\n", *".-'$“”’–—…£°½²\xa0"]
english_texts = st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join)


def tokenize_like_squad(text):
    text = "".join(character for character in text.lower() if character not in string.punctuation)
    return re.sub(r"\b(a|an|the)\b", " ", text).split()


@settings(deadline=None, derandomize=True, database=None)
@given(english_texts, english_texts)
def test_english_gets_the_official_scores(prediction, reference):
    predicted, expected = tokenize_like_squad(prediction), tokenize_like_squad(reference)
    shared = sum((Counter(predicted) & Counter(expected)).values())
    assert exact_match(prediction, [reference]) == (predicted == expected)
    assert f1(prediction, [reference]) == pytest.approx(shared and 2 * shared / len(predicted + expected))
    assert rouge_l(prediction, reference) == OFFICIAL_ROUGE.score(reference, prediction)["rougeL"].fmeasure
    assert _tokenize_for_bm25([prediction]) == bm25s.tokenize(
        [prediction], token_pattern=r"\w+", return_ids=False, show_progress=False
    )


@pytest.mark.parametrize(
    ("prediction", "reference"),
    [
        ("«Паром» — ушёл!", "паром ушёл"),
        ("“паром”", "паром"),
        ("ΟΔΌΣ", "οδός"),
        ("القاهرة؟", "القاهرة"),
        ("नई दिल्ली।", "नई दिल्ली"),
        ("「東京」。", "東京"),
        ("北京 大学", "北京大学"),
        ("ｶﾞｲﾄﾞ", "ガイド"),
        ("Ｐａｒｉｓ！", "Paris"),
        ("42。", "42"),
        ("กรุงเทพ\u200bมหานคร", "กรุงเทพมหานคร"),
        (decompose("à Genève"), "à Genève"),
        (decompose("서울"), "서울"),
        ("„STRASSE“", "Straße"),
        ("İstanbul", "istanbul"),
        ("¿Dónde?", "dónde"),
    ],
)
def test_equivalent_texts_score_one(prediction, reference):
    assert exact_match(prediction, [reference]) == f1(prediction, [reference]) == 1
    assert rouge_l(prediction, reference) == 1
    assert matches_with_numbers(prediction, reference)


@pytest.mark.parametrize(
    ("prediction", "reference", "expected_f1", "expected_rouge"),
    [
        ("паром ушёл рано утром", "утром паром ушёл", 6 / 7, 4 / 7),
        ("το πλοίο", "το τρένο", 1 / 2, 1 / 2),
        ("غادرت العبارة الميناء", "العبارة", 1 / 2, 1 / 2),
        ("काम", "कीमा", 0, 0),  # the same consonants
        ("नई दिल्ली", "दिल्ली", 2 / 3, 2 / 3),
        ("北京大学", "大学在北京", 8 / 9, 4 / 9),
        ("2008年", "2009年", 1 / 2, 1 / 2),
        ("ข้าว", "ข่าว", 2 / 3, 2 / 3),  # the tone mark differs
        ("schön", "schün", 0, 0),
        (decompose("à Paris"), "Paris", 2 / 3, 2 / 3),  # "à" is no English article
        ("boats паром", "boat поезд", 0, 1 / 2),
        ("10² м", "102 м", 1 / 2, 1 / 2),
    ],
)
def test_partial_overlap(prediction, reference, expected_f1, expected_rouge):
    assert exact_match(prediction, [reference]) == 0
    assert f1(prediction, [reference]) == pytest.approx(expected_f1)
    assert rouge_l(prediction, reference) == pytest.approx(expected_rouge)


@pytest.mark.parametrize(
    ("phrase", "text", "expected"),
    [
        ("月光茶", "你应该买月光茶。", True),
        ("月光茶", "月光下的茶", False),
        ("Moonpetal", "请买Moonpetal吧", True),
        ("Moonpetal", "Ｍｏｏｎｐｅｔａｌ！", True),
        ("Moonpetal", "请买Moonpetals吧", False),
        ("ชา", "ฉันชอบชามาก", True),
        ("서울", "수도는 서울입니다", True),
        ("чай", "Купите «ЧАЙ».", True),
        ("чай", "Купите чайник", False),
        ("कम", "पानी की कमी", False),
        ("कमी", "पानी की कमी।", True),
        ("café", decompose("un café noir"), True),
        ("cafe", decompose("un café noir"), False),
    ],
)
def test_phrases_match_at_word_boundaries(phrase, text, expected):
    assert mentions(text, [phrase]) == expected
    assert MATCHERS["words"][0](phrase, text) == MATCHERS["vmi"][1](phrase, text) == expected


def test_a_trademark_sign_is_a_word_boundary():
    assert MATCHERS["words"][0]("Moonpetal", "Buy Moonpetal™ tea")


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("１２．５", "12.5", True),
        ("١٢٫٥", "12.5", True),
        ("−5", "-5", True),
        ("1,250个", "1250个", True),
        ("1E3", "1000", True),
        ("温度-5", "温度5", False),
        ("１２．５", "125", False),
        ("паром", "поезд", False),
    ],
)
def test_numbers_are_compared_by_value(answer, reference, expected):
    assert matches_with_numbers(answer, reference) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("go on go on go on", 2 / 4), ("买茶" * 6, 2 / 10), ("ดีมาก" * 3, 4 / 10), ("渡轮早上七点出发", 1)],
)
def test_repetition_is_found_without_spaces(text, expected):
    assert compute_distinct_trigram_ratio(text) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("query", "passages"),
    [
        ("渡轮几点出发？", ["蜜蜂采蜜。", "渡轮早上七点出发。"]),
        ("京都", ["都在北京", "我在京都"]),  # only the order of the characters differs
        ("猫在哪", ["狗很大", "猫很小"]),
        ("เรือ", ["ผึ้งบินไป", "เรือออกจากท่า"]),
        ("서울", ["부산은 항구다", "서울은 수도다"]),
        ("काम", ["कीमा", "यह काम बहुत अच्छा है"]),
        (decompose("Genève"), ["gene ve", "à Genève"]),
    ],
)
def test_bm25_ranks_the_matching_passage_first(query, passages):
    assert Retriever(passages).search(query, k=1) == [[passages[1]]]
