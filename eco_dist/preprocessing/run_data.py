"""The hashes of a run's training texts, and reloading of its examples."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from eco_dist.data.readers import Example
from eco_dist.errors import UserError
from eco_dist.preprocessing.job_loader import load_job
from eco_dist.preprocessing.prepared_job import PreparedJob, load_task_data
from eco_dist.runs import layout
from eco_dist.runs.migrations import read_legacy_train_texts
from eco_dist.runs.record import RunRecord
from eco_dist.tasks.terms import normalize_text
from eco_dist.utils.files import read_json, write_json


def hash_text(text: str) -> str:
    """Return a 64-bit hash of `text` that ignores letter case and spacing."""
    return hashlib.sha256(normalize_text(text).encode()).hexdigest()[:16]


def collect_train_hashes(prepared: PreparedJob) -> set[str]:
    """Return the hashes of a job's training texts, and of those behind its `model.adapter` or merged `model.name`."""
    hashes = {hash_text(example.text) for example in prepared.examples["train"]}
    source_directories = [Path(prepared.job.model.name)]
    if prepared.initial_adapter and prepared.initial_adapter.source_directory:
        source_directories.append(prepared.initial_adapter.source_directory)
    for directory in source_directories:
        hashes |= read_train_hashes(directory) or set()
    return hashes


def write_train_hashes(directory: Path, hashes: Iterable[str]) -> None:
    """Write `hashes` into a run directory or an export. They are sorted, so the file does not reveal row order."""
    write_json(directory / layout.TRAIN_HASHES, sorted(hashes))


def read_train_hashes(directory: Path) -> set[str] | None:
    """Return the hashes of the texts that the run or export in `directory` was trained on, or None if unknown.

    For a run without `train_hashes.json`, they come from its pairs, or from its training file if that is unchanged.
    """
    if (directory / layout.TRAIN_HASHES).exists():
        return set(read_json(directory / layout.TRAIN_HASHES))
    if (train_texts := read_legacy_train_texts(directory)) is not None:
        return set(map(hash_text, train_texts))
    if (directory / layout.JOB).exists():
        with suppress(UserError):
            return {hash_text(example.text) for example in reload_examples(directory, "train")}
    return None


def reload_examples(run_directory: Path, split: str, overrides: Sequence[str] = ()) -> list[Example]:
    """Read a run's `split` from the files in its `job.yaml`. Raise UserError if they are missing or have changed."""
    fixed_overrides = ["prompt.template=null", "model.adapter=null", "data.allow_missing_terms=true"]
    job = load_job(run_directory / layout.JOB, [*overrides, *fixed_overrides])
    examples = load_task_data(job).examples[split]
    if not RunRecord.read(run_directory).matches_examples(split, examples):
        raise UserError(f"data.{split}: it has changed since the run")
    return examples
