"""The steps that a sweep worker executes for one run: training, and optionally the puzzle."""

import pkgutil
from collections.abc import Callable
from functools import partial

from eco_dist import puzzle
from eco_dist.config import Job, find_ineffective_keys
from eco_dist.config.methods import TRAINING_CLUSTER_KEYS
from eco_dist.config.overrides import flatten_settings
from eco_dist.runs import layout

RunStep = Callable[[], None]

# In the syntax of pkgutil.resolve_name
PRELOADED_NAMES = ("eco_dist.pipelines.runner", "eco_dist.training.worker", "deepspeed.ops:__compatible_ops__")


def preload_libraries() -> None:
    """Import the training libraries before a worker forks, which saves each run several seconds."""
    from eco_dist.model.loading import import_bitsandbytes_offline

    for name in PRELOADED_NAMES:
        pkgutil.resolve_name(name)
    import_bitsandbytes_offline()


def get_remaining_steps(job: Job, with_puzzle: bool) -> list[RunStep]:
    """Return the steps of `job` whose output files are missing. The puzzle is a step only if `with_puzzle`."""
    remaining_steps: list[RunStep] = []
    if not all((job.output / name).exists() for name in (layout.METRICS, layout.REPORT)):
        remaining_steps.append(partial(_run_training, job))
    if with_puzzle and puzzle.supports_puzzle(job) and not (job.output / layout.PUZZLE_RESULT).exists():
        remaining_steps.append(partial(_solve_puzzle, job))
    return remaining_steps


def _run_training(job: Job) -> None:
    from eco_dist.pipelines.runner import run_job
    from eco_dist.sweeps.artifact_cache import restore_cached_artifacts

    run_job(job, on_open=restore_cached_artifacts)


def _solve_puzzle(job: Job) -> None:
    cluster_json = job.cluster.model_dump_json(exclude=set(TRAINING_CLUSTER_KEYS))
    ignores_vllm_options = "generate.vllm" in find_ineffective_keys(flatten_settings(job.model_dump(mode="json")))
    generate_json = job.generate.model_dump_json(include={"engine"} if ignores_vllm_options else {"engine", "vllm"})
    puzzle.solve(job.output, [f"cluster={cluster_json}", f"generate={generate_json}"])
