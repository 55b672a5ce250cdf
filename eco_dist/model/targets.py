"""Selection of the linear modules that LoRA adapts (`lora.target_modules`). Importing this module imports no torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from safetensors import SafetensorError, safe_open

from eco_dist.config import AdapterConfig, Job
from eco_dist.errors import UserError, format_suggestion
from eco_dist.model.adapter_files import ADAPTER_WEIGHTS, find_adapter_directory

TargetModules = list[str] | Literal["auto"]

# PEFT's shorthand. It includes vision towers, routers and fused experts, which vLLM cannot adapt.
ALL_LINEAR = "all-linear"
# Mamba's kernels read these weights without calling the modules, so LoRA on them would have no effect.
_READ_BY_MAMBA_KERNELS = re.compile(r"\.(mixer|mamba)\.(out|dt|x)_proj$")
_ROUTER_OR_EXPERT = re.compile(r"\.(router|gate|shared_expert_gate|experts)(\.|$)")
# By model type. vLLM reorders the output rows of these base weights for its rotary embedding, but not those of lora_B.
_PERMUTED_BY_VLLM = {"llama4_text": (".q_proj", ".k_proj")}


def list_expert_modules(model: Any) -> list[Any]:
    """Return the submodules of `model` that hold the experts of a mixture-of-experts layer."""
    return [
        module
        for name, module in model.named_modules()
        if name.rpartition(".")[2] == "experts" or type(module).__name__.endswith("Experts")
    ]


def get_decoder_layers(model: Any) -> list[Any]:
    """Return the decoder layers of the language model in the transformers `model`, or [] if none are found."""
    from torch import nn

    layer_lists = (module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList))
    layer_count = model.config.get_text_config().num_hidden_layers
    return list(next((layers for layers in layer_lists if len(layers) == layer_count), ()))


@dataclass(frozen=True)
class LinearModule:
    name: str
    in_features: int
    out_features: int
    is_selectable: bool  # whether a list in lora.target_modules can name it
    is_default: bool  # whether `auto` selects it
    is_permuted_by_vllm: bool  # vLLM then misapplies its LoRA weights

    @property
    def suffix(self) -> str:
        return self.name.rpartition(".")[2]

    def matches(self, target: str) -> bool:
        """Return whether `target` is this module's name or a dot-separated suffix of it, as in PEFT."""
        return f".{self.name}".endswith(f".{target}")


@dataclass(frozen=True)
class LinearModules:
    """All linear modules of a model except its output embedding, in the order of `named_modules`."""

    modules: tuple[LinearModule, ...]
    has_experts: bool

    @classmethod
    def from_model(cls, model: Any) -> Self:
        """Classify the modules of a transformers `model`, which may be on the meta device, sharded or quantized."""
        from torch import nn
        from transformers.pytorch_utils import Conv1D

        config = model.config
        submodules = dict(model.named_modules())
        has_experts = bool(list_expert_modules(model))
        is_multimodal = any(getattr(config, key, None) for key in ("vision_config", "audio_config"))
        is_dense = not (has_experts or is_multimodal or getattr(config, "is_heterogeneous", False))
        decoder_layers = get_decoder_layers(model)
        in_decoder_layers = {module for layer in decoder_layers for module in layer.modules()}
        # These belong to neither attention nor the MLP, such as Gemma 4's per-layer input projections.
        direct_children = {child for layer in decoder_layers for child in layer.children()}
        output_embedding = model.get_output_embeddings()
        modules = []
        for name, module in submodules.items():
            if not isinstance(module, nn.Linear | Conv1D) or module is output_embedding:
                continue
            sizes = (module.nx, module.nf) if isinstance(module, Conv1D) else (module.in_features, module.out_features)
            is_selectable = (
                (is_dense or module in in_decoder_layers)
                and not _READ_BY_MAMBA_KERNELS.search(name)
                and not (has_experts and _ROUTER_OR_EXPERT.search(name))
            )
            is_permuted = name.endswith(_PERMUTED_BY_VLLM.get(config.get_text_config().model_type, ()))
            is_default = is_selectable and (is_dense or module not in direct_children) and not is_permuted
            modules.append(LinearModule(name, *sizes, is_selectable, is_default, is_permuted))
        return cls(tuple(modules), has_experts)

    def select_targets(self, target_modules: TargetModules) -> list[LinearModule]:
        """Return the modules that `target_modules` selects. Raise UserError if one of its names matches none."""
        if target_modules == [ALL_LINEAR]:
            return [module for module in self.modules if not _READ_BY_MAMBA_KERNELS.search(module.name)]
        selectable = [module for module in self.modules if module.is_selectable]
        if not selectable:
            raise UserError("model.name: the language model has no linear module that LoRA can adapt")
        if target_modules == "auto":
            return [module for module in selectable if module.is_default] or selectable
        for target in target_modules:
            if not any(module.matches(target) for module in selectable):
                raise UserError(
                    f"lora.target_modules: '{target}' matches no linear module that LoRA can adapt in this model "
                    "(embeddings, the output layer, vision towers, routers and experts are excluded); "
                    + format_suggestion(target, dict.fromkeys(module.suffix for module in selectable))
                )
        return [module for module in selectable if any(map(module.matches, target_modules))]

    def validate_targets(self, lora: AdapterConfig) -> None:
        """Raise UserError if `lora.target_modules` matches no module, or selects modules that PEFT cannot train."""
        targets = self.select_targets(lora.target_modules)
        adapts_experts = self.has_experts and lora.target_modules == [ALL_LINEAR]
        if adapts_experts and (lora.dropout or any(module.suffix == "router" for module in targets)):
            raise UserError(
                f"lora.target_modules: {ALL_LINEAR} includes this model's routers and experts, which PEFT cannot train "
                "with lora.dropout above 0, or at all if a router is a linear module. Use auto"
            )

    def includes_non_selectable(self, target_modules: TargetModules) -> bool:
        """Return whether `target_modules` reaches a vision tower, a router or an expert, as only `all-linear` can."""
        return target_modules == [ALL_LINEAR] and (
            self.has_experts or not all(module.is_selectable for module in self.select_targets(target_modules))
        )

    def infer_targets(self, weights_path: Path) -> TargetModules:
        """Return the value of `lora.target_modules` that selects the modules of the adapter in `weights_path`."""
        try:
            with safe_open(weights_path, "numpy") as weights:
                keys: Sequence[str] = weights.keys()
        except (SafetensorError, OSError) as error:
            raise UserError(f"{weights_path}: the adapter is missing or corrupt ({error})") from None
        names = {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in keys}
        if names == {module.name for module in self.select_targets("auto")}:
            return "auto"
        if not names or not names <= {module.name for module in self.modules if module.is_selectable}:
            return [ALL_LINEAR]
        suffixes = sorted({name.rpartition(".")[2] for name in names})
        return suffixes if names == {module.name for module in self.select_targets(suffixes)} else sorted(names)


def apply_lora_targets(job: Job, linears: LinearModules) -> Job:
    """Return `job` with the target modules of its `model.adapter`, if it has one. Refuse targets that cannot train."""
    if job.model.adapter and job.lora.target_modules == "auto":
        weights_path = find_adapter_directory(job.model.adapter) / ADAPTER_WEIGHTS
        job = job.with_updates(lora={"target_modules": linears.infer_targets(weights_path)})
    linears.validate_targets(job.lora)
    return job
