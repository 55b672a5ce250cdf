"""`eco doctor` and its self-test."""

import re
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from eco_dist.diagnostics import system
from eco_dist.diagnostics.bug_report import format_bug_report
from eco_dist.diagnostics.processes import CheckError, ChildCall, run_in_child_processes
from eco_dist.diagnostics.results import CheckResult
from eco_dist.diagnostics.scenarios import SCENARIOS, Node, Scenario
from eco_dist.diagnostics.self_test import find_first_step_mismatch, run_self_test
from eco_dist.diagnostics.tiny_job import load_tiny_job, save_tiny_model
from eco_dist.diagnostics.trial_runs import run_weight_offload
from eco_dist.planning.advice import make_plan
from eco_dist.planning.hardware import GB, Hardware, apply_hardware_overrides
from eco_dist.preprocessing.prepared_job import read_planning_inputs
from tests.support.assertions import invoke_cli

GPU_NODE = Node(gpu_count=4, has_ray=True, has_vllm=True, has_bfloat16=True, all_reduce_works=True)
CPU_NODE = replace(GPU_NODE, gpu_count=0)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    save_tiny_model(directory := tmp_path_factory.mktemp("model"))
    return directory


def test_self_test_without_ray_trains_in_process_and_explains_each_skip():
    results = {result.name: result for result in run_self_test(replace(CPU_NODE, has_ray=False), [], SCENARIOS[::2])}
    assert results["ZeRO-2"].status == "ok", results["ZeRO-2"]
    assert {name: result.detail for name, result in results.items() if result.status == "skipped"} == {
        "several ranks": "Ray is not installed, so each layout runs on one rank",
        "ZeRO-3 offload": "there is no GPU",
        "vLLM sleep mode": "Ray is not installed",
        "weight offload": "there is no GPU",
    }


