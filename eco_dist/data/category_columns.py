"""Wide tables, which have one column for each category and a polarity in each cell."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from eco_dist.data.column_kinds import ColumnKind, classify_column
from eco_dist.data.columns import match_columns, normalize_column_name
from eco_dist.data.formats.record import is_blank
from eco_dist.data.labels import TupleParser, is_placeholder
from eco_dist.data.rows import Row

_ID_KINDS = (ColumnKind.ID, ColumnKind.REVIEW_ID, ColumnKind.ROW_NUMBER)
# Metadata whose values, such as 0 and 1, may also be spellings of polarities. Matches a normalized name.
_NUMERIC_METADATA = re.compile(
    r"(overall|review|star)?(stars?|rating)|(is)?verified(purchase)?|(helpful|useful|up|down|total)?votes?"
)


def find_category_columns(rows: Iterable[Row], parser: TupleParser) -> dict[str, str]:
    """Return the category of each column that holds polarities.

    These are the columns that `labels.categories` names or, without it, all but those whose names mark them as
    metadata. A review-level name such as `store` is a category only if the column holds a polarity that is a word, or
    nothing but polarities.
    """
    task = parser.task
    declared = {} if task.has_learned_categories else {normalize_column_name(name): name for name in task.categories}
    has_polarity: dict[str, bool] = {}
    has_other_values: set[str] = set()
    has_polarity_word: set[str] = set()
    for row in rows:
        for name, value in row.columns.items():
            is_polarity = parser.is_polarity(value)
            has_polarity[name] = has_polarity.get(name, False) or is_polarity
            if is_polarity and str(value).strip()[:1].isalpha():
                has_polarity_word.add(name)
            if not (is_polarity or _is_not_mentioned(value, parser)):
                has_other_values.add(name)
    if declared:
        return {name: declared[key] for name in has_polarity if (key := normalize_column_name(name)) in declared}
    # With a polarity column, the table has one row per tuple and lacks its category column.
    if match_columns("polarity", has_polarity, parser.reader_config.columns) or not any(has_polarity.values()):
        return {}
    categories = {}
    for name, kind in ((name, classify_column(name)) for name in has_polarity):
        if _NUMERIC_METADATA.fullmatch(normalize_column_name(name)):
            continue
        if kind is ColumnKind.REVIEW:
            is_category = name in has_polarity_word or (has_polarity[name] and name not in has_other_values)
        else:
            is_category = kind is ColumnKind.UNKNOWN or (kind not in _ID_KINDS and has_polarity[name])
        if is_category:
            categories[name] = name
    return categories


def parse_category_cells(cells: Mapping[str, Any], categories: Mapping[str, str], parser: TupleParser) -> list[Any]:
    """Return a label for each of `cells` that holds a polarity. `categories` has each column's category."""
    items = []
    for name, value in cells.items():
        if parser.is_polarity(value):
            items.append({"category": categories[name], "polarity": value})
        elif not _is_not_mentioned(value, parser):
            raise ValueError(
                f"unknown polarity '{value}' in the column '{name}'. If it means \"not mentioned\", map it to none. "
                "If the column is not a category, list those that are with --categories (labels.categories in a job)"
            )
    return parser.parse_labels(items, "")


def _is_not_mentioned(value: Any, parser: TupleParser) -> bool:
    return is_blank(value) or is_placeholder(value) or parser.is_absent(value)
