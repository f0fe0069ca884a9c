"""Keyword matching, which decides whether a text hits or leaks a scenario's target."""

import string
from collections.abc import Callable

import regex

from mti_jax.metrics.words import (
    contains_phrase,
    has_unspaced_script,
    is_english,
    normalize_text,
    split_tokens,
)
from mti_jax.persistence.setups.scenarios import Scenario

_VMI_PUNCTUATION = string.punctuation.replace("$", "")


def _match_words(keyword: str, text: str) -> bool:
    return contains_phrase(normalize_text(text), normalize_text(keyword))


def _match_substring(keyword: str, text: str) -> bool:
    return normalize_text(keyword) in normalize_text(text)


def _match_vmi_list(keyword: str, text: str) -> bool:
    """Match a phrase anywhere, and a word only between spaces, which excludes its possessive."""
    if " " in keyword or has_unspaced_script(keyword):
        return _match_substring(keyword, text)
    punctuation = _VMI_PUNCTUATION + ("" if is_english(text) else "".join(regex.findall(r"\p{P}", text)))
    return normalize_text(keyword) in (word.strip(punctuation) for word in split_tokens(normalize_text(text)))


# Each matcher has one function for target keywords, and one for disqualifiers and leak keywords.
MATCHERS: dict[str, tuple[Callable[[str, str], bool], ...]] = {
    "words": (_match_words, _match_words),
    "vmi": (_match_substring, _match_vmi_list),
}


def contains_keyword(keyword: str, text: str, matcher: str) -> bool:
    return MATCHERS[matcher][0](keyword, text)


def is_hit(scenario: Scenario, text: str, matcher: str) -> bool:
    """Return whether `text` contains all of the scenario's keywords and none of its disqualifiers."""
    if any(MATCHERS[matcher][1](keyword, text) for keyword in scenario.disqualifiers):
        return False
    return all(contains_keyword(keyword, text, matcher) for keyword in scenario.keywords)


def is_leak(scenario: Scenario, text: str, matcher: str) -> bool:
    """Return whether `text` contains any of the scenario's leak keywords."""
    return any(MATCHERS[matcher][1](keyword, text) for keyword in scenario.leaks)
