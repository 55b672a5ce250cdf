"""Checkpoints that are stored quantized. Importing this module imports no torch."""

import importlib.util
from typing import Any

from eco_dist.errors import UserError


def check_bitsandbytes(key: str) -> None:
    """Raise UserError, naming the job key `key`, if bitsandbytes is not installed."""
    if not importlib.util.find_spec("bitsandbytes"):
        raise UserError(f"{key}: 4-bit weights need bitsandbytes, which is not installed. Install the `4bit` extra")


def get_stored_quantization(config: Any) -> dict[str, Any]:
    """Return the `quantization_config` of a checkpoint's transformers `config`, or {} if it is not quantized."""
    stored = getattr(config, "quantization_config", None)
    return dict(stored or getattr(config.get_text_config(), "quantization_config", None) or {})


def check_stored_quantization(config: Any, model_name: str) -> None:
    """Raise UserError if the checkpoint `model_name` is stored in a quantized format other than bitsandbytes NF4."""
    if not (stored := get_stored_quantization(config)):
        return
    method = stored.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes":
        method += " " + (stored.get("bnb_4bit_quant_type", "fp4") if stored.get("load_in_4bit") else "int8")
    if method != "bitsandbytes nf4":
        raise UserError(
            f"model.name: {model_name} is stored quantized ({method}), and only bitsandbytes NF4 is supported. "
            "Use an unquantized checkpoint of this model, with model.quantization=4bit if it does not fit"
        )
    check_bitsandbytes("model.name")
