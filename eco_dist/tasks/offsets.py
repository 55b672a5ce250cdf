"""The character offsets of predicted terms in their review."""

import re
import unicodedata
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from functools import cache

from eco_dist.tasks.terms import is_whole_words, normalize_text

Span = tuple[int, int]  # character offsets, with an exclusive end
Terms = tuple[str | None, ...]  # the terms of one tuple; None is an implicit term


def locate_terms(text: str, tuples: Sequence[Terms]) -> list[tuple[Span | None, ...]]:
    """Return the span in `text` of each term of each of `tuples`, or None for a term that does not occur.

    A tuple gets the occurrences of its terms that are closest together. Tuples with equal terms get successive ones.
    """
    tuples = [tuple(term and normalize_text(term) for term in terms) for terms in tuples]
    field_occurrences = [_find_occurrences(text, set(filter(None, column))) for column in zip(*tuples, strict=True)]

    @cache
    def rank_candidates(terms: Terms) -> list[tuple[Span | None, ...]]:
        """Pair each occurrence of the first term that occurs with the nearest occurrence of every other term."""
        term_spans = [
            occurrences.get(term or "", []) for occurrences, term in zip(field_occurrences, terms, strict=True)
        ]
        anchors = next(filter(None, term_spans), [(0, 0)])
        candidates = (tuple(_find_nearest_span(anchor, spans) for spans in term_spans) for anchor in anchors)
        return sorted(candidates, key=_measure_gap)

    use_counts: Counter[Terms] = Counter()
    tuple_spans = []
    for terms in tuples:
        candidates = rank_candidates(terms)
        tuple_spans.append(candidates[use_counts[terms] % len(candidates)])
        use_counts[terms] += 1
    return tuple_spans


def _find_occurrences(text: str, terms: set[str]) -> dict[str, list[Span]]:
    """Map each term to its spans. Prefer whole words, and spans outside a longer term (`wine` in `wine list`)."""
    occurrences: dict[str, list[Span]] = {}
    covered_offsets: set[int] = set()
    folded_text, source_offsets = _fold_text(text)
    for term in sorted(terms, key=lambda term: (-len(term), term)):
        matches = re.finditer(re.escape(_fold_text(term)[0]).replace(r"\ ", r"\s+"), folded_text)
        spans = [(source_offsets[match.start()], source_offsets[match.end() - 1] + 1) for match in matches]
        spans = [span for span in spans if normalize_text(text[slice(*span)]) == term]
        spans = [span for span in spans if is_whole_words(text, *span)] or spans
        occurrences[term] = [span for span in spans if not covered_offsets.issuperset(range(*span))] or spans
        covered_offsets.update(offset for span in spans for offset in range(*span))
    return occurrences


def _fold_text(text: str) -> tuple[str, list[int]]:
    """Return `text` case-folded and decomposed, and for each of its characters the source offset in `text`."""
    expansions = [unicodedata.normalize("NFD", character.casefold()) for character in text]
    return "".join(expansions), [offset for offset, expansion in enumerate(expansions) for _ in expansion]


def _find_nearest_span(anchor: Span, sorted_spans: list[Span]) -> Span | None:
    index = bisect(sorted_spans, anchor)
    neighbors = sorted_spans[max(index - 1, 0) : index + 1]
    return min(neighbors, key=lambda span: _measure_gap((anchor, span)), default=None)


def _measure_gap(spans: Sequence[Span | None]) -> int:
    """Return the number of characters between the first and the last of `spans`."""
    sorted_spans = sorted(filter(None, spans))
    return sorted_spans[-1][0] - sorted_spans[0][1] if len(sorted_spans) > 1 else 0
