"""Loading a job's train, dev and test examples."""

import hashlib
from collections import Counter

from eco_dist.config import DataConfig
from eco_dist.data.readers import Example, read_examples
from eco_dist.data.sources import SPLITS, find_sources
from eco_dist.errors import UserError
from eco_dist.tasks import Task
from eco_dist.tasks.terms import normalize_text

_HELD_OUT_BUCKETS = {"dev": 0, "test": 1}


def load_splits(
    data: DataConfig, task: Task, needs_dev: bool, notes: dict[str, dict[str, int]] | None = None
) -> dict[str, list[Example]]:
    """Return the examples by split. A missing test split, or a missing dev split that is needed, is a tenth of train.

    `notes` receives, for each split's file, the counts of what reading skipped or changed.
    """
    sources = find_sources(data)
    splits: dict[str, list[Example]] = {split: [] for split in SPLITS}
    for split, (path, reader_config) in sources.items():
        counts = Counter[str]()
        splits[split] = read_examples(path, task, reader_config, counts)
        if counts and notes is not None:
            notes[split] = dict(counts)
    for split in ("dev", "test") if needs_dev else ("test",):
        if split not in sources:
            examples, splits["train"] = splits["train"], []
            for example in examples:
                is_held_out = _get_hash_bucket(example.text) == _HELD_OUT_BUCKETS[split]
                splits[split if is_held_out else "train"].append(example)
    if not splits["train"] or not splits["test"]:
        train_path = sources["train"][0]
        raise UserError(f"data.train: {train_path} is too small to split; add examples, or give dev and test files")
    return {split: examples[: data.limit] for split, examples in splits.items()}


def _get_hash_bucket(text: str) -> int:
    """Return 0 to 9 from the text alone, so that duplicates share a split and a row never changes split."""
    return int.from_bytes(hashlib.sha256(normalize_text(text).encode()).digest()[:8]) % 10
