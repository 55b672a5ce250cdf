"""Whole runs of each objective on two ranks, which start once for all of them."""

from contextlib import contextmanager
from pathlib import Path

import pytest

import eco_dist
from eco_dist.distributed.launch import launch_workers
from eco_dist.distributed.worker_groups import LocalWorkerGroup, WorkerGroups
from eco_dist.pipelines.runner import plan_job
from eco_dist.preprocessing.job_loader import load_job
from eco_dist.training.candidates import Scorer
from tests.support import REPOSITORY_ROOT, assertions
from tests.support.documentation import find_python_example
from tests.support.probe_workers import ReusableWorker

# The manual's example, so that it is known to run.
DOCUMENTED_OBJECTIVE = find_python_example("def graded(")


@pytest.fixture(scope="module")
def run_on_two_ranks(base_job, tmp_path_factory):
    initial_job = load_job(base_job | {"output": tmp_path_factory.mktemp("ranks")}, ["cluster.workers=2"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(REPOSITORY_ROOT), prepend=":")
        patch.setattr("eco_dist.distributed.worker_specs.TRAINER", "tests.support.probe_workers:ReusableWorker")
        with launch_workers(initial_job, plan_job(initial_job), Scorer(None, None, None)) as workers:

            @contextmanager
            def reuse_workers(job, plan, scorer):
                workers.activate_trainers().execute_all(ReusableWorker.reinitialize, job, plan.trainer_config)
                yield WorkerGroups(
                    plan, workers.activate_trainers(), workers.activate_trainers(), LocalWorkerGroup(scorer)
                )

            def run_job(job, overrides):
                with pytest.MonkeyPatch.context() as run_patch:
                    run_patch.setattr("eco_dist.pipelines.runner.launch_workers", reuse_workers)
                    eco_dist.run(job, [*overrides, "cluster.workers=2"])

            yield run_job


@pytest.mark.parametrize(
    ("method", "zero_stage"),
    [
        *[("dpo", 2), ("cpo", 2), ("custom", 2), ("ppo", 3)],
        *(assertions.mark_exhaustive(*case) for case in [("dpo", 3), ("cpo", 3), ("custom", 3), ("ppo", 2)]),
    ],
)
def test_two_ranks_match_a_single_rank(job, tmp_path, run_on_two_ranks, method, zero_stage):
    (file := tmp_path / "my_loss.py").write_text(DOCUMENTED_OBJECTIVE)
    overrides = [f"method={file}:graded", "loss.options.scale=0.4"] if method == "custom" else [f"method={method}"]
    overrides += ["data.limit=17", "generate.max_new_tokens=16"]
    if method == "ppo":
        overrides.append("ppo.rollout=16")
    eco_dist.run(job, [*overrides, f"output={tmp_path / 'single_rank'}"])
    run_on_two_ranks(job, [*overrides, f"cluster.zero={zero_stage}", "cluster.micro_batch_tokens=80"])
    assert assertions.read_events(Path(job["output"]), "start")[0]["plan"]["ranks"] == 2
    assertions.assert_same_training(Path(job["output"]), tmp_path / "single_rank")
