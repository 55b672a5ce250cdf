"""Support for generation on a trainer's GPU: offloading for a colocated vLLM engine, and decoding under ZeRO-3."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed
from deepspeed.accelerator import get_accelerator
from torch import Tensor


def get_frozen_tensors(model: Any) -> list[Tensor]:
    """Return the tensors that store the base weights of `model`. Under ZeRO-3 these are the parameters' shards."""
    return [getattr(weight, "ds_tensor", weight) for weight in model.parameters() if not weight.requires_grad]


def offload_base_weights(engine: Any) -> list[Tensor]:
    """Move the base weights of `engine` to host memory, and return the moved tensors.

    DeepSpeed's `offload_states` does not move frozen parameters.
    """
    engine.empty_partition_cache()
    tensors = [tensor for tensor in get_frozen_tensors(engine.module) if tensor.device.type == engine.device.type]
    for tensor in tensors:
        tensor.data = tensor.data.cpu()
    release_memory()
    return tensors


def reload_base_weights(tensors: list[Tensor], device: torch.device) -> None:
    """Move the `tensors` that `offload_base_weights` returned back to `device`."""
    for tensor in tensors:
        tensor.data = tensor.data.to(device)


def release_memory() -> None:
    """Release the allocator's cached GPU memory, so that other processes can use it."""
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def synchronize_forward_passes(model: Any, run_dummy_forward: Callable[[], object]) -> Iterator[None]:
    """Make all ranks run equally many forward passes of `model`, each of which is a collective under ZeRO-3.

    After its block ends, a rank calls `run_dummy_forward` until the block has ended on every rank.
    """

    def is_any_rank_active(is_active: bool) -> bool:
        active_count = torch.tensor(int(is_active), device=get_accelerator().current_device_name())
        torch.distributed.all_reduce(active_count)
        return bool(active_count)

    def report_active(*_: Any) -> None:
        is_any_rank_active(True)

    with model.register_forward_pre_hook(report_active, prepend=True):
        yield
    while is_any_rank_active(False):
        run_dummy_forward()
