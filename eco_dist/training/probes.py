"""The probe adapters of the engine parity check, built on a rank."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean

import torch
from torch import Tensor

from eco_dist.model.adapter_io import initialize_lora_weights, write_adapter
from eco_dist.model.lora import FlatLoraAdapter
from eco_dist.model.value_head import VALUE_HEAD_WEIGHT_NAME
from eco_dist.training.interface import Probe
from eco_dist.training.metrics import compute_difference
from eco_dist.utils.seeds import derive_seed

# In nats per token. A weaker probe is lost in bfloat16 rounding, and a stronger one amplifies that rounding.
MIN_EFFECT, TARGET_EFFECT, MAX_EFFECT = 0.6, 1.0, 2.0
INITIAL_SCALE, MAX_SCALE_FACTOR, MAX_CALIBRATION_PASSES = 0.3, 4.0, 8


def group_modules(shapes: Mapping[str, torch.Size]) -> dict[str, list[str]]:
    """Group the lora_B names in `shapes` by module name and layer structure, the units that vLLM maps alike."""
    layers: dict[str, dict[str, str]] = defaultdict(dict)  # layer name -> module name within it -> weight name
    for name in shapes:
        if match := re.fullmatch(r"(.*?\.\d+\.|base_model\.model\.)(.*)\.lora_B\.weight", name):
            layers[match[1]][match[2]] = name
    groups: dict[str, list[str]] = defaultdict(list)
    structures: dict[tuple[tuple[str, torch.Size], ...], str] = {}
    for layer_name, modules in layers.items():
        structure = tuple((module, shapes[name]) for module, name in modules.items())
        label = f" in layers like {layer_name.removeprefix('base_model.model.').rstrip('.')}" if structures else ""
        label = structures.setdefault(structure, label)
        for module, name in modules.items():
            groups[module + label].append(name)
    return groups


def build_probes(
    adapter: FlatLoraAdapter, compute_log_probs: Callable[[], list[float]], directory: Path, should_write: bool
) -> Iterator[Probe]:
    """Yield a zero probe, then a probe for each module group, scaled until its effect is near TARGET_EFFECT.

    `compute_log_probs` runs the model that holds `adapter`. If `should_write`, the probes are saved in `directory`.
    """
    zero_weights = {name: weight.bfloat16() for name, weight in initialize_lora_weights(adapter.shapes, seed=0).items()}
    lora_scaling = adapter.peft_config.lora_alpha / adapter.peft_config.r

    def compute_probe_log_probs(weights: dict[str, Tensor]) -> list[float]:
        flat_weights = adapter.flatten_weights(weights).to(adapter.weights.dtype)
        # The hook replaces the adapter's output, so the parameter and its optimizer state stay as they are.
        with adapter.register_forward_hook(lambda _, __, output: flat_weights.to(output.device)):
            return compute_log_probs()

    def save_probe(index: int, module_group: str, weights: dict[str, Tensor], log_probs: list[float]) -> Probe:
        path = directory / f"probe-{index}"
        if should_write:
            lora_weights = {name: weight for name, weight in weights.items() if name != VALUE_HEAD_WEIGHT_NAME}
            write_adapter(path, adapter.peft_config, lora_weights)
        return Probe(module_group, path, log_probs)

    base_log_probs = compute_probe_log_probs(zero_weights)
    yield save_probe(0, "none", zero_weights, base_log_probs)
    for index, (module_group, names) in enumerate(group_modules(adapter.shapes).items(), 1):
        generator = torch.Generator().manual_seed(derive_seed(0, "probe", module_group))
        directions = {name: torch.randn(adapter.shapes[name], generator=generator) for name in names}
        # At scale 1, the update of a module's output has about the RMS of the module's input.
        scale = INITIAL_SCALE * (3 / adapter.peft_config.r) ** 0.5 / lora_scaling
        measurements = []
        for _ in range(MAX_CALIBRATION_PASSES):
            weights = zero_weights | {name: (scale * direction).bfloat16() for name, direction in directions.items()}
            log_probs = compute_probe_log_probs(weights)
            effect = compute_difference(log_probs, base_log_probs)
            if _broadcast_flag(MIN_EFFECT <= effect <= MAX_EFFECT):
                break
            measurements.append((scale, effect))
            scale = select_next_scale(measurements)
        yield save_probe(index, module_group, weights, log_probs)


def select_next_scale(measurements: Sequence[tuple[float, float]]) -> float:
    """Return the scale to try after the (scale, effect) pairs in `measurements`.

    An effect can grow much faster than its scale, and proportional steps then oscillate around TARGET_EFFECT. Once
    there is a scale on each side of it, the search therefore bisects.
    """
    weak_scales = [scale for scale, effect in measurements if effect < TARGET_EFFECT]
    strong_scales = [scale for scale, effect in measurements if effect >= TARGET_EFFECT]
    if weak_scales and strong_scales:
        return geometric_mean([max(weak_scales), min(strong_scales)])
    scale, effect = measurements[-1]
    return scale * min(MAX_SCALE_FACTOR, max(1 / MAX_SCALE_FACTOR, TARGET_EFFECT / (effect + 1e-9)))


def _broadcast_flag(value: bool) -> bool:
    """Return rank 0's `value`. Under ZeRO-3 a forward pass is a collective, so all ranks must run equally many."""
    tensor = torch.tensor(int(value), device="cuda" if torch.cuda.is_available() else "cpu")
    torch.distributed.broadcast(tensor, src=0)
    return bool(tensor)
