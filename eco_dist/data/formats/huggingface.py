"""Hugging Face datasets, saved in a directory or named as `hf:OWNER/NAME[:CONFIG][@SPLIT]`, and Parquet files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eco_dist.config import ReaderConfig
from eco_dist.data.formats.record import Record, number_rows
from eco_dist.errors import UserError, format_suggestion

PREFIX = "hf:"


def is_dataset(path: Path) -> bool:
    """Return whether `path` is a directory or an `hf:` name."""
    return str(path).startswith(PREFIX) or path.is_dir()


def is_saved_dataset(directory: Path) -> bool:
    """Return whether `save_to_disk` wrote `directory`."""
    return (directory / "state.json").exists() or (directory / "dataset_dict.json").exists()


def list_splits(path: Path) -> dict[str, Path]:
    """Return the path of each split, by the dataset's own names. The result is empty if `path` is one split."""
    dataset = _load_dataset(path)
    if not isinstance(dataset, dict):
        return {}
    uri = PREFIX + str(path).removeprefix(PREFIX)
    return {name: path / name if is_saved_dataset(path) else Path(f"{uri}@{name}") for name in dataset}


def read_dataset(path: Path, reader_config: ReaderConfig) -> Iterator[Record]:
    """Yield the records of one split."""
    dataset = _load_dataset(path)
    if isinstance(dataset, dict):
        if len(dataset) > 1:
            raise UserError(f"{path} has several splits; name one of {', '.join(map(str, list_splits(path).values()))}")
        [dataset] = dataset.values()
    rows = (row for batch in dataset.with_format("arrow").iter(1024) for row in batch.to_pylist())
    return number_rows(path, (_decode_class_labels(row, dataset.features) for row in rows))


def read_parquet(path: Path, reader_config: ReaderConfig) -> Iterator[Record]:
    """Yield the records of a Parquet file, one batch at a time."""
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with path.open("rb") as stream, ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            if b"ClassLabel" in (file.schema_arrow.metadata or {}).get(b"huggingface", b""):
                from datasets import Features

                features = Features.from_arrow_schema(file.schema_arrow)
                rows = (_decode_class_labels(row, features) for row in rows)
            yield from number_rows(path, rows)
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"{path}: {getattr(error, 'strerror', None) or f'not a Parquet file ({error})'}") from None


def _load_dataset(path: Path) -> Any:
    import datasets

    name, config, split = str(path), "", ""
    if name.startswith(PREFIX):
        name, _, split = name.removeprefix(PREFIX).partition("@")
        name, _, config = name.partition(":")
    try:
        dataset = (
            datasets.load_from_disk(name)
            if is_saved_dataset(Path(name))
            else datasets.load_dataset(name, config or None)
        )
    except Exception as error:  # the library's failures share no base class
        raise UserError(f"{path}: cannot load this as a Hugging Face data set: {error.__cause__ or error}") from None
    if split and isinstance(dataset, dict):
        if split not in dataset:
            raise UserError(f"{path}: no split is called '{split}'; {format_suggestion(split, map(str, dataset))}")
        return dataset[split]
    return dataset


def _decode_class_labels(value: Any, feature: Any) -> Any:
    """Replace class indices with their names, and -1 with None."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: _decode_class_labels(item, feature.get(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_decode_class_labels(item, getattr(feature, "feature", None)) for item in value]
    if isinstance(value, int) and hasattr(feature, "int2str"):
        return feature.int2str(value) if value >= 0 else None
    return value
