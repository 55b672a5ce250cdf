"""Resolving a job's `data` section to the file and reader options of each split."""

import re
from pathlib import Path

from eco_dist.config import DataConfig, ReaderConfig
from eco_dist.data.formats import huggingface, select_format
from eco_dist.data.named import SETS, fetch_splits
from eco_dist.errors import UserError

SPLITS = ("train", "dev", "test")
_SPLIT_PATTERNS = {"train": "train|training", "dev": "dev|val|valid|validation", "test": "test"}

Sources = dict[str, tuple[Path, ReaderConfig]]


def find_sources(data: DataConfig) -> Sources:
    """Return the path and reader options of each split that `data` provides."""
    sources: Sources = {}
    if data.name and "/" in data.name:
        if Path(data.name).is_file():
            raise UserError(f"data.name: {data.name} is a file; give it as data.train")
        sources = find_split_files(Path(huggingface.PREFIX + data.name.removeprefix(huggingface.PREFIX)), data)
    elif data.name:
        paths = fetch_splits(data.name)
        reader_config = ReaderConfig(columns=SETS[data.name.lower()].get("columns", {}), spellings=data.spellings)
        sources = {split: (path, reader_config) for split, path in paths.items()}
    for split in SPLITS:
        if path := getattr(data, split):
            if not path.exists() and not huggingface.is_dataset(path):
                raise UserError(f"data.{split}: there is no file {path}")
            split_files = find_split_files(path, data, split)
            sources |= split_files if split == "train" else {split: split_files[split]}
    _reject_ineffective_options(data, sources)
    return {split: sources[split] for split in SPLITS if split in sources}


def _reject_ineffective_options(data: DataConfig, sources: Sources) -> None:
    if not data.sheet and data.encoding == ReaderConfig().encoding:
        return
    formats = {
        select_format(path, reader_config, None) for path, reader_config in sources.values() if reader_config is data
    }
    if data.sheet and "excel" not in formats:
        raise UserError("data.sheet has no effect, because no split is a workbook; remove the key")
    if data.encoding != ReaderConfig().encoding and formats <= {"excel", "parquet", "huggingface"}:
        raise UserError("data.encoding has no effect, because no split is a text file of yours; remove the key")


def find_split_files(path: Path, reader_config: ReaderConfig, required_split: str = "train") -> Sources:
    """Return the splits of a directory or a Hugging Face dataset. A single file or split is `required_split`."""
    if not huggingface.is_dataset(path):
        return {required_split: (path, reader_config)}
    if path.is_dir() and not huggingface.is_saved_dataset(path) and not any(path.glob("*/*.parquet")):
        paths = {file.name: file for file in sorted(path.iterdir()) if not file.name.startswith((".", "~"))}
    elif len(paths := huggingface.list_splits(path)) <= 1:
        return {required_split: (path, reader_config)}
    sources = {}
    for split, pattern in _SPLIT_PATTERNS.items():
        names = [name for name in paths if re.search(f"(?<![a-z])({pattern})(?![a-z])", name.lower())]
        if len(names) > 1 or (split == required_split and not names):
            listed_paths = ", ".join(str(paths[name]) for name in (names or list(paths))[:10]) or "nothing"
            raise UserError(
                f"{path}: cannot tell which is the {split} split; name each split's own file. It holds {listed_paths}"
            )
        if names:
            sources[split] = (paths[names[0]], reader_config)
    return sources
