"""Validation and lookup of a job's polarities and categories. The polarities are an ordered scale."""

from collections.abc import Sequence
from functools import cache

from eco_dist.errors import UserError
from eco_dist.tasks.terms import collapse_whitespace, normalize_text

POLARITIES = ("negative", "neutral", "positive")


def validate_label_names(key: str, names: Sequence[str], min_count: int) -> tuple[str, ...]:
    """Return `names` with whitespace collapsed. Raise UserError for the job key `key` if any is blank or repeated."""
    normalized_names = [normalize_text(name) for name in names]
    if len(normalized_names) < min_count or not all(normalized_names):
        raise UserError(f"{key}: give at least {min_count}, none of them blank")
    if duplicates := [name for name in normalized_names if normalized_names.count(name) > 1]:
        raise UserError(f"{key}: '{duplicates[0]}' is given twice")
    return tuple(map(collapse_whitespace, names))


def validate_polarity_scale(names: Sequence[str]) -> tuple[str, ...]:
    """Return `names` as a polarity scale. Raise UserError if the three standard polarities are out of order."""
    standard_names = [name for name in map(normalize_text, names) if name in POLARITIES]
    scale = validate_label_names("labels.polarities", names, min_count=2)
    if len(standard_names) == len(POLARITIES) and standard_names[1] != "neutral":
        raise UserError("labels.polarities: the order grades errors, so put neutral between negative and positive")
    return scale


@cache
def get_polarity_positions(scale: tuple[str, ...]) -> dict[str, float]:
    """Map each normalized name in `scale` to its signed distance from `neutral`, or else from the scale's center."""
    names = [normalize_text(name) for name in scale]
    center = names.index("neutral") if "neutral" in names else (len(names) - 1) / 2
    return {name: index - center for index, name in enumerate(names)}


def get_polarity_spellings(scale: Sequence[str]) -> dict[str, str]:
    """Map each normalized spelling that a data file may use, such as `pos`, to its polarity in `scale`."""
    names = {normalize_text(name): name for name in scale}
    abbreviations = {spelling[:3]: name for spelling, name in names.items() if spelling in POLARITIES}
    return abbreviations | names
