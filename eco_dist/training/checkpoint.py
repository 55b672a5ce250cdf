"""The training state in a form that does not depend on world size: fp32 weights, Adam's moments and the step."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from deepspeed import utils
from safetensors.torch import load_file
from torch import Tensor

from eco_dist.utils.checksum import write_with_checksum

_MOMENT_NAMES = ("exp_avg", "exp_avg_sq")
_STATE_NAMES = ("weights", *_MOMENT_NAMES)


@dataclass(frozen=True)
class TrainingState:
    """Unsharded fp32 tensors by LoRA weight name, and Adam's step count. The field names are keys in a checkpoint."""

    weights: dict[str, Tensor]
    exp_avg: dict[str, Tensor]
    exp_avg_sq: dict[str, Tensor]
    step: int

    @classmethod
    def from_weights(cls, weights: dict[str, Tensor]) -> Self:
        """Return the state of a new optimizer over `weights`."""
        zeros = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        return cls(weights, zeros, zeros, 0)

    @classmethod
    def read(cls, checkpoint_path: Path) -> Self:
        """Read the state from the safetensors file `checkpoint_path`."""
        tensors = load_file(checkpoint_path)
        step = int(tensors.pop("step"))
        states: dict[str, dict[str, Tensor]] = {state_name: {} for state_name in _STATE_NAMES}
        for key, tensor in tensors.items():
            state_name, _, weight_name = key.partition("/")
            states[state_name][weight_name] = tensor
        return cls(**states, step=step)

    def write(self, checkpoint_path: Path) -> None:
        """Write the state to the safetensors file `checkpoint_path`, with a checksum."""
        tensors = {
            f"{state_name}/{weight_name}": tensor
            for state_name in _STATE_NAMES
            for weight_name, tensor in getattr(self, state_name).items()
        }
        tensors["step"] = torch.tensor(self.step)
        write_with_checksum(checkpoint_path, {key: tensor.numpy() for key, tensor in tensors.items()})

    @classmethod
    def gather(cls, engine: Any) -> Self:
        """Gather the state of the DeepSpeed `engine` on the CPU. This is a collective: every rank must call it."""
        adapter = engine.module.adapter

        def unflatten(flat_tensor: Tensor) -> dict[str, Tensor]:
            # Cloned, since safetensors refuses views.
            return {name: view.clone() for name, view in adapter.unflatten_weights(flat_tensor.cpu()).items()}

        return cls(
            weights=unflatten(utils.safe_get_full_fp32_param(adapter.weights)),
            exp_avg=unflatten(utils.safe_get_full_optimizer_state(adapter.weights, "exp_avg")),
            exp_avg_sq=unflatten(utils.safe_get_full_optimizer_state(adapter.weights, "exp_avg_sq")),
            step=int(next(iter(engine.optimizer.state.values()))["step"]),
        )

    def scatter_weights(self, engine: Any) -> None:
        """Set the fp32 master weights of `engine`. The next optimizer step copies them to the model."""
        parameter = engine.module.adapter.weights
        set_weights = utils.safe_set_local_fp32_param if _is_sharded(parameter) else utils.safe_set_full_fp32_param
        set_weights(parameter, _get_local_shard(self.weights, engine))

    def scatter_moments(self, engine: Any) -> None:
        """Set the Adam state of `engine`, which DeepSpeed allocates only in its first optimizer step."""
        parameter = engine.module.adapter.weights
        is_sharded = _is_sharded(parameter)
        set_moment = utils.safe_set_local_optimizer_state if is_sharded else utils.safe_set_full_optimizer_state
        for moment_name in _MOMENT_NAMES:
            set_moment(parameter, _get_local_shard(getattr(self, moment_name), engine), moment_name)
        for adam_state in engine.optimizer.state.values():
            adam_state["step"].fill_(self.step)


def _is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def _get_local_shard(tensors: dict[str, Tensor], engine: Any) -> Tensor:
    """Flatten `tensors`, and under ZeRO-3 return this rank's padded shard of them.

    ZeRO-3's setters for full tensors fail if the world size does not divide the element count.
    """
    adapter = engine.module.adapter
    flat_tensor = adapter.flatten_weights(tensors)
    if _is_sharded(adapter.weights):
        shard_size = adapter.weights.ds_tensor.ds_numel
        flat_tensor = torch.nn.functional.pad(flat_tensor, (0, shard_size * engine.world_size - flat_tensor.numel()))
        flat_tensor = flat_tensor[shard_size * engine.global_rank :][:shard_size]
    return flat_tensor.to(engine.device)
