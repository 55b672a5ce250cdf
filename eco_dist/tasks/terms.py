"""Text normalization, word boundaries, and the comparison of a predicted term with a gold term."""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache

import regex

# Scripts that are written without spaces, in which any character boundary may be a word boundary.
UNSPACED_SCRIPT = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")
_WORD_OR_SYMBOL = regex.compile(r"\w+|\S")
_TWO_WORD_CHARACTERS = regex.compile(r"\w\w")
_GRAPHEME = regex.compile(r"\X")
_WORD_OR_GRAPHEME = regex.compile(rf"(?V1)[\w--{UNSPACED_SCRIPT.pattern}]+|\X")


def collapse_whitespace(text: str) -> str:
    """Strip `text`, and replace each run of whitespace with one space."""
    return " ".join(text.split())


def normalize_text(text: str) -> str:
    """Return the form in which `text` is compared: NFC, case-folded, and with whitespace collapsed."""
    return collapse_whitespace(unicodedata.normalize("NFC", text).casefold())


def split_graphemes(text: str) -> list[str]:
    """Split `text` into grapheme clusters, which keep combining marks with their base character."""
    return _GRAPHEME.findall(text)


def split_at_word_boundaries(text: str) -> list[str]:
    """Split `text` at every possible word boundary. The segments, whitespace included, concatenate to `text`."""
    return _WORD_OR_GRAPHEME.findall(text)


def get_boundary_error_level(predicted_term: str, expected_term: str, text: str) -> int | None:
    """Compare two normalized terms of the normalized review `text`.

    Return 0 if they are equal, 1 if `predicted_term` contains `expected_term`, 2 if it lies inside or partially
    overlaps it, and None if they are unrelated.
    """
    if predicted_term == expected_term:
        return 0
    if not predicted_term or not expected_term:  # an implicit term matches only another implicit term
        return None
    predicted: Sequence[str] = predicted_term
    expected: Sequence[str] = expected_term
    if _is_word_aligned(expected_term, text):  # otherwise, they are compared as characters
        predicted, expected = _split_words(predicted_term), _split_words(expected_term)
    if _contains_slice(predicted, expected):
        return 1
    if _contains_slice(expected, predicted) or _has_overlap(predicted, expected) or _has_overlap(expected, predicted):
        return 2
    return None


def is_whole_words(text: str, start: int, end: int) -> bool:
    """Return whether both offsets `start` and `end` are at word boundaries of `text`."""
    character_pairs = (text[max(offset - 1, 0) : offset + 1] for offset in (start, end))
    return not any(_TWO_WORD_CHARACTERS.match(pair) and not UNSPACED_SCRIPT.search(pair) for pair in character_pairs)


def count_occurrences(term: str, text: str, allow_suffix: bool = False) -> int:
    """Return how often `term` occurs in `text` as whole words, case-sensitively. `allow_suffix` counts `wines` too."""
    count = 0
    start = text.find(term) if term else -1
    while start >= 0:
        count += is_whole_words(text, start, start if allow_suffix else start + len(term))
        start = text.find(term, start + 1)
    return count


@lru_cache(4096)
def _split_words(text: str) -> Sequence[str]:
    return _WORD_OR_SYMBOL.findall(text)


@lru_cache(4096)
def _is_word_aligned(term: str, text: str) -> bool:
    return not UNSPACED_SCRIPT.search(term) and _contains_slice(_split_words(text), _split_words(term))


def _contains_slice(outer: Sequence[str], inner: Sequence[str]) -> bool:
    return any(outer[start : start + len(inner)] == inner for start in range(len(outer) - len(inner) + 1))


def _has_overlap(left: Sequence[str], right: Sequence[str]) -> bool:
    """Return whether a proper suffix of `left` is a proper prefix of `right`."""
    return any(left[-length:] == right[:length] for length in range(1, min(len(left), len(right))))
