"""PyABSA's `.seg` and `.apc` files: a text with `$T$` in place of the aspect, then the aspect, then its polarity."""

import re
from collections.abc import Iterator
from pathlib import Path

from eco_dist.config import ReaderConfig
from eco_dist.data.formats.record import Record, iter_lines

_PLACEHOLDER = "$T$"
SIGNATURE = re.compile(r"\A.*\$T\$.*\n.+\n\S+$", re.MULTILINE)


def read_seg(path: Path, reader_config: ReaderConfig) -> Iterator[Record]:
    """Yield one record per tuple. The aspect's offset tells a repeated term from a repeated review."""
    location, block = "", list[str]()
    for line_number, line in enumerate(map(str.strip, iter_lines(path, reader_config)), 1):
        if _PLACEHOLDER in line and block:
            yield _parse_block(location, block)
            block = []
        if line:
            location = location if block else f"{path}:{line_number}"
            block.append(line)
    if block:
        yield _parse_block(location, block)


def _parse_block(location: str, block: list[str]) -> Record:
    if len(block) != 3 or _PLACEHOLDER not in block[0]:
        return Record(location, {}, f"expected three lines: a text with {_PLACEHOLDER}, the aspect, and its polarity")
    template, aspect, polarity = block
    text, start = template.replace(_PLACEHOLDER, aspect), template.index(_PLACEHOLDER)
    return Record(location, {"text": text, "aspect": aspect, "polarity": polarity, "aspect_start": start})
