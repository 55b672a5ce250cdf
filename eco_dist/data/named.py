"""Named public datasets: read from ECO_DATA_DIR or the cache, or else downloaded, and always verified by SHA-256."""

import hashlib
import os
from pathlib import Path
from typing import Any

from eco_dist.errors import UserError, format_suggestion
from eco_dist.utils.files import read_json

_CATALOG = read_json(Path(__file__).with_name("named.json"))
SETS: dict[str, dict[str, Any]] = _CATALOG["sets"]
FILES: dict[str, dict[str, str]] = _CATALOG["files"]
_DOWNLOAD_TIMEOUT_SECONDS = 15


def get_dataset_task(name: str) -> str | None:
    """Return the task of the dataset `name`, or None for a Hugging Face dataset, whose name has a slash."""
    return None if "/" in name else _get_catalog_entry(name)["task"]


def _get_catalog_entry(name: str) -> dict[str, Any]:
    if name.lower() not in SETS:
        raise UserError(f"data.name: no set is called '{name}'; {format_suggestion(name, SETS)}")
    return SETS[name.lower()]


def fetch_splits(name: str) -> dict[str, Path]:
    """Return the file of each split of the dataset `name`. Of two line-aligned files, return the source."""
    paths_by_split = {
        split: [fetch_file(path, **FILES[path]) for path in entry["files"]]
        for split, entry in _get_catalog_entry(name)["splits"].items()
    }
    for source_path, *other_paths in paths_by_split.values():
        for path in other_paths:
            if path.parent != source_path.parent:
                raise UserError(
                    f"data.name: {source_path} and {path} belong together; put both in ECO_DATA_DIR, or neither"
                )
    return {split: paths[0] for split, paths in paths_by_split.items()}


def fetch_file(relative_path: str, url: str, sha256: str) -> Path:
    """Return the file under ECO_DATA_DIR, or else in the cache. A missing or corrupt cached file is downloaded."""
    if (data_directory := os.environ.get("ECO_DATA_DIR")) and (path := Path(data_directory, relative_path)).is_file():
        if hashlib.sha256(path.read_bytes()).hexdigest() != sha256:
            raise UserError(
                f"data.name: {path} is not the published file: its SHA-256 differs. If it is truncated, delete it. "
                "To use modified copies, give data.train and data.test in place of data.name"
            )
        return path.absolute()

    import pooch

    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "eco-dist", "data", relative_path)
    downloader = pooch.HTTPDownloader(timeout=_DOWNLOAD_TIMEOUT_SECONDS)
    try:
        return Path(pooch.retrieve(url, f"sha256:{sha256}", path.name, path.parent, downloader=downloader))
    except (OSError, ValueError) as error:  # the errors of `requests` are OSErrors; a hash mismatch is a ValueError
        raise UserError(
            f"data.name: cannot download {url} ({error}). "
            f"Try again, or save it as {relative_path} under a directory, and set ECO_DATA_DIR to that directory"
        ) from None
