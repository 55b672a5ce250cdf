"""Detecting files whose terms do not quote their texts, as when columns are swapped or rows are misaligned."""

from typing import Any

from eco_dist.data.layout import Layout
from eco_dist.tasks import Task, TupleTask
from eco_dist.tasks.terms import normalize_text

MAX_MISSING_FRACTION = 0.2  # the public datasets stay under 1%
_MAX_LISTED_TERMS = 3


def is_term_missing(term: str, text: str) -> bool:
    """Return whether `term` is absent from `text`, ignoring case and spacing."""
    return term not in text and normalize_text(term).replace(" ", "") not in normalize_text(text).replace(" ", "")


class MissingTermCounter:
    """Counts, for each term field, the terms that are absent from their text."""

    def __init__(self, task: Task) -> None:
        self.fields = task.terms if isinstance(task, TupleTask) else ()
        self._term_counts = dict.fromkeys(self.fields, 0)
        self._missing_counts = dict.fromkeys(self.fields, 0)
        self._samples: dict[str, list[str]] = {field: [] for field in self.fields}
        self._layout, self._text_column = Layout(), "text"

    def set_columns(self, layout: Layout, text_column: str) -> None:
        """Record the file's column names, for the error message."""
        self._layout, self._text_column = layout, text_column

    def add_labels(self, labels: Any, text: str, location: str) -> None:
        for field in self.fields:
            for term in filter(None, (label[field] for label in labels)):
                self._term_counts[field] += 1
                if is_term_missing(term, text):
                    self._missing_counts[field] += 1
                    if len(self._samples[field]) < _MAX_LISTED_TERMS:
                        self._samples[field].append(f"'{term[:60]}' at {location}")

    def format_error(self) -> str | None:
        """Return an error message if several terms of one field are missing, and more than MAX_MISSING_FRACTION."""
        for field, missing_count in self._missing_counts.items():
            if missing_count > max(1, MAX_MISSING_FRACTION * self._term_counts[field]):
                column = self._layout.labels_column or self._layout.tuple_columns[0][field]
                return (
                    f"{missing_count:,} of {self._term_counts[field]:,} {field} terms in '{column}' do not occur in "
                    f"'{self._text_column}', such as {', '.join(self._samples[field])}. If these are the wrong "
                    "columns, name the right ones with --column (data.columns in a job). If the values are categories, "
                    f"use the task category with --column category='{column}'. To keep them as terms, pass "
                    "--allow-missing-terms (data.allow_missing_terms)"
                )
        return None
