"""Fingerprints of base models, which tell whether an adapter is loaded onto the weights that it was trained on."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from safetensors import SafetensorError, safe_open

from eco_dist.config import ModelConfig
from eco_dist.errors import UserError

_SAMPLED_BLOCK_COUNT = 64
_BLOCK_BYTES = 1 << 16


@dataclass(frozen=True)
class ModelFingerprint:
    """A hash of a local model's files, or a hub model's commit. The fields and the string form are stored on disk."""

    kind: Literal["files", "revision"]
    hash: str

    def __str__(self) -> str:
        return f"{self.kind} {self.hash}"

    def matches(self, other: Self) -> bool | None:
        """Return whether `other` is the same model, or None if one is a local model and the other a hub model."""
        return self.hash == other.hash if self.kind == other.kind else None


def fingerprint_model(model: ModelConfig) -> ModelFingerprint:
    """Return the fingerprint of `model`, whose hub revision must already be resolved to a commit.

    Of a local model, only evenly spaced blocks of each file are hashed: reading a 70B model would take minutes, and
    training changes every block.
    """
    directory = Path(model.name)
    if not directory.is_dir():
        return ModelFingerprint("revision", str(model.revision))
    digest = hashlib.sha256()
    for path in sorted([*list_weight_files(directory), directory / "config.json", *directory.glob("tokenizer*")]):
        size = path.stat().st_size
        with path.open("rb") as stream:
            for offset in range(0, size, max(_BLOCK_BYTES, size // _SAMPLED_BLOCK_COUNT)):
                stream.seek(offset)
                digest.update(stream.read(_BLOCK_BYTES))
    return ModelFingerprint("files", digest.hexdigest()[:16])


def list_weight_files(directory: Path) -> list[Path]:
    """Return the weight files in the model `directory`. Raise UserError if it has none, or if one is truncated."""
    safetensors_paths = list(directory.glob("*.safetensors"))
    weight_paths = [*safetensors_paths, *directory.glob("pytorch_model*.bin")]
    if not weight_paths:
        raise UserError(f"model.name: {directory} holds no weights")
    for path in safetensors_paths:
        try:
            safe_open(path, "numpy")  # reads only the header
        except (SafetensorError, OSError) as error:
            raise UserError(f"model.name: {path} is cut short, or is a Git LFS pointer ({error})") from None
    return weight_paths
