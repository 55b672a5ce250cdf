"""Real Ray, real vLLM and real ZeRO ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
import torch
import yaml

import eco_dist
from eco_dist.preprocessing.job_loader import load_job
from eco_dist.preprocessing.prepared_job import prepare_job
from eco_dist.runs.events import EventLog
from tests.support import assertions, reference
from tests.support.ray_cluster import start_ray_cluster


def test_two_ranks_match_one_rank_and_leave_no_process_or_variable(job, finished_run_directory, monkeypatch):
    processes = []
    earlier_processes = set(psutil.Process().children(recursive=True))  # left by other tests
    original_append = EventLog.append

    def inspect_processes(self, event, **fields):
        if event == "pairs" and not processes:
            processes.extend(set(psutil.Process().children(recursive=True)) - earlier_processes)
            gcs = next(process for process in processes if process.name() == "gcs_server").environ()
            assert gcs["RAY_AUTH_MODE"] == "token" and len(Path(gcs["RAY_AUTH_TOKEN_PATH"]).read_text()) == 64
        original_append(self, event, **fields)

    monkeypatch.setattr(EventLog, "append", inspect_processes)
    original_environment = dict(os.environ)
    eco_dist.run(job, ["cluster.workers=2", "cluster.micro_batch_tokens=120"])
    assertions.assert_same_training(Path(job["output"]), finished_run_directory)
    assert dict(os.environ) == original_environment
    assertions.assert_processes_exited(processes)


@pytest.mark.exhaustive
def test_run_interrupted_on_two_ranks_resumes_on_one(job, finished_run_directory, interrupt_on_event):
    interrupt_on_event("step", stage="train", step=2)
    with pytest.raises(KeyboardInterrupt):
        eco_dist.run(job, ["cluster.workers=2", "cluster.checkpoint_minutes=0"])
    eco_dist.run(job)
    run = Path(job["output"])
    assert [event["plan"]["ranks"] for event in assertions.read_events(run, "start")] == [2, 1]
    assert [event["step"] for event in assertions.read_train_steps(run)] == list(range(1, 9))
    assertions.assert_same_training(run, finished_run_directory)


def test_two_rounds_with_vllm_scorers_and_two_ranks_listen_on_loopback_only(
    job, finished_run_directory, vllm_on_cpu, tmp_path
):
    job_path = tmp_path / "job.yaml"
    job_path.write_text(yaml.safe_dump(job | {"generate": vllm_on_cpu, "cluster": {"workers": 2, "scorers": 2}}))
    run = Path(job["output"])
    (long_temp_directory := tmp_path / ("t" * 100)).mkdir()
    # A home directory that even root cannot write to, and no variable that could bind sockets to loopback.
    variables = {name: value for name, value in os.environ.items() if not name.endswith("_IFNAME")}
    variables |= {"HOME": "/proc/read-only", "TMPDIR": str(long_temp_directory)}
    command = [sys.executable, "-m", "launcher", "run", job_path]
    with psutil.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as driver:
        assertions.wait_for_event(run, "pairs")
        process_ids = {driver.pid, *(child.pid for child in driver.children(recursive=True))}
        listening = [
            connection.laddr
            for connection in psutil.net_connections()
            if connection.status == "LISTEN" and connection.pid in process_ids
        ]
        stdout = driver.communicate()[0]
    assert driver.returncode == 0
    assert stdout.split()[:3] == ["P", "R", "F1"], "standard output holds the results alone"
    assert {address.ip.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}, listening

    plan = assertions.read_events(run, "start")[0]["plan"]
    assert (plan["ranks"], plan["engines"], plan["scorers"]) == (2, 1, 2)
    assertions.assert_same_training(run, finished_run_directory)
    assert (run / "predictions.jsonl").read_text() == (finished_run_directory / "predictions.jsonl").read_text()

    prompts = prepare_job(load_job(job)).tokens.prompts["train"]
    rows = pq.read_table(run / "pairs" / "round-2.parquet").to_pylist()
    candidates = [(prompts[row["example"]], candidate) for row in rows for candidate in row["candidates"]]
    recorded = torch.tensor([candidate["log_prob"] for _, candidate in candidates])
    max_differences = {}
    for adapter in ("warmup", "round-1"):
        model = reference.load_model(job["model"]["name"], run / "adapters" / adapter)
        expected = reference.compute_log_probs(model, [(prompt, candidate["ids"]) for prompt, candidate in candidates])
        max_differences[adapter] = (recorded - expected).abs().max()
    assert max_differences["round-1"] < 1e-3 and max_differences["warmup"] > 0.1


@pytest.mark.exhaustive
def test_killed_rank_fails_the_run_when_no_restart_is_allowed(job, monkeypatch):
    original_append = EventLog.append

    def append_and_kill_rank(self, event, **fields):
        original_append(self, event, **fields)
        if event == "step" and fields["step"] == 1:
            trainers = [
                child
                for child in psutil.Process().children(recursive=True)
                if child.name().startswith("ray::TrainerActor")
            ]
            max(trainers, key=lambda process: process.memory_info().rss).kill()

    monkeypatch.setattr(EventLog, "append", append_and_kill_rank)
    with pytest.raises(eco_dist.RunError, match="Gave up after 0 restarts"):
        eco_dist.run(job, ["cluster.workers=2", "cluster.restarts=0"])


@pytest.mark.exhaustive
def test_job_connects_to_an_existing_ray_cluster_and_leaves_it_running(job, finished_run_directory, tmp_path):
    program = "import eco_dist, json, sys; eco_dist.run(json.loads(sys.argv[1]))"
    with start_ray_cluster(tmp_path, "--num-cpus=2", "--include-dashboard=false") as cluster:
        job = job | {"cluster": {"address": cluster.address}}
        subprocess.run([sys.executable, "-c", program, json.dumps(job)], env=cluster.environment, check=True)
        assert cluster.head.poll() is None
    assertions.assert_same_training(Path(job["output"]), finished_run_directory)
