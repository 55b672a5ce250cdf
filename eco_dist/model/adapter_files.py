"""The file names in a PEFT adapter directory. Importing this module imports no torch."""

from pathlib import Path

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_SUBDIRECTORY = "adapter"  # in a run directory, the selected adapter


def find_adapter_directory(directory: Path) -> Path:
    """Return `directory` if it is a PEFT adapter, and otherwise the adapter of the run that it holds."""
    return directory if (directory / ADAPTER_CONFIG).exists() else directory / ADAPTER_SUBDIRECTORY
