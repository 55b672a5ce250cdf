"""Submission to a real Ray cluster with token authentication, whose head node has no CPUs or GPUs."""

import json
from pathlib import Path

import pytest
import yaml

from tests.support.assertions import (
    assert_same_training,
    invoke_cli,
    read_events,
    use_custom_objective_and_candidates,
    wait_for_submission,
    wait_until,
)
from tests.support.ray_cluster import find_free_port
from tests.support.requirements import require_mount_permission


def test_job_uploads_client_only_files_and_waits_for_a_late_worker(
    cluster, invoke_remote_cli, job, finished_run_directory, tmp_path
):
    require_mount_permission()
    address, running_cluster = cluster
    run_directory = Path(job["output"])
    private_directory = tmp_path / "private"
    private_directory.mkdir()
    data_directory = Path(job["data"]["train"]).parent
    job |= {"data": {split: f"{split}.jsonl" for split in job["data"]}, "prompt": {"template": "prompt.jinja"}}
    (tmp_path / "job.yaml").write_text(
        yaml.safe_dump(job | {"cluster": {"gpu_memory_gb": 48}, "generate": {"engine": "embedded"}})
    )
    mount_script = 'mount -t tmpfs none "$1" && cp "$2"/*.j* "$1"/../job.yaml "$1" && shift 2 && exec "$@"'
    with_private_mount = ["unshare", "--mount", "sh", "-c", mount_script, "sh", private_directory, data_directory]
    result = invoke_remote_cli(
        "submit", private_directory / "job.yaml", "--ray", address, command_prefix=with_private_mount
    )
    assert result.returncode == 0, result.stderr
    assert not list(private_directory.iterdir())

    wait_until(
        lambda: "Waiting up to 30 minutes for 1 GPUs" in invoke_remote_cli("logs", run_directory).stdout, poll_seconds=2
    )
    assert invoke_remote_cli("status", run_directory).stdout.startswith("running")
    assert not (run_directory / "events.jsonl").exists()
    with running_cluster.start_worker("--num-cpus=2", "--num-gpus=1", command_prefix=["env", "CUDA_VISIBLE_DEVICES=3"]):
        status = wait_for_submission(run_directory, invoke_remote_cli)
        assert status.startswith("finished"), invoke_remote_cli("logs", run_directory).stdout
    assert read_events(run_directory, "start")[0]["plan"]["gpus"] == 1
    assert_same_training(run_directory, finished_run_directory)
    token = running_cluster.environment["RAY_AUTH_TOKEN"]
    assert token not in invoke_remote_cli("logs", run_directory).stdout
    assert not any(token.encode() in path.read_bytes() for path in run_directory.rglob("*") if path.is_file())


@pytest.mark.exhaustive
def test_job_times_out_without_gpus_and_can_be_cancelled(cluster, invoke_remote_cli, job, tmp_path):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    run_directory = Path(job["output"])
    submit_arguments = ["submit", tmp_path / "job.yaml", "--ray", cluster[0], "cluster.gpus=2"]
    assert invoke_remote_cli(*submit_arguments, "cluster.timeout_minutes=0.01").returncode == 0
    assert "exited with 2" in wait_for_submission(run_directory, invoke_remote_cli)
    assert invoke_remote_cli("status", run_directory).returncode == 1
    assert "of 2 GPUs" in invoke_remote_cli("logs", run_directory).stdout

    assert invoke_remote_cli(*submit_arguments).returncode == 0
    assert invoke_remote_cli("cancel", run_directory).stdout == "cancelled\n"
    assert wait_for_submission(run_directory, invoke_remote_cli).startswith("cancelled")


@pytest.mark.exhaustive
def test_custom_objective_and_candidate_source_are_uploaded(
    cluster, invoke_remote_cli, job, finished_run_directory, tmp_path
):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    run_directory = Path(job["output"])
    with cluster[1].start_worker("--num-cpus=2"):
        with use_custom_objective_and_candidates(finished_run_directory, tmp_path) as overrides:
            result = invoke_remote_cli(
                "submit", tmp_path / "job.yaml", "--ray", cluster[0], "cluster.workers=1", *overrides
            )
        assert result.returncode == 0, result.stderr
        status = wait_for_submission(run_directory, invoke_remote_cli)
        assert status.startswith("finished"), invoke_remote_cli("logs", run_directory).stdout
    assert_same_training(run_directory, finished_run_directory)


def test_unreachable_address_and_missing_token_exit_2(cluster, invoke_remote_cli, job, tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    unreachable = invoke_remote_cli("submit", tmp_path / "job.yaml", "--ray", f"127.0.0.1:{find_free_port()}")
    assert unreachable.returncode == 2 and "usually port 8265" in unreachable.stderr
    unauthenticated = invoke_cli("submit", tmp_path / "job.yaml", "--ray", cluster[0])
    assert unauthenticated.exit_code == 2 and "wants a token" in unauthenticated.stderr
    assert "train.jsonl" in invoke_cli("submit", tmp_path / "job.yaml", "--ray", cluster[0], "--dry-run").stdout


def test_node_without_access_to_the_run_directory_fails_at_startup(cluster, invoke_remote_cli, job, tmp_path):
    require_mount_permission()
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    Path(job["output"]).mkdir()
    without_run_directory = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', job["output"]]
    with cluster[1].start_worker("--num-cpus=1", command_prefix=without_run_directory):
        result = invoke_remote_cli("run", tmp_path / "job.yaml", f"cluster.address={cluster[1].address}")
    assert result.returncode == 2 and "cannot see" in result.stderr
