"""End-to-end sweeps of a tiny model: locally, on a Ray cluster with logical GPUs, and through Slurm."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import yaml

import eco_dist
from eco_dist.sweeps.expansion import load_sweep
from tests.support.assertions import (
    assert_bitwise_identical,
    assert_processes_exited,
    invoke_cli,
    read_events,
    wait_for_event,
    wait_for_submission,
    wait_until,
)
from tests.support.ray_cluster import find_free_port, start_ray_cluster

OBJECTIVE_SOURCE = """
import os, signal

def label_nll(chains, loss):
    return -chains.log_probs[:, 0]

def kill_process(chains, loss):
    if len(chains.lengths) != 4:  # not the dummy batch of the objective's validation
        os.kill(os.getpid(), signal.SIGKILL)
    return label_nll(chains, loss)
"""
VARIANTS = {
    "sft": {"method": "sft"},
    "killed": {"method": "custom.py:kill_process"},
    "eco": {},
    "cpo": {"method": "cpo", "pairs.chain": "random", "loss.beta": 0.5, "train.epochs": 1},
    "voted": {"predict.beams": 3},
}


def write_sweep(directory, base_job, variants, **sweep_keys):
    (directory / "custom.py").write_text(OBJECTIVE_SOURCE)
    sweep = {"job": base_job, "set": {"lora.dropout": 0.1}, "variants": variants, "output": str(directory / "out")}
    (directory / "sweep.yaml").write_text(yaml.safe_dump(sweep | sweep_keys, sort_keys=False))
    return directory / "sweep.yaml", directory / "out"


def read_copy_sources(run_directory):
    return {event["what"]: event["source"].removesuffix("_seed-0") for event in read_events(run_directory, "shared")}


def read_trained_stages(run_directory):
    return {event["stage"] for event in read_events(run_directory, "step")}


def assert_matches_standalone_run(sweep_path, variant, directory):
    (run,) = load_sweep(sweep_path, [f"variants={variant}"]).runs
    standalone_metrics = eco_dist.run(run.job.with_updates(output=directory).model_dump(mode="json"))
    assert_bitwise_identical(run.job.output, directory)
    sweep_metrics = json.loads((run.job.output / "metrics.json").read_text())
    assert all(sweep_metrics[key] == standalone_metrics[key] for key in ("test", "dev_history", "pairs", "adapter"))


@pytest.fixture(scope="module")
def finished_sweep(base_job, tmp_path_factory):
    sweep_path, sweep_directory = write_sweep(tmp_path_factory.mktemp("sweep"), base_job, VARIANTS, puzzle=True)
    return sweep_path, sweep_directory, invoke_cli("sweep", sweep_path)


def test_killed_run_is_reported_and_the_other_runs_finish(finished_sweep):
    _, sweep_directory, result = finished_sweep
    assert result.exit_code == 1 and "1 of 5 runs failed" in result.stderr
    assert "killed_seed-0: its process was killed by signal 9" in result.stderr
    for name in VARIANTS.keys() - {"killed"}:
        assert json.loads((sweep_directory / f"{name}_seed-0/puzzle.json").read_text())["puzzles"]["2"] > 0
        f1 = json.loads((sweep_directory / f"{name}_seed-0/metrics.json").read_text())["test"]["f1"]
        assert any(name in line and f"{f1:.2f}" in line for line in result.stdout.splitlines())
        assert name in (sweep_directory / "report.html").read_text()


def test_artifacts_are_produced_once_and_reused_even_from_a_failed_run(finished_sweep):
    runs = {name: finished_sweep[1] / f"{name}_seed-0" for name in VARIANTS}
    assert [name for name, run in runs.items() if "warmup" in read_trained_stages(run)] == ["sft"]
    assert read_copy_sources(runs["cpo"]).items() >= {"warm-up": "sft", "candidates": "killed"}.items()
    assert read_copy_sources(runs["voted"]) == {"warm-up": "sft", "rounds": "eco"}
    assert not read_trained_stages(runs["voted"])


@pytest.mark.parametrize("variant", ["cpo", "voted"])
def test_cached_run_is_bitwise_identical_to_standalone_run(finished_sweep, variant, tmp_path):
    assert_matches_standalone_run(finished_sweep[0], variant, tmp_path)


def test_finished_runs_are_skipped_and_changed_settings_are_rejected(finished_sweep):
    sweep_path, sweep_directory, _ = finished_sweep
    original_logs = {path: path.read_bytes() for path in sweep_directory.glob("*/events.jsonl")}
    metrics = eco_dist.sweep(sweep_path, ["variants=[sft, eco]"])
    assert metrics == {name: json.loads((sweep_directory / name / "metrics.json").read_text()) for name in metrics}
    assert list(metrics) == ["sft_seed-0", "eco_seed-0"]
    assert "eco_seed-0: finished\ncpo_seed-0: finished" in invoke_cli("sweep", sweep_path, "--dry-run").stdout
    result = invoke_cli("sweep", sweep_path, "variants=eco", "loss.weight=9")
    assert result.exit_code == 2 and "loss.weight was 1.0, is now 9" in result.stderr
    assert "not a sweep directory" in invoke_cli("sweep", sweep_path, f"output={sweep_path.parent}").stderr
    assert {path: path.read_bytes() for path in original_logs} == original_logs


@pytest.mark.exhaustive
def test_sweep_resumes_after_sigterm_sigint_and_sigkill(base_job, tmp_path):
    variants = {"sft": {"method": "sft", "train.epochs": 40}, "eco": {"train.epochs": 12}}
    sweep_path, sweep_directory = write_sweep(tmp_path, base_job, variants)
    interruptions = [(signal.SIGTERM, 75, "sft", 1), (signal.SIGINT, 130, "sft", 2), (signal.SIGKILL, -9, "eco", 1)]
    for signal_number, expected_exit_code, name, attempt_number in interruptions:
        run = sweep_directory / f"{name}_seed-0"
        command = ["env", "--default-signal", sys.executable, "-m", "launcher", "sweep", sweep_path]
        with subprocess.Popen(command) as sweep:

            def is_training(log=run / "events.jsonl", attempt_number=attempt_number):
                attempts = log.read_text().split('"event": "start"') if log.exists() else []
                return len(attempts) > attempt_number and '"event": "step"' in attempts[attempt_number]

            wait_until(is_training)
            assert "another sweep is using" in invoke_cli("sweep", sweep_path).stderr
            descendants = psutil.Process(sweep.pid).children(recursive=True)
            sweep.send_signal(signal_number)
        assert sweep.returncode == expected_exit_code
        assert_processes_exited(descendants)
        assert not (run / "metrics.json").exists()
    assert len(eco_dist.sweep(sweep_path)) == 2
    for name in variants:
        assert_matches_standalone_run(sweep_path, name, tmp_path / name)


@pytest.mark.exhaustive
def test_sweep_on_ray_assigns_each_run_a_separate_gpu(base_job, tmp_path, monkeypatch):
    record_gpu_source = f"open('{tmp_path}/gpu-' + os.environ.get('CUDA_VISIBLE_DEVICES', ''), 'a').close()"
    settings = {"cluster.gpu_memory_gb": 48, "generate.engine": "embedded", "train.epochs": 1}
    variants = {
        "a": {"method": "custom.py:label_nll"},
        "b": {"method": "custom.py:label_nll", "seed": 1},
        "c": {"method": "sft"},
    }
    sweep_path, sweep_directory = write_sweep(tmp_path, base_job, variants, set=settings, gpus=2)
    (tmp_path / "custom.py").write_text(OBJECTIVE_SOURCE + record_gpu_source)
    address = f"127.0.0.1:{find_free_port()}"
    head_options = [
        "--num-cpus=4",
        "--num-gpus=4",
        "--include-dashboard=true",
        f"--dashboard-port={address.partition(':')[2]}",
    ]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,6,7")
    with start_ray_cluster(tmp_path, *head_options) as cluster:

        def run_remote_cli(*arguments):
            command = [sys.executable, "-m", "launcher", *map(str, arguments)]
            return subprocess.run(command, env=cluster.environment, capture_output=True, text=True)

        submission = run_remote_cli("submit", sweep_path, "--ray", address)
        assert submission.returncode == 0, submission.stderr
        (tmp_path / "custom.py").write_text("edited after submission")
        status = wait_for_submission(sweep_directory, run_remote_cli)
        log = run_remote_cli("logs", sweep_directory).stdout
    assert status.startswith("finished") and "3 of 3 runs are finished" in status, log
    run_a, run_b, run_c = (sweep_directory / name for name in ("a_seed-0", "b_seed-1", "c_seed-0"))
    assert [read_events(run, "start")[0]["plan"]["gpus"] for run in (run_a, run_b, run_c)] == [1, 1, 1]
    start_times = [read_events(run, "start")[0]["time"] for run in (run_a, run_b)]
    end_times = [(run / "metrics.json").stat().st_mtime for run in (run_a, run_b)]
    assert max(start_times) < min(end_times), "the runs should overlap in time"
    used_gpu_ids = {path.name.removeprefix("gpu-") for path in tmp_path.glob("gpu-?")}
    assert len(used_gpu_ids) == 2 and used_gpu_ids < {"2", "3", "6", "7"}
    assert read_copy_sources(run_c)["warm-up"] == "a"
    assert "Placement" in (sweep_directory / "logs/c_seed-0.log").read_text()


@pytest.mark.exhaustive
def test_sweep_on_slurm_resumes_after_cancel_and_requeue(slurm, base_job, tmp_path):
    variants = {"sft": {"method": "sft", "train.epochs": 300}, "custom": {"method": "custom.py:label_nll"}}
    sweep_path, sweep_directory = write_sweep(tmp_path, base_job, variants)
    sft_run = sweep_directory / "sft_seed-0"
    # Bitwise equality with the standalone run needs the same thread count.
    submit_arguments = ["submit", sweep_path, "--slurm", f"slurm.cpus={min(2, torch.get_num_threads())}"]

    def count_steps():
        return (sft_run / "events.jsonl").read_text().count('"event": "step"')

    assert invoke_cli(*submit_arguments).exit_code == 0
    assert "wait, or `eco cancel` it" in invoke_cli(*submit_arguments).stderr
    wait_for_event(sft_run, "step")
    assert invoke_cli("cancel", sweep_directory).stdout == "cancelled\n"
    status = wait_for_submission(sweep_directory)
    assert status.startswith("cancelled") and "0 of 2 runs are finished" in status

    cancelled_step_count = count_steps()
    job_id = invoke_cli(*submit_arguments).stdout.split()[2].rstrip(".")
    wait_until(lambda: count_steps() > cancelled_step_count)
    subprocess.run(["scancel", "--batch", "--signal=USR1", job_id], check=True)  # as before the time limit
    assert wait_for_submission(sweep_directory).startswith("finished"), invoke_cli("logs", sweep_directory).stdout
    log = invoke_cli("logs", sweep_directory).stdout
    assert "Requeueing the job" in log and "Report:" in log
    assert len(read_events(sft_run, "start")) == 3 and count_steps() == 4 * 301, "no step should be repeated or skipped"
    assert "finished already" in invoke_cli(*submit_arguments).stdout
    assert_matches_standalone_run(sweep_path, "custom", tmp_path / "standalone")


def test_submission_requests_all_gpus_and_copies_each_input_once(base_job, finished_run_directory, tmp_path):
    variants = {"eco": {}, "custom": {"method": "custom.py:label_nll", "pairs.from": str(finished_run_directory)}}
    sweep_path, sweep_directory = write_sweep(tmp_path, base_job, variants, grid={"seed": [0, 1]})
    script = invoke_cli(
        "submit", sweep_path, "--slurm", "--dry-run", "gpus=8", "cluster={gpus_per_node: 4, gpu_memory_gb: 48}"
    ).stdout
    assert "--nodes=2\n" in script and "--gres=gpu:4\n" in script and '"$submission_directory/runs.json"' in script
    output_lines = invoke_cli("submit", sweep_path, "--ray", "127.0.0.1:1", "--dry-run").stdout.splitlines()
    names = [Path(line).name for line in output_lines[1:]]
    assert [names.count(name) for name in ("train.jsonl", "method.py", "lender", "custom_seed-1.yaml")] == [2, 1, 1, 1]
    assert not sweep_directory.exists()
