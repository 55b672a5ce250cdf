"""Dataset statistics and diagnostics for `eco data check`. Examples stream; only hashes of them are kept."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import combinations
from pathlib import Path
from typing import Any

from eco_dist.config import ReaderConfig
from eco_dist.data.readers import Example, ExampleReader, format_error_hint
from eco_dist.data.term_check import is_term_missing
from eco_dist.tasks import Task, TupleTask
from eco_dist.tasks.terms import normalize_text

_MAX_LISTED_DUPLICATES = 5
_QUANTILES = {"min": 0.0, "median": 0.5, "p95": 0.95, "max": 1.0}


def count_overlap(train: Iterable[Example], test: Iterable[Example]) -> int:
    """Return the number of `test` examples whose text is also in `train`, ignoring case and spacing."""
    train_texts = {normalize_text(example.text) for example in train}
    return sum(normalize_text(example.text) in train_texts for example in test)


def check_sources(sources: Mapping[str, tuple[Path, ReaderConfig]], task: Task) -> dict[str, Any]:
    """Return the report of `eco data check --json`. A file's `errors` are what would stop another command."""
    statistics = {
        name: _DatasetStatistics(path, task, reader_config) for name, (path, reader_config) in sources.items()
    }
    reports = {name: file_statistics.build_report() for name, file_statistics in statistics.items()}
    return {
        "examples": sum(report["examples"] for report in reports.values()),
        "tuples": sum(report["tuples"] for report in reports.values()) if isinstance(task, TupleTask) else None,
        "files": reports,
        "overlap": [
            {"of": later, "in": earlier, "examples": statistics[later].count_overlap(statistics[earlier])}
            for earlier, later in combinations(statistics, 2)
        ],
    }


class _DatasetStatistics:
    def __init__(self, path: Path, task: Task, reader_config: ReaderConfig) -> None:
        self.task = task
        self.reader = ExampleReader(path, task, reader_config, collect_errors=True)
        self.lengths = {unit: Counter[int]() for unit in ("characters", "words", "tuples")}
        self.label_counts = {"polarity": Counter[str](), "category": Counter[str]()}
        self.label_hashes: dict[int, int] = {}  # by text hash
        self.duplicate_counts = Counter[int]()
        self.disagreeing_hashes: set[int] = set()
        self.finding_counts = dict.fromkeys(("terms_missing", "duplicates", "duplicates_that_disagree"), 0)
        self.locations: dict[str, list[str]] = {kind: [] for kind in self.finding_counts}
        self.implicit_term_count = 0
        for example in self.reader.iter_examples():
            self._add_example(example)

    def _add_example(self, example: Example) -> None:
        text = normalize_text(example.text)
        self.lengths["characters"][len(example.text)] += 1
        self.lengths["words"][text.count(" ") + bool(text)] += 1
        text_hash, label_hash = hash(text), hash(self.task.meaning(example.labels))
        if text_hash in self.label_hashes:
            self.duplicate_counts[text_hash] += 1
            self._add_finding("duplicates", example.location)
        if self.label_hashes.setdefault(text_hash, label_hash) != label_hash:
            self.disagreeing_hashes.add(text_hash)
            self._add_finding("duplicates_that_disagree", example.location)
        if not isinstance(self.task, TupleTask):
            return
        self.lengths["tuples"][len(example.labels)] += 1
        for label in example.labels:
            for field, value in label.items():
                if field in self.label_counts:
                    self.label_counts[field][value] += 1
                elif value is None:
                    self.implicit_term_count += 1
                elif field in self.task.terms and is_term_missing(value, example.text):
                    self._add_finding("terms_missing", f"{example.location}: {value}")

    def _add_finding(self, kind: str, location: str) -> None:
        self.finding_counts[kind] += 1
        if kind != "duplicates" or self.finding_counts[kind] <= _MAX_LISTED_DUPLICATES:
            self.locations[kind].append(location)

    def count_overlap(self, other: "_DatasetStatistics") -> int:
        return sum(1 + self.duplicate_counts[key] for key in self.label_hashes if key in other.label_hashes)

    def build_report(self) -> dict[str, Any]:
        reader, tuple_counts = self.reader, self.lengths["tuples"]
        report: dict[str, Any] = {"examples": self.lengths["characters"].total()}
        if isinstance(self.task, TupleTask):
            report |= {
                "tuples": sum(size * count for size, count in tuple_counts.items()),
                "without_tuples": tuple_counts[0],
                "implicit_terms": self.implicit_term_count,
                "labels": {field: dict(counts.most_common()) for field, counts in self.label_counts.items() if counts},
            }
        errors = [message for message in reader.file_errors if message not in reader.row_errors[:1]]
        if reader.row_errors and not (reader.reader_config.skip_bad_lines and report["examples"]):
            errors = [*reader.row_errors, format_error_hint(reader.row_errors), *errors]
        return report | {
            "lengths": {unit: _compute_quantiles(counts) for unit, counts in self.lengths.items() if counts},
            **self.finding_counts,
            "places": self.locations,
            "disagreeing_rows": self._find_disagreeing_rows(),
            "uncertain_reviews": reader.warnings,
            "blank_rows": reader.blank_locations if reader.reader_config.blank_labels == "ask" else [],
            "bad_rows": reader.row_errors,
            "errors": errors,
            "notes": dict(reader.notes),
        }

    def _find_disagreeing_rows(self) -> list[list[str]]:
        """Read the file again for all locations of each such text, which costs less memory than keeping every one."""
        locations: dict[int, list[str]] = {}
        if self.disagreeing_hashes:
            reader = ExampleReader(self.reader.path, self.task, self.reader.reader_config, collect_errors=True)
            for example in reader.iter_examples():
                if (text_hash := hash(normalize_text(example.text))) in self.disagreeing_hashes:
                    locations.setdefault(text_hash, []).append(example.location)
        return list(locations.values())


def _compute_quantiles(counts: Counter[int]) -> dict[str, int]:
    quantiles, cumulative_count, total_count = dict[str, int](), 0, counts.total()
    for value in sorted(counts):
        cumulative_count += counts[value]
        for name, fraction in _QUANTILES.items():
            if cumulative_count >= fraction * total_count:
                quantiles.setdefault(name, value)
    return quantiles
