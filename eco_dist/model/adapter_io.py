"""Initializing, reading and writing LoRA weights, under PEFT's tensor names and in its directory format."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from eco_dist.errors import UserError
from eco_dist.model.adapter_files import ADAPTER_WEIGHTS
from eco_dist.utils.files import atomic_write
from eco_dist.utils.seeds import derive_seed


def initialize_lora_weights(shapes: Mapping[str, torch.Size], seed: int) -> dict[str, Tensor]:
    """Return a float32 tensor for each of `shapes`, distributed as in PEFT: `lora_A` uniform, the others zero.

    A tensor depends only on `seed` and its name, so it is the same on every rank, device and PEFT version.
    """
    weights = {name: torch.zeros(shape) for name, shape in shapes.items()}
    for name, weight in weights.items():
        if ".lora_A." in name:
            bound = weight.shape[1] ** -0.5
            weight.uniform_(-bound, bound, generator=torch.Generator().manual_seed(derive_seed(seed, name)))
    return weights


def read_adapter(directory: Path) -> dict[str, Tensor]:
    """Return the weights of the PEFT adapter in `directory` by name. Raise UserError if they are unreadable."""
    weights_path = directory / ADAPTER_WEIGHTS
    try:
        return load_file(weights_path)
    except (SafetensorError, OSError) as error:
        raise UserError(f"{weights_path}: the adapter is missing or corrupt ({error})") from None


def write_adapter(directory: Path, peft_config: Any, weights: dict[str, Tensor]) -> None:
    """Atomically write `weights` and the LoraConfig `peft_config` as the PEFT adapter `directory`."""
    with atomic_write(directory) as temporary_directory:
        inference_config = dataclasses.replace(peft_config, inference_mode=True)
        inference_config.target_modules = sorted(peft_config.target_modules)  # a set's order differs between processes
        inference_config.save_pretrained(temporary_directory)
        # Unlike safetensors' save_file, write_bytes reports a full disk as an OSError.
        (temporary_directory / ADAPTER_WEIGHTS).write_bytes(save(weights, metadata={"format": "pt"}))
