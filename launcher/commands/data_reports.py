"""Formatting the output of `eco data`."""

from itertools import islice
from typing import Any

from eco_dist.data.named import SETS
from eco_dist.data.readers import format_notes
from eco_dist.data.sources import SPLITS

_COUNT_KEYS = ("examples", "tuples", "without_tuples", "implicit_terms")
_MAX_LISTED_VALUES = 12


def format_named_datasets() -> str:
    """Return a table of the named datasets."""
    rows: list[tuple[str, ...]] = [("name", "task", *SPLITS, "labelled by (licence)")]
    for name, entry in SETS.items():
        sizes = (f"{entry['splits'][split]['examples']:,}" if split in entry["splits"] else "-" for split in SPLITS)
        rows.append((name, entry["task"], *sizes, f"{entry['credit']} ({entry['licence']})"))
    return "\n".join("{:<13}{:<12}{:>7}{:>7}{:>7}  {}".format(*row) for row in rows)


def format_check_report(report: dict[str, Any]) -> str:
    """Return the result of `check_sources` as text."""
    blocks = ["\n".join([name, *_format_file_report(file_report)]) for name, file_report in report["files"].items()]
    overlaps = [f"{pair['examples']:,} texts of {pair['of']} are also in {pair['in']}" for pair in report["overlap"]]
    if overlaps:
        blocks.append("\n  ".join(["overlap", *overlaps]))
    return "\n\n".join(blocks)


def _format_file_report(report: dict[str, Any]) -> list[str]:
    lines = [(key, f"{report[key]:,}") for key in _COUNT_KEYS if key in report]
    for field, counts in report.get("labels", {}).items():
        listing = _format_counts(dict(islice(counts.items(), _MAX_LISTED_VALUES)))
        if len(counts) > _MAX_LISTED_VALUES:
            listing += f", and {len(counts) - _MAX_LISTED_VALUES} more"
        lines.append((field, listing))
    lines += [(f"length in {unit}", _format_counts(quantiles)) for unit, quantiles in report["lengths"].items()]
    details = report["places"] | {"duplicates_that_disagree": list(map(", ".join, report["disagreeing_rows"]))}
    for kind, entries in details.items():
        lines += [(kind, f"{report[kind]:,}"), *(("", entry) for entry in entries)]
    for kind in ("uncertain_reviews", "blank_rows", "bad_rows"):
        if report[kind]:
            # Errors are printed after the report, on standard error.
            entries = [] if kind == "bad_rows" and report[kind][0] in report["errors"] else report[kind]
            lines += [(kind, f"{len(report[kind]):,}"), *(("", entry) for entry in entries)]
    if report["notes"]:
        lines.append(("while reading", format_notes(report["notes"])))
    return [f"  {title.replace('_', ' '):<26}{text}" for title, text in lines]


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())
