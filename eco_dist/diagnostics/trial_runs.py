"""The trials that the self-test runs in child processes. Each raises RunError if its result is wrong."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from eco_dist.config import Job
from eco_dist.diagnostics.tiny_job import load_tiny_job, save_tiny_model
from eco_dist.distributed.environment import get_node_local_cache_env
from eco_dist.distributed.hardware import detect_hardware
from eco_dist.distributed.launch import launch_workers
from eco_dist.errors import RunError
from eco_dist.model.batching import Sample
from eco_dist.pipelines.runner import plan_job, run_job
from eco_dist.planning.plan import Plan
from eco_dist.preprocessing.prepared_job import prepare_job
from eco_dist.runs import layout
from eco_dist.runs.events import EventLog
from eco_dist.training.candidates import Scorer
from eco_dist.training.interface import Trainer
from eco_dist.utils.environment_variables import override_environment


def run_pipeline(model_directory: str, overrides: list[str], uses_sleep_mode: bool) -> dict[str, Any]:
    """Run a warm-up, pair generation and one round, with vLLM's sleep mode if `uses_sleep_mode`.

    Returns a `summary`, and the `loss` and `grad_norm` of the first step, which no layout should change.
    """
    job = _set_up_job(Path(model_directory), overrides)
    metrics = run_job(job, adjust_plan=_enable_sleep_mode) if uses_sleep_mode else run_job(job)
    events = list(EventLog(job.output / layout.EVENTS))
    plan = next(event["plan"] for event in events if event["event"] == "start")
    warmup_steps = [event for event in events if event["event"] == "step" and event["stage"] == "warmup"]
    first_loss, last_loss = warmup_steps[0]["sft"], fmean(step["sft"] for step in warmup_steps[-2:])
    if not last_loss < 0.9 * first_loss:
        raise RunError(f"the warm-up did not learn: its loss went from {first_loss:.2f} to {last_loss:.2f}")
    if not (candidate_count := metrics["pairs"]["round-1"]["error"]):
        raise RunError(f"decoding gave no candidate to train on: {metrics['pairs']['round-1']}")
    layout_keys = ("ranks", "engines", "tensor_parallel") if plan["engines"] else ("ranks",)
    counts = ", ".join(f"{key} {plan[key]}" for key in layout_keys)
    summary = f"{counts}, {plan['dtype']}, loss {first_loss:.2f} to {last_loss:.2f}, {candidate_count} candidates"
    return {"summary": summary, "loss": first_loss, "grad_norm": warmup_steps[0]["grad_norm"]}


def _set_up_job(model_directory: Path, overrides: list[str]) -> Job:
    """Return the job, after writing its model unless an earlier trial has."""
    if not (model_directory / "model.safetensors").exists():
        with override_environment(get_node_local_cache_env()):  # saving imports DeepSpeed, which creates Triton's cache
            save_tiny_model(model_directory)
    return load_tiny_job(model_directory, overrides)


def _enable_sleep_mode(plan: Plan) -> Plan:
    """Return `plan` with the placement that the planner selects only for a model that fills the GPUs."""
    return replace(plan, placement="turns", vllm_options=plan.vllm_options | {"enable_sleep_mode": True})


def run_weight_offload(model_directory: str, overrides: list[str]) -> dict[str, Any]:
    """Move one rank's base weights to host memory and back, as it does for vLLM's sleep mode. Returns a `summary`."""
    import torch

    prepared_job = prepare_job(_set_up_job(Path(model_directory), overrides))
    job = prepared_job.job
    samples = [Sample(prepared_job.tokens.prompts["train"][0], [prepared_job.tokens.labels[0]])]
    with (
        detect_hardware(job.cluster, to_run=True),
        launch_workers(job, plan_job(job), Scorer(prepared_job.task, prepared_job.codec, None)) as workers,
    ):
        trainers = workers.activate_trainers()
        trainers.execute_all(Trainer.reset_training_state, None)
        expected = trainers.execute_all(Trainer.compute_log_probs, samples)[0][0]
        allocated_bytes = torch.cuda.memory_allocated()
        (moved_bytes,) = trainers.execute_all(Trainer.offload_base_weights)
        freed_bytes = allocated_bytes - torch.cuda.memory_allocated()
        trainers.execute_all(Trainer.reload_base_weights)
        actual = trainers.execute_all(Trainer.compute_log_probs, samples)[0][0]
    if not moved_bytes or (torch.cuda.is_available() and freed_bytes < 0.9 * moved_bytes):
        raise RunError(f"moving {moved_bytes} bytes of weights to host memory freed only {freed_bytes} on the GPU")
    if not torch.allclose(torch.tensor(actual), torch.tensor(expected), rtol=1e-3):
        raise RunError(f"reloading the weights changed a log-probability from {expected} to {actual}")
    return {"summary": f"{moved_bytes / 2**20:.1f} MB left the GPU and gave the same log-probability after reloading"}
