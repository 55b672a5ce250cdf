"""Parallel text: two line-aligned files, and rows of the form `{"translation": {"de": ..., "en": ...}}`."""

import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from eco_dist.config import ReaderConfig
from eco_dist.data.formats.record import Record, iter_lines
from eco_dist.errors import UserError

_DIRECTION = re.compile(r"(?<![a-z])([a-z]{2,3})-([a-z]{2,3})(?![a-z])")
_LANGUAGE = re.compile(r"[a-z]{2}|src|tgt|source|target")


def find_target_file(path: Path, reader_config: ReaderConfig) -> Path | None:
    """Return the file beside `path` that differs only in its language suffix, as `train.en` does from `train.de`."""
    language = path.suffix[1:]
    if not path.is_file() or not (_LANGUAGE.fullmatch(language) or language == reader_config.columns.get("text")):
        return None
    if "target" in reader_config.columns and (other := path.with_suffix(f".{reader_config.columns['target']}")) != path:
        return other
    others = [file for file in sorted(path.parent.iterdir()) if file.stem == path.stem and file != path]
    others = [file for file in others if _LANGUAGE.fullmatch(file.suffix[1:]) and file.suffix not in (".gz", ".xz")]
    if len(others) > 1:
        raise UserError(
            f"{path}: several files could be its translation; choose with --column target={others[0].suffix[1:]}"
        )
    return others[0] if others else None


def read_aligned_files(source: Path, reader_config: ReaderConfig) -> Iterator[Record]:
    """Yield a record for each line of `source` and the same line of its target file."""
    if not (target := find_target_file(source, reader_config)):
        raise UserError(f"{source}: found no line-aligned target file; name its suffix with --column target=SUFFIX")
    line_pairs = zip_longest(
        map(str.strip, iter_lines(source, reader_config)), map(str.strip, iter_lines(target, reader_config))
    )
    for line_number, (text, translation) in enumerate(line_pairs, 1):
        if (text is None and translation) or (translation is None and text):
            shorter_path, longer_path = (source, target) if text is None else (target, source)
            raise UserError(
                f"{longer_path}:{line_number}: {shorter_path} ends before this line, so the two are not aligned"
            )
        yield Record(f"{source}:{line_number}", {"text": text, "target": translation})


def flatten_translation(cells: dict[str, Any], path: Path, reader_config: ReaderConfig) -> dict[str, Any]:
    """Return a column for each language. By default, a name like `test.de-en.json` gives the direction."""
    languages, others = cells["translation"], {name: cell for name, cell in cells.items() if name != "translation"}
    for source, target in [] if "text" in reader_config.columns else _DIRECTION.findall(str(path))[::-1]:
        if source in languages and target in languages:
            return others | {"text": languages[source], "target": languages[target]}
    return others | languages
