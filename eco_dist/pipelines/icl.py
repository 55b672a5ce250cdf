"""The pipeline of in-context learning. The prompts already hold the demonstrations, so it only evaluates."""

from typing import Any

from eco_dist.distributed.worker_groups import WorkerGroup
from eco_dist.generation.interface import Engine
from eco_dist.pipelines.adapter_training import copy_initial_adapter
from eco_dist.pipelines.evaluator import Evaluator
from eco_dist.pipelines.run_generator import RunGenerator
from eco_dist.planning.plan import Plan
from eco_dist.preprocessing.prepared_job import PreparedJob
from eco_dist.runs.directory import RunDirectory


def run_in_context_learning(
    prepared_job: PreparedJob, run: RunDirectory, plan: Plan, engines: WorkerGroup[Engine]
) -> dict[str, Any]:
    """Evaluate the base model, with `model.adapter` if set, on few-shot prompts. Return the run's metrics."""
    job = prepared_job.job
    name = f"{job.icl.shots}-shot"  # used where other methods name an adapter
    if initial_adapter := copy_initial_adapter(prepared_job, run):
        engines.execute_all(Engine.load_adapter, run.get_adapter_path(initial_adapter))
    generator = RunGenerator(prepared_job, run, plan, lambda _, shards: engines.map_unordered(Engine.generate, shards))
    evaluator = Evaluator(generator)

    dev_history = {}
    needs_dev_pass = evaluator.tunes_threshold and job.evaluate.split == "test"
    if needs_dev_pass and (dev_metrics := evaluator.evaluate_on_dev(name)):
        dev_history[name] = dev_metrics
    dev_summary = evaluator.scorer.summarize_dev(dev_history, name)
    return dev_summary | evaluator.evaluate_final_split(name) | {"shots": job.icl.shots}
