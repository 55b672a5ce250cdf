"""The metrics of a step, summed over micro-batches and ranks so that they depend on neither. Imports no torch."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

# One rank's summand of each loss term, of "grad_norm" and of "tokens". "logged" maps names to (sum, count).
RankMetrics = dict[str, Any]


def reduce_metrics(rank_metrics: Sequence[RankMetrics]) -> tuple[dict[str, float], dict[str, float]]:
    """Return the sums of the scalars in `rank_metrics`, and the mean of each non-empty, finite logged vector."""
    totals: Counter[str] = Counter()
    logged_sums: Counter[str] = Counter()
    logged_counts: Counter[str] = Counter()
    for metrics in rank_metrics:
        totals.update({name: value for name, value in metrics.items() if name != "logged"})
        for name, (total, count) in metrics["logged"].items():
            logged_sums[name] += total
            logged_counts[name] += count
    means = {
        name: total / logged_counts[name]
        for name, total in logged_sums.items()
        if logged_counts[name] and math.isfinite(total)
    }
    return dict(totals), means


def compute_difference(actual: Sequence[float], reference: Sequence[float]) -> float:
    """Return the mean absolute difference of two equally long lists of log-probabilities."""
    return fmean(abs(value - reference_value) for value, reference_value in zip(actual, reference, strict=True))
