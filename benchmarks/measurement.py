"""Timing of training steps, and their FLOP counts."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from eco_dist.model.batching import partition_micro_batches
from eco_dist.planning.advice import make_plan
from eco_dist.planning.hardware import apply_hardware_overrides, detect_local_hardware
from eco_dist.planning.plan import Plan
from eco_dist.preprocessing.prepared_job import PreparedJob
from eco_dist.training.schedule import StepBatch
from eco_dist.training.worker import TrainingWorker
from tests.support.workloads import DEVICE, ON_GPU

StepFunction = Callable[[StepBatch], float]  # takes an optimizer step, and returns its loss


class TimedStep(NamedTuple):
    seconds: float
    loss: float


def plan_for_local_hardware(prepared_job: PreparedJob) -> Plan:
    """Return the plan of `prepared_job` on this machine."""
    hardware = apply_hardware_overrides(detect_local_hardware(), prepared_job.job.cluster)
    return make_plan(prepared_job.job, prepared_job.dimensions, prepared_job.tokens.lengths, hardware)


def build_step_function(trainer: TrainingWorker) -> StepFunction:
    """Return a function that takes a step on `trainer`, and sums its loss terms."""

    def run_step(step: StepBatch) -> float:
        metrics = trainer.train_step(step)
        return sum(metrics.get(name, 0) for name in ("sft", "calibration", "preference"))

    return run_step


def time_step(step_function: StepFunction, step: StepBatch) -> TimedStep:
    """Time `step_function` on `step`. Reading the loss synchronizes with the GPU."""
    start = time.perf_counter()
    loss = step_function(step)
    return TimedStep(time.perf_counter() - start, loss)


def measure_peak_flops(dtype: torch.dtype) -> float:
    """Return the best FLOP/s of a square matrix product in `dtype`."""
    size, repeat_count = (8192, 20) if ON_GPU else (1024, 1000)  # several seconds, since a shared CPU's rate varies
    matrix = torch.randn(size, size, dtype=dtype, device=DEVICE)
    best_flops = 0.0
    for _ in range(repeat_count):
        start = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        best_flops = max(best_flops, 2 * size**3 / (time.perf_counter() - start))
    return best_flops


def count_model_flops(step: StepBatch, prepared_job: PreparedJob, plan: Plan) -> float:
    """Count the FLOPs of the frozen linear layers on the trees of `step`, in both passes, without recomputation."""
    dimensions = prepared_job.dimensions
    decoder_weights = sum(module.in_features * module.out_features for module in dimensions.linears.modules)
    output_weights = dimensions.hidden_size * dimensions.vocab_size
    multiply_count = 0
    for batch in partition_micro_batches(step.samples, 1, plan.trainer_config.micro_batch_tokens, True)[0]:
        nodes, logit_nodes = set(), set()
        for sample in batch:
            for completion_ids in sample.completion_ids:
                token_ids = tuple(sample.prompt_ids + completion_ids[:-1])
                prefixes = [token_ids[:length] for length in range(1, len(token_ids) + 1)]
                nodes.update(prefixes)
                logit_nodes.update(prefixes[len(sample.prompt_ids) - 1 :])
        multiply_count += len(nodes) * decoder_weights + len(logit_nodes) * output_weights
    return 4 * multiply_count
