"""The activation memory of modules that a dense decoder layer does not have, traced on the meta device."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging

from eco_dist.model.norms import is_fusable_norm
from eco_dist.model.targets import get_decoder_layers, list_expert_modules

TRACED_TOKEN_COUNT = 64


def trace_extra_activations(meta_model: Any) -> tuple[int, ...]:
    """Return the bytes per token that each decoder layer of `meta_model` saves for the backward pass in bfloat16.

    Only expert blocks, recurrent blocks and unfused norms count: the planner has formulas for the other modules.
    This freezes the traced modules and converts them to bfloat16.
    """
    hidden_size = meta_model.config.get_text_config().hidden_size
    bytes_by_structure: dict[str, int] = {}

    def get_saved_bytes(module: nn.Module) -> int:
        structure = repr(module)
        if structure not in bytes_by_structure:
            bytes_by_structure[structure] = _trace_saved_bytes(module, hidden_size) if _needs_trace(module) else 0
        return bytes_by_structure[structure]

    return tuple(sum(map(get_saved_bytes, layer.children())) for layer in get_decoder_layers(meta_model))


def _needs_trace(module: nn.Module) -> bool:
    is_unfused_norm = type(module).__name__.endswith("RMSNorm") and not is_fusable_norm(module)
    is_recurrent = any(isinstance(submodule, nn.Conv1d) for submodule in module.modules())
    return is_unfused_norm or is_recurrent or bool(list_expert_modules(module))


def _trace_saved_bytes(module: nn.Module, hidden_size: int) -> int:
    """Return the bytes per token of the tensors that `module` saves, without its weights, or 0 if it cannot run."""
    module.requires_grad_(False).to(torch.bfloat16)
    inputs = torch.empty(1, TRACED_TOKEN_COUNT, hidden_size, dtype=torch.bfloat16, device="meta", requires_grad=True)
    saved_storages = set()

    def record_storage(tensor: Tensor) -> None:
        saved_storages.add(tensor.untyped_storage())

    previous_verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # suppresses warnings that optional kernels do not support the meta device
    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record_storage, lambda _: inputs):
            module(inputs)
    except Exception:  # a module may need more arguments, or tensor values; a restart then corrects a low estimate
        return 0
    finally:
        logging.set_verbosity(previous_verbosity)
    saved_storages -= {weight.untyped_storage() for weight in module.parameters()}
    return sum(storage.nbytes() for storage in saved_storages) // TRACED_TOKEN_COUNT
