"""The registry of file formats. A new format is one module with a reader, and one entry in FORMATS."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from eco_dist.config import ReaderConfig
from eco_dist.data.formats import (
    corpora,
    delimited,
    huggingface,
    json_files,
    parallel,
    plain_text,
    pyabsa,
    semeval,
    sheets,
    token_tags,
)
from eco_dist.data.formats.record import Record
from eco_dist.errors import UserError, format_suggestion
from eco_dist.utils.files import open_text


class Format(NamedTuple):
    """The reader of a file format, and the lower-case suffixes that select it without `data.format`."""

    read_records: Callable[[Path, ReaderConfig], Iterator[Record]]
    suffixes: tuple[str, ...] = ()
    signature: re.Pattern[str] | None = None  # identifies a labelled corpus in the first lines of a `.txt` file


FORMATS = {
    "jsonl": Format(json_files.read_json_lines, (".jsonl", ".ndjson"), json_files.JSON_LINES_SIGNATURE),
    "json": Format(json_files.read_json_document, (".json",)),
    "csv": Format(delimited.read_table, (".csv",)),
    "tsv": Format(delimited.read_table, (".tsv", ".tab")),
    "excel": Format(sheets.read_workbook, (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")),
    "parquet": Format(huggingface.read_parquet, (".parquet",)),
    "huggingface": Format(huggingface.read_dataset),
    "semeval": Format(semeval.read_xml, (".xml",), semeval.SIGNATURE),
    "inline": Format(corpora.read_inline_labels, (), corpora.INLINE_SIGNATURE),
    "acos": Format(corpora.read_acos, (), corpora.ACOS_SIGNATURE),
    "seg": Format(pyabsa.read_seg, (".seg", ".apc"), pyabsa.SIGNATURE),
    "conll": Format(token_tags.read_conll, (".conll", ".atepc", ".bio", ".iob"), token_tags.SIGNATURE),
    "parallel": Format(parallel.read_aligned_files),
    "text": Format(plain_text.read_lines),
}
_ARCHIVE_SUFFIXES = (".gz", ".zip", ".bz2", ".xz", ".zst")
_SAMPLE_LINE_COUNT = 8
_MAX_SAMPLE_LINE_LENGTH = 1 << 16


def read_records(path: Path, reader_config: ReaderConfig, key: str | None) -> Iterator[Record]:
    """Yield the records of `path`. `key` is the task's label field, or None to read texts only."""
    return FORMATS[select_format(path, reader_config, key)].read_records(path, reader_config)


def select_format(path: Path, reader_config: ReaderConfig, key: str | None) -> str:
    """Return `reader_config.format`, or else the format of the suffix. Any other suffix is treated like `.txt`."""
    suffix = path.suffix.lower()
    if reader_config.format and reader_config.format not in FORMATS:
        suggestion = format_suggestion(reader_config.format, FORMATS)
        raise UserError(f"data.format: no format is called '{reader_config.format}'; {suggestion}")
    if huggingface.is_dataset(path):
        return "huggingface"
    if suffix in _ARCHIVE_SUFFIXES:
        raise UserError(f"{path}: this is an archive; unpack it first")
    if reader_config.format:
        return reader_config.format
    if suffix == ".tsv" and corpora.ACOS_SIGNATURE.search(
        _read_sample(path, reader_config)
    ):  # ACOS is published as .tsv
        return "acos"
    if name := next((name for name, entry in FORMATS.items() if suffix in entry.suffixes), None):
        return name
    if key == "target" and parallel.find_target_file(path, reader_config):
        return "parallel"
    sample = _read_sample(path, reader_config)
    corpus_names = (name for name, entry in FORMATS.items() if entry.signature and entry.signature.search(sample))
    return next(corpus_names, "csv" if key or "text" in reader_config.columns else "text")


def _read_sample(path: Path, reader_config: ReaderConfig) -> str:
    with open_text(path, reader_config.encoding) as stream:
        lines = map(str.strip, iter(lambda: stream.readline(_MAX_SAMPLE_LINE_LENGTH), ""))
        return "\n".join(islice(filter(None, lines), _SAMPLE_LINE_COUNT))
