"""Loading the weights of the base model."""

import ctypes
import importlib.util
import sys
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.utils.logging import disable_progress_bar

from eco_dist.config import ModelConfig
from eco_dist.errors import UserError
from eco_dist.model.dimensions import needs_eager_attention
from eco_dist.model.quantization import get_stored_quantization
from eco_dist.model.source import get_hub_options, read_config


def load_base_model(model: ModelConfig, dtype: torch.dtype, device: torch.device | None) -> Any:
    """Load the causal language model `model` in `dtype`, and quantize it if `model.quantization` is set.

    The weights go directly to `device`, so that ranks do not each hold a copy in host memory. Under ZeRO-3, which
    shards the weights as they load, `device` is None.
    """
    disable_progress_bar()
    import_bitsandbytes_offline()
    if not torch.cuda.is_available():
        disable_malloc_trimming()
    options = get_hub_options(model) | {"dtype": dtype, "device_map": device and {"": device}}
    config = read_config(model)
    if needs_eager_attention(config):
        options["attn_implementation"] = "eager"
    if model.quantization and not get_stored_quantization(config):
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    try:
        base_model = AutoModelForCausalLM.from_pretrained(model.name, **options)
    except (OSError, SafetensorError) as error:
        raise UserError(f"model.name: cannot load the weights of {model.name}: {error}") from None
    for layer in base_model.modules():
        # On a CPU, bitsandbytes would repack a weight for inference, in a format that has no backward pass.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
        if hasattr(layer, "compute_dtype"):  # a checkpoint that is stored in 4 bits sets its own compute dtype
            layer.compute_dtype = dtype
    return base_model


def disable_malloc_trimming() -> None:
    """Stop glibc from returning freed tensors to the OS, after which every step would page-fault them in again."""
    trim_threshold, mmap_threshold = -1, -3  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD in malloc.h
    ctypes.CDLL(None).mallopt(trim_threshold, (1 << 31) - 1)
    ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)  # the maximum that glibc accepts


def import_bitsandbytes_offline() -> None:
    """Import bitsandbytes, if it is installed, without network access.

    PEFT imports it for any model, and on some CPUs that import downloads an unused kernel from the Hugging Face Hub.
    """
    if "bitsandbytes" not in sys.modules and all(map(importlib.util.find_spec, ["bitsandbytes", "kernels"])):
        with mock.patch("kernels.get_kernel", return_value=SimpleNamespace(gemm_4bit_forward=None)):
            importlib.import_module("bitsandbytes")
