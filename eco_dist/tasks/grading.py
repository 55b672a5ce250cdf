"""The graded score of predicted tuples: the number of exact matches, minus a penalty for each error by its level.

    Level 1   a predicted term contains the gold term
    Level 2   a predicted term lies inside the gold term, or partially overlaps it
    Level 3   the polarity is wrong, but not reversed
    Level 4   the polarity is reversed
    Level 5   a tuple is spurious or missing

Wrong and missing tuples are paired by the matching that has the lowest total penalty.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from eco_dist.tasks.terms import get_boundary_error_level, normalize_text

LEVELS = (1, 2, 3, 4, 5)
UNMATCHED_LEVEL = 5
PENALTY_PER_LEVEL = 0.25


class NormalizedTuple(NamedTuple):
    """A tuple in the canonical form in which it is compared."""

    terms: tuple[str, ...]  # an implicit term is ""
    category: str
    polarity: float  # the signed distance from the middle of the scale


@dataclass(frozen=True)
class Grade:
    exact_match_count: int
    errors: tuple[int, ...]  # the level of each error, in ascending order

    @property
    def score(self) -> float:
        return self.exact_match_count - PENALTY_PER_LEVEL * sum(self.errors)


def grade_answer(text: str, expected: Iterable[NormalizedTuple], predicted: Iterable[NormalizedTuple]) -> Grade:
    """Grade the `predicted` tuples of the review `text` against the `expected` ones. Order and repeats are ignored."""
    expected_set, predicted_set = set(expected), set(predicted)
    # Sorting makes a tie between two matchings resolve identically in every process.
    missing, wrong = sorted(expected_set - predicted_set), sorted(predicted_set - expected_set)
    matched_levels = _match_errors(normalize_text(text), missing, wrong) if missing and wrong else []
    unmatched_count = len(missing) + len(wrong) - 2 * len(matched_levels)
    return Grade(len(expected_set & predicted_set), (*sorted(matched_levels), *[UNMATCHED_LEVEL] * unmatched_count))


def _match_errors(text: str, missing: list[NormalizedTuple], wrong: list[NormalizedTuple]) -> list[int]:
    """Return the error level of each pair in a minimum-cost matching between `wrong` and `missing`."""
    unmatched_cost = 2 * UNMATCHED_LEVEL  # one spurious tuple and one missing tuple
    costs = [
        [_get_error_level(predicted, expected, text) or unmatched_cost for expected in missing] for predicted in wrong
    ]
    # If the row minima, or the column minima, have distinct indices, they are an optimal matching.
    for rows in (costs, list(zip(*costs, strict=True))):
        minima = [(row.index(min(row)), min(row)) for row in rows if min(row) != unmatched_cost]
        if len(dict(minima)) == len(minima):
            return [level for _, level in minima]
    from scipy.optimize import linear_sum_assignment  # takes half a second to import, and is rarely needed

    assigned_costs = (costs[row][column] for row, column in zip(*linear_sum_assignment(costs), strict=True))
    return [cost for cost in assigned_costs if cost != unmatched_cost]


def _get_error_level(predicted: NormalizedTuple, expected: NormalizedTuple, text: str) -> int | None:
    """Return the level of `predicted` as an erroneous version of `expected`, or None if they are unrelated."""
    if predicted.category != expected.category:
        return None
    if predicted.terms == expected.terms:
        return 4 if predicted.polarity * expected.polarity < 0 else 3
    if predicted.polarity != expected.polarity:
        return None
    levels = [
        get_boundary_error_level(predicted_term, expected_term, text)
        for predicted_term, expected_term in zip(predicted.terms, expected.terms, strict=True)
    ]
    return None if None in levels else max(level or 0 for level in levels)
