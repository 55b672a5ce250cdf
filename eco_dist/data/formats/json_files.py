"""JSON Lines, and JSON documents. Both stream."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eco_dist.config import ReaderConfig
from eco_dist.data.columns import match_columns
from eco_dist.data.formats.literals import find_lone_surrogate
from eco_dist.data.formats.record import Record, iter_lines
from eco_dist.errors import UserError
from eco_dist.utils.files import open_text

_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # Python writes NaN for an empty cell
_SEPARATORS = re.compile(r"[\s,\[\]]*")
_CHUNK_SIZE = 1 << 16  # characters; a JSON array may be a single line
JSON_LINES_SIGNATURE = re.compile(r'\A\{\s*"[^"]*"\s*:.*\}$', re.MULTILINE)


def read_json_lines(path: Path, reader_config: ReaderConfig) -> Iterator[Record]:
    """Yield a record for each line that is not blank."""
    for line_number, line in enumerate(iter_lines(path, reader_config), 1):
        if not (line := line.strip().lstrip("\ufeff")):  # concatenated files have a byte-order mark each
            continue
        location = f"{path}:{line_number}"
        try:
            value = _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
            yield Record(
                location, {}, f"each line should be one JSON object ({reason}); for one document, use --format json"
            )
        else:
            yield from _build_records(path, location, value, line)


def read_json_document(path: Path, reader_config: ReaderConfig) -> Iterator[Record]:
    """Yield a record for each item of an array, or for each of several consecutive objects."""
    with open_text(path, reader_config.encoding) as stream:
        yield from parse_json_chunks(path, iter(lambda: stream.read(_CHUNK_SIZE), ""))


def parse_json_chunks(path: Path, chunks: Iterator[str]) -> Iterator[Record]:
    """Yield the records of a document whose text arrives in `chunks`. Errors name a line of `path`."""
    text, position, line, item_count, depth = "", 0, 1, 0, 0
    while True:
        separators = _SEPARATORS.match(text, position)[0]  # type: ignore[index]
        line, depth = line + separators.count("\n"), depth + separators.count("[") - separators.count("]")
        position += len(separators)
        try:
            value, end = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            # Doubling the buffer limits how often a large value is parsed.
            if next_text := _read_chunks(chunks, len(text) - position):
                text, position = text[position:] + next_text, 0
                continue
            if position == len(text) and not depth:
                return
            line += text.count("\n", position, error.pos)
            reason = "the file ends too early" if error.pos == len(text) else error.msg
            raise UserError(f"{path}:{line}: not valid JSON, at item {item_count + 1}: {reason}") from None
        except (ValueError, RecursionError):
            raise UserError(f"{path}:{line}: item {item_count + 1} is too large or too deeply nested") from None
        item_count += 1
        yield from _build_records(path, f"{path}:{line}: item {item_count}", value, text[position:end])
        line, position = line + text.count("\n", position, end), end


def _read_chunks(chunks: Iterator[str], min_length: int) -> str:
    parts = []
    for chunk in chunks:
        parts.append(chunk)
        if (min_length := min_length - len(chunk)) < 0:
            break
    return "".join(parts)


def _build_records(path: Path, location: str, value: Any, source: str) -> Iterator[Record]:
    rows = (
        _unwrap_rows(value) if path.suffix.lower() not in (".jsonl", ".ndjson") and isinstance(value, dict) else [value]
    )
    if len(rows) > 1 and not find_lone_surrogate(rows, source):
        source = ""  # skips the search for each row
    for number, row in enumerate(rows, 1):
        yield _build_record(location if row is value else f"{path}: item {number}", row, source)


def _build_record(location: str, row: Any, source: str) -> Record:
    if isinstance(row, str):
        row = {"text": row}
    if isinstance(row, list):
        return Record(location, {}, "each row should be an object, not an array; for one document, use --format json")
    if not isinstance(row, dict):
        return Record(location, {}, 'each row should be an object like {"text": "...", "labels": [...]}')
    error = find_lone_surrogate(row, source)
    return Record(location, {} if error else row, error)


def _unwrap_rows(value: dict[str, Any]) -> list[Any]:
    """Return the rows of `{"data": [...]}`, or of a table saved column by column. Any other object is one row."""
    columns = list(value.values())
    if len(columns) > 1 and all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        return [{name: column[index] for name, column in value.items()} for index in columns[0]]
    tables = [item for item in columns if isinstance(item, list) and item and isinstance(item[0], dict)]
    has_text = any(isinstance(value[name], str) for name in match_columns("text", value, {}))
    is_wrapper = len(tables) == 1 and "annotations" not in value and not has_text
    return (
        tables[0]
        if is_wrapper and ("translation" in tables[0][0] or match_columns("text", tables[0][0], {}))
        else [value]
    )
