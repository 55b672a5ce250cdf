"""A fused RMSNorm for frozen weights. The transformers version takes eight operations, each a pass over memory."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def fuse_norms(model: Any) -> None:
    """Replace each standard RMSNorm in `model` with a FrozenRMSNorm. Variants, such as Gemma's, are kept."""
    for name, layer in list(model.named_modules()):
        if is_fusable_norm(layer):
            model.set_submodule(name, FrozenRMSNorm(layer.weight, layer.variance_epsilon))


def is_fusable_norm(layer: Any) -> bool:
    """Return whether `layer` is an RMSNorm whose class computes torch's rms_norm on a dummy input and weight."""
    if not type(layer).__name__.endswith("RMSNorm"):
        return False
    inputs, weight = torch.arange(16.0).view(2, 8), torch.arange(8.0)
    try:
        outputs = type(layer).forward(SimpleNamespace(weight=weight, variance_epsilon=3.0), inputs)
    except (AttributeError, TypeError):
        return False
    return torch.allclose(outputs, torch.nn.functional.rms_norm(inputs, [8], weight, 3.0))


class FrozenRMSNorm(torch.nn.Module):
    """RMSNorm over the last dimension. On a CPU it computes no gradient for `weight`."""

    def __init__(self, weight: torch.nn.Parameter, epsilon: float) -> None:
        super().__init__()
        self.weight = weight
        self.variance_epsilon = epsilon

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.is_cpu:  # torch has a fused kernel only for GPUs
            return _CpuRMSNorm.apply(inputs, self.weight, self.variance_epsilon)
        return torch.nn.functional.rms_norm(inputs, inputs.shape[-1:], self.weight, self.variance_epsilon)


class _CpuRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        float_inputs = inputs.to(torch.float32, copy=True)
        inverse_rms = (float_inputs.norm(dim=-1, keepdim=True).square() / inputs.shape[-1] + epsilon).rsqrt()
        ctx.save_for_backward(inputs, weight, inverse_rms)
        return float_inputs.mul_(inverse_rms).to(inputs.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        """Subtract from `grad_output * weight` its projection onto `inputs`, and divide by the RMS."""
        inputs, weight, inverse_rms = ctx.saved_tensors
        grad_inputs = grad_output * weight
        projection = (grad_inputs * inputs).sum(-1, keepdim=True) * inverse_rms.square() / inputs.shape[-1]
        grad_inputs.addcmul_(inputs, projection.to(inputs.dtype), value=-1)
        return grad_inputs.mul_(inverse_rms.to(inputs.dtype)), None, None
