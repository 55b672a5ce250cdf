"""Plain text, with one review per line."""

from collections.abc import Iterator
from pathlib import Path

from eco_dist.config import ReaderConfig
from eco_dist.data.formats.record import Record, iter_lines


def read_lines(path: Path, reader_config: ReaderConfig) -> Iterator[Record]:
    """Yield a record for every line of `path`, blank lines included."""
    for line_number, line in enumerate(iter_lines(path, reader_config), 1):
        yield Record(f"{path}:{line_number}", {"text": line.removesuffix("\n")})
