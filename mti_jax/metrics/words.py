"""Unicode normalization and word segmentation for text comparison, in any script.

Scripts without spaces between words are segmented into characters, which needs no dictionary.
"""

import itertools
import unicodedata

import regex

_UNSPACED_LETTER = (
    r"[[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Bopomofo}\p{Yi}\p{Tibetan}"
    r"\p{Line_Break=Complex_Context}]&&[\p{L}\p{Nl}]]"  # Thai, Lao, Khmer, Myanmar and their relatives
)
# Korean has spaces, but attaches particles to a noun, so a phrase may end inside a word.
_BOUNDARY_LETTER = rf"[{_UNSPACED_LETTER}\p{{Hangul}}]"
_WORD_CHARACTER = r"[\p{L}\p{N}_]"
_ENGLISH_PUNCTUATION = r"[\u2010-\u2015\u2018\u2019\u201c\u201d\u2020-\u2022\u2026\u2030-\u2033§¶·]"


def _compile_pattern(pattern: str) -> regex.Pattern:
    return regex.compile(pattern, regex.VERSION1)


def _compile_segmenter(single: str, joined: str) -> regex.Pattern:
    """Match one `single` character or a run of other `joined` characters, with their combining marks."""
    other = rf"[{joined}--{single}]"
    return _compile_pattern(rf"{single}\p{{M}}*|{other}[{other}\p{{M}}]*")


_TOKEN = _compile_segmenter(_UNSPACED_LETTER, r"\S")
_WORD = _compile_segmenter(_UNSPACED_LETTER, _WORD_CHARACTER)
_SEARCH_TERM = _compile_segmenter(_BOUNDARY_LETTER, _WORD_CHARACTER)
_BOUNDARY = _compile_pattern(_BOUNDARY_LETTER)
_SPACED_CHARACTER = rf"[{_WORD_CHARACTER}--{_BOUNDARY_LETTER}]"
_WORD_INTERIOR = _compile_pattern(rf"(?=\p{{M}})|(?<={_SPACED_CHARACTER}\p{{M}}*)(?={_SPACED_CHARACTER})")
_NON_ENGLISH = _compile_pattern(
    rf"[[\p{{L}}\p{{M}}\p{{Nd}}\p{{Nl}}\p{{P}}]--\p{{ASCII}}--{_ENGLISH_PUNCTUATION}]"
)
_IGNORABLE = _compile_pattern(r"\p{Default_Ignorable_Code_Point}")
# NFKC would turn "10²" into "102", and join "™" to the preceding word.
_COMPATIBILITY_RUN = _compile_pattern(r"[^\p{No}\p{So}]+")


def is_english(*texts: str) -> bool:
    """Return whether all letters and digits are ASCII, and all punctuation is ASCII or English typography."""
    return not any(map(_NON_ENGLISH.search, texts))


def has_unspaced_script(text: str) -> bool:
    """Return whether `text` has a letter of a script in which spaces don't delimit every word."""
    return bool(_BOUNDARY.search(text))


def normalize_text(text: str) -> str:
    """Fold case, width and Unicode composition, and remove invisible characters. Accents are kept."""
    if text.isascii():
        return text.lower()
    text = _COMPATIBILITY_RUN.sub(
        lambda match: unicodedata.normalize("NFKC", match[0]), _IGNORABLE.sub("", text)
    )
    # Case folding gives Turkish "İ" a redundant combining dot.
    return unicodedata.normalize("NFC", text.casefold().replace("i\u0307", "i"))


def split_tokens(text: str) -> list[str]:
    """Split at whitespace and around each character of an unspaced script, keeping punctuation."""
    return _TOKEN.findall(text)


def split_words(text: str) -> list[str]:
    """Return the runs of letters and digits, and each character of an unspaced script."""
    return _WORD.findall(text)


def split_search_terms(text: str) -> list[str]:
    """Return the words, and in unspaced scripts and Korean the characters and their adjacent pairs."""
    matches = list(_SEARCH_TERM.finditer(text))
    bigrams = [
        first[0] + second[0]
        for first, second in itertools.pairwise(matches)
        if first.end() == second.start() and has_unspaced_script(first[0]) and has_unspaced_script(second[0])
    ]
    return [match[0] for match in matches] + bigrams


def contains_phrase(text: str, phrase: str) -> bool:
    """Return whether `phrase` occurs in `text` between word boundaries, with any whitespace in its gaps."""
    pattern = r"\s+".join(map(regex.escape, phrase.split()))
    return bool(pattern) and any(
        not any(_WORD_INTERIOR.match(text, index) for index in match.span())
        for match in regex.finditer(pattern, text, overlapped=True)
    )
