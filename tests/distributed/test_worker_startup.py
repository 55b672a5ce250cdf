"""Starting workers on a real Ray: timeouts, the rendezvous and `cluster.environment`."""

import os
import time

import psutil
import pytest

import eco_dist
from eco_dist.distributed.hardware import detect_hardware
from eco_dist.distributed.launch import launch_workers
from eco_dist.pipelines.runner import plan_job
from eco_dist.preprocessing.job_loader import load_job
from eco_dist.training.candidates import Scorer
from tests.support import assertions
from tests.support.faulty_workers import InspectingTrainer


def test_worker_that_hangs_at_startup_gives_the_peer_to_peer_hint(job, importable_test_modules, monkeypatch):
    monkeypatch.setattr("eco_dist.distributed.worker_specs.TRAINER", "tests.support.faulty_workers:HangingTrainer")
    monkeypatch.setattr("eco_dist.distributed.startup.MIN_STARTUP_TIMEOUT_SECONDS", 0)
    earlier_processes = set(psutil.Process().children(recursive=True))
    with pytest.raises(eco_dist.RunError, match=r"did not start within 3 s .*NCCL_P2P_DISABLE=1"):
        eco_dist.run(job, ["cluster.workers=2", "cluster.timeout_minutes=0.05"])
    assertions.assert_processes_exited(set(psutil.Process().children(recursive=True)) - earlier_processes)


def test_hung_first_all_reduce_is_reported_before_the_job_timeout(job, importable_test_modules, monkeypatch):
    monkeypatch.setattr("eco_dist.distributed.worker_specs.TRAINER", "tests.support.faulty_workers:InspectingTrainer")
    monkeypatch.setattr("eco_dist.distributed.startup.ALL_REDUCE_TIMEOUT_SECONDS", 3)
    with pytest.raises(eco_dist.RunError, match=r"first all-reduce over 2 ranks .* 3 s.*NCCL_P2P_DISABLE=1"):
        eco_dist.run(job, ["cluster.workers=2", "cluster.environment.HANG_IN_ALL_REDUCE=1"])


def test_ranks_get_cluster_environment_after_an_untimed_download_without_a_shared_store_file(
    job, importable_test_modules, monkeypatch, tmp_path
):
    def download_slowly(model):
        time.sleep(4)
        with (tmp_path / "downloads").open("a") as stream:
            print(model.name, os.environ["NCCL_P2P_DISABLE"], file=stream)

    monkeypatch.setattr("eco_dist.distributed.worker_specs.TRAINER", "tests.support.faulty_workers:InspectingTrainer")
    monkeypatch.setattr("eco_dist.distributed.startup.MIN_STARTUP_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr("eco_dist.distributed.actor_creation._download_weights", download_slowly)
    variables = {"NCCL_P2P_DISABLE": "1", "NCCL_SOCKET_IFNAME": "ib0"}
    job = load_job(job | {"cluster": {"workers": 2, "environment": variables, "timeout_minutes": 0.05}})
    job.output.mkdir()
    plan, job = plan_job(job), job.with_updates(model={"name": "hub/model"})
    with detect_hardware(job.cluster, to_run=True), launch_workers(job, plan, Scorer(None, None, None)) as workers:
        reports = workers.activate_trainers().execute_all(InspectingTrainer.get_report)
    assert (tmp_path / "downloads").read_text() == "hub/model 1\n", "once for the node"
    assert [(world_size, files) for world_size, files, _ in reports] == [(2, [])] * 2
    assert all(variables.items() <= environment.items() for *_, environment in reports)
    assert "NCCL_P2P_DISABLE" not in os.environ
