"""Writing a report's files without replacing anything but an earlier report on the same runs.

The page ends in a comment that holds a hash of the run paths and a hash of each file that was written with it.
"""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from eco_dist.errors import UserError
from eco_dist.utils.files import check_overwrite, write_text

_MANIFEST = re.compile(
    rb"<!-- eco-dist report: runs (?P<runs>\w+), page (?P<page>\w+), tables(?P<tables>[ \w]*) -->\n\Z"
)


def write_outputs(
    run_directories: Iterable[Path], page_path: Path, page: str, table_files: dict[Path, str], overwrite: bool
) -> None:
    """Write `page` and `table_files` (text by path). Check every path first, so that a refusal writes nothing."""
    runs_hash = _hash_bytes(b"\0".join(sorted({os.fsencode(directory.resolve()) for directory in run_directories})))
    try:
        previous_hashes = _read_table_hashes(page_path, runs_hash)
        if previous_hashes is None:
            check_overwrite(page_path, overwrite)
        # Earlier hashes are kept, so that a call without tables, or one that is interrupted, disowns no table.
        table_hashes = (previous_hashes or set()) | {_hash_bytes(text.encode()) for text in table_files.values()}
        for path in table_files:
            if not path.is_file() or _hash_bytes(path.read_bytes()) not in table_hashes:
                check_overwrite(path, overwrite)
    except OSError as error:
        raise UserError(f"{error.filename}: cannot read it: {error.strerror}") from None
    tables = " ".join(["tables", *sorted(table_hashes)])
    manifest = f"<!-- eco-dist report: runs {runs_hash}, page {_hash_bytes(page.encode())}, {tables} -->\n"
    for path, text in ({page_path: page + manifest} | table_files).items():
        try:
            write_text(path, text)
        except OSError as error:
            raise UserError(f"{path}: cannot write it: {error.strerror}") from None


def _read_table_hashes(page_path: Path, runs_hash: str) -> set[str] | None:
    """Return the table hashes in the page at `page_path`, or None unless it is an unedited page for `runs_hash`."""
    content = page_path.read_bytes() if page_path.is_file() else b""
    manifest = _MANIFEST.search(content)
    if not manifest or manifest["runs"].decode() != runs_hash:
        return None
    is_unedited = manifest["page"].decode() == _hash_bytes(content[: manifest.start()])
    return set(manifest["tables"].decode().split()) if is_unedited else None


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
