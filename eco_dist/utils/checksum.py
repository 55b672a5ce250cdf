"""Safetensors files with a CRC-32, to detect corrupt checkpoints. Imports no torch, since the driver verifies them."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from eco_dist.utils.files import atomic_write


def write_with_checksum(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """Atomically write `arrays` to `path`, with their checksum in the metadata."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(save(arrays, metadata={"crc32": _compute_checksum(arrays)}))


def verify_checksum(path: Path) -> bool:
    """Return whether the file at `path` is readable and its arrays match the stored checksum."""
    try:
        with safe_open(path, "numpy") as stored:
            names = stored.keys()
            return stored.metadata() == {"crc32": _compute_checksum({name: stored.get_tensor(name) for name in names})}
    except SafetensorError:
        return False


def _compute_checksum(arrays: Mapping[str, np.ndarray]) -> str:
    crc = 0
    for name in sorted(arrays):
        crc = zlib.crc32(name.encode() + arrays[name].tobytes(), crc)
    return str(crc)