@pytest.mark.exhaustive
def test_self_test_command_passes_on_two_ranks_and_prints_a_report(tmp_path):
    command = [sys.executable, "-m", "launcher", "doctor", "--self-test"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
    assert len(re.findall(r"ok +ZeRO-[23] +ranks 2", process.stdout)) == 4 and "````text" in process.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.exhaustive
def test_self_test_passes_through_a_real_vllm_engine(vllm_on_cpu):
    node = replace(CPU_NODE, all_reduce_works=False, requests_vllm=True)
    overrides = [f"generate.vllm={vllm_on_cpu['vllm'] | {'max_num_seqs': 64, 'max_num_batched_tokens': 2048}}"]
    _, result, _ = run_self_test(node, overrides, [Scenario("vLLM", uses_vllm=True)])
    assert result.status == "ok" and "engines 1" in result.detail, result.log


@pytest.mark.parametrize("gpu_count", [1, 3, 8])
def test_each_scenario_plans_its_layout_on_gpus(model_directory, gpu_count):
    node = replace(GPU_NODE, gpu_count=gpu_count)
    planning_inputs = read_planning_inputs(load_tiny_job(model_directory, []))
    scenarios = [scenario for scenario in SCENARIOS if not scenario.find_skip_reason(node)]
    assert len(scenarios) == len(SCENARIOS) - (gpu_count == 1)
    for scenario in scenarios:
        job = load_tiny_job(model_directory, scenario.build_overrides(node))
        plan = make_plan(job, *planning_inputs, apply_hardware_overrides(Hardware((gpu_count,), 16 * GB), job.cluster))
        setup = plan.trainer_config
        assert (setup.world_size, setup.zero_stage, setup.offload) == (gpu_count, scenario.zero_stage, scenario.offload)
        assert setup.dtype == "bfloat16" and bool(plan.engine_count) == scenario.uses_vllm
        assert plan.tensor_parallel == ({3: 2, 8: 8}[gpu_count] if scenario.tensor_parallel else 1)


def test_weight_offload_moves_the_whole_model(model_directory, tmp_path):
    overrides = [*Scenario("").build_overrides(replace(CPU_NODE, has_ray=False)), f"output={tmp_path}"]
    assert re.match(r"(11|5)\.\d MB left", run_weight_offload(str(model_directory), overrides)["summary"])


def test_gradient_scaled_by_the_rank_count_is_a_mismatch():
    reference = {"name": "ZeRO-2", "loss": 7.0, "grad_norm": 3.0}
    assert find_first_step_mismatch({"loss": 7.01, "grad_norm": 3.1}, reference) is None
    assert "grad_norm is 6, but 3 with ZeRO-2" in find_first_step_mismatch({"loss": 7.0, "grad_norm": 6.0}, reference)


@pytest.mark.parametrize(
    ("call", "timeout_seconds", "cause"),
    [
        (ChildCall("builtins:int", ["one"]), 60, "ValueError: invalid literal"),
        (ChildCall("signal:raise_signal", [9]), 60, "killed by signal 9"),
        (ChildCall("time:sleep", [600]), 0.5, "did not finish within 0.5 s"),
    ],
)
def test_failed_child_reports_its_cause_and_its_peers_are_killed(call, timeout_seconds, cause):
    earlier_children = set(psutil.Process().children())
    with pytest.raises(CheckError, match=cause):
        run_in_child_processes([ChildCall("time:sleep", [600]), call], timeout_seconds)
    assert set(psutil.Process().children()) <= earlier_children


def test_compiler_check_names_a_missing_compiler_or_header(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(system.sysconfig, "get_path", lambda *_: str(tmp_path))
        assert (result := system.check_compiler()).failed and "Triton needs" in result.detail
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (result := system.check_compiler()).failed and "install gcc" in result.detail


def test_old_driver_is_a_failed_check(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    (result,) = [result for result in system.check_system() if result.name.startswith("GPU")]
    assert result.failed and "driver 580" in result.detail


def test_missing_package_is_a_failed_check(monkeypatch):
    monkeypatch.setitem(sys.modules, "eco_dist.distributed.hardware", None)
    result = invoke_cli("doctor")
    assert result.exit_code == 1 and re.search(r"ok +torch.*FAILED +imports", result.stdout, re.DOTALL)


def test_bug_report_holds_no_credential_home_or_host_name():
    private = ["plain-password", "hf_" + "x" * 34, "me:pass", f"{Path.home()}/data", f" {socket.gethostname()} "]
    log = "\n".join([*private[:2], f"http://{private[2]}@localhost", *private[3:], "the real cause"])
    variables = {"VLLM_API_KEY": private[0], "NCCL_P2P_DISABLE": "1", "UNRELATED": "unrelated"}
    report = format_bug_report([CheckResult("FAILED", "ZeRO-2", f"it printed {private[0]}", log)], variables)
    assert not [text for text in [*private, "unrelated"] if text in report]
    assert "NCCL_P2P_DISABLE=1" in report and "the real cause" in report


def test_slurm_dry_run_requests_one_node_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("launcher.backends.slurm.query_largest_node", lambda partition: (None, None))
    monkeypatch.chdir(tmp_path)
    script = invoke_cli("doctor", "--self-test", "--slurm", "--dry-run", "cluster.gpus=4", "slurm.partition=gpu").stdout
    expected = {f"#SBATCH --{option}" for option in ("nodes=1", "gres=gpu:4", "partition=gpu", "time=30")}
    assert expected <= set(script.splitlines()) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.epochs=2"], "takes only these keys"),
        (["cluster.address=auto"], "checks this node"),
        (["--dry-run"], "needs --slurm"),
        (["--slurm", "--dry-run", "slurm.nodes=2"], "checks one node"),
        (["--slurm", "--dry-run", f"output={Path(__file__).parent}"], "holds other files"),
    ],
)
def test_invalid_arguments_are_refused(arguments, message):
    result = invoke_cli("doctor", *arguments)
    assert result.exit_code == 2 and message in result.stderr
