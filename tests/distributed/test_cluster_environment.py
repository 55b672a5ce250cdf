"""`cluster.environment`, and the checks of credentials at submission."""

import json
import os
from pathlib import Path

import pytest

import eco_dist
from eco_dist.preprocessing.job_loader import load_job
from eco_dist.runs import tracking
from eco_dist.runs.events import EventLog
from tests.support.assertions import invoke_cli

API_KEY = "0123456789" * 4


@pytest.fixture
def job_file(job, tmp_path):
    (file := tmp_path / "job.yaml").write_text(json.dumps(job))
    return file


@pytest.fixture
def without_wandb_login(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def test_variables_are_set_during_an_in_process_run_only(job, monkeypatch):
    def record_and_interrupt(self, event, **fields):
        if event == "step":
            raise KeyboardInterrupt(os.environ["NCCL_P2P_DISABLE"], os.environ["NCCL_SOCKET_IFNAME"])

    monkeypatch.setattr(EventLog, "append", record_and_interrupt)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        eco_dist.run(job, ["cluster.environment.NCCL_P2P_DISABLE=1", "cluster.environment.NCCL_SOCKET_IFNAME=ib0"])
    assert interrupt.value.args == ("1", "ib0")
    assert "NCCL_P2P_DISABLE" not in os.environ


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("HF_TOKEN", "private-value", "HF_TOKEN_PATH"),
        ("wandb_api_key", "private-value", "credential"),
        ("AWS_SECRET_ACCESS_KEY", "private-value", "credential"),
        ("https_proxy", "http://me:private-value@localhost:3128", "credential"),
        ("MY_SETTING", "hf_" + "a" * 34, "credential"),
        ("CUDA_VISIBLE_DEVICES", "2,3", "cluster.gpus"),
        ("A=B", "private-value", "variable name"),
    ],
)
def test_credential_or_invalid_variable_is_refused_without_its_value(job, name, value, message):
    with pytest.raises(eco_dist.UserError, match=message) as error:
        load_job(job | {"cluster": {"environment": {name: value}}})
    assert value not in str(error.value)


def test_paths_and_switches_with_token_in_their_name_are_accepted(job):
    variables = {"HF_TOKEN_PATH": "/shared/token", "TOKENIZERS_PARALLELISM": "false", "NCCL_IB_PKEY": "0x8001"}
    variables["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"
    assert load_job(job | {"cluster": {"environment": variables}}).cluster.environment == variables


def test_ray_submission_forwards_cluster_environment_and_lists_unforwarded_variables(job_file, monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setenv("WANDB_API_KEY", API_KEY)
    result = invoke_cli(
        "submit", job_file, "--ray", "127.0.0.1:1", "--dry-run", "cluster.environment.NCCL_P2P_DISABLE=1"
    )
    assert "NCCL_P2P_DISABLE" in result.stdout and API_KEY not in result.output
    assert "NCCL_DEBUG" in result.stderr and "WANDB_API_KEY" in result.stderr


def test_slurm_submission_refuses_a_different_hf_home(job_file):
    result = invoke_cli("submit", job_file, "--slurm", "--dry-run", "cluster.environment.HF_HOME=/elsewhere")
    assert result.exit_code == 2 and "export HF_HOME" in result.stderr


def test_missing_wandb_login_is_refused_at_slurm_submission(job, job_file, without_wandb_login, monkeypatch):
    monkeypatch.setattr("launcher.backends.slurm.require_sbatch", lambda: None)
    result = invoke_cli("submit", job_file, "--slurm", "log.wandb=trial")
    assert result.exit_code == 2 and "wandb login" in result.stderr
    assert not Path(job["output"]).exists()


@pytest.mark.parametrize("source", ["variable", "netrc", "offline", "slurm.setup"])
def test_each_source_of_wandb_login_is_accepted(job, without_wandb_login, monkeypatch, tmp_path, source):
    overrides = ["log.wandb=trial"]
    with pytest.raises(eco_dist.UserError, match="no W&B login"):
        tracking.check_trackers(load_job(job, overrides))
    if source == "variable":
        monkeypatch.setenv("WANDB_API_KEY", API_KEY)
    elif source == "netrc":
        (tmp_path / "netrc").write_text(f"machine api.wandb.ai login user password {API_KEY}\n")
    else:
        overrides.append("cluster.environment.WANDB_MODE=offline" if source == "offline" else "slurm.setup=[. keys.sh]")
    tracking.check_trackers(load_job(job, overrides))
