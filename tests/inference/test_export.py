"""`eco export`: its files, its validation, and serving the result."""

import json
import re
import shutil
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import eco_dist
from eco_dist.distributed.environment import LOOPBACK_ONLY_ENV, get_node_local_cache_env
from eco_dist.utils.environment_variables import DISABLE_TELEMETRY_ENV
from tests.support import assertions, tiny
from tests.support.assertions import invoke_cli
from tests.support.documentation import find_python_example, read_documentation
from tests.support.predictions import assert_rows_match_run_predictions, get_error_message, invoke_predict
from tests.support.ray_cluster import find_free_port
from tests.support.task_data import build_stars_job, generate_quad_rows, replace_job_data


def export_run(run, export_directory, *options):
    result = invoke_cli("export", run, "-o", export_directory, *options)
    assert result.exit_code == 0 and "On 10 test texts, 10 predictions" in result.stdout, result.output
    return export_directory


@pytest.mark.parametrize("merge", [False, True])
def test_export_matches_run_predictions_and_leaks_no_path_or_review(base_job, finished_run_directory, tmp_path, merge):
    export_directory = export_run(finished_run_directory, tmp_path / "export", *(["--merge"] if merge else [])).rename(
        tmp_path / "moved"
    )
    assert_rows_match_run_predictions(
        invoke_predict(export_directory, base_job["data"]["test"]), finished_run_directory
    )
    private_strings = [
        str(finished_run_directory.parent),
        *(row["text"] for row in tiny.read_jsonl(finished_run_directory / "predictions.jsonl")),
    ]
    leaking_files = {
        path.name
        for path in export_directory.iterdir()
        if any(text.encode() in path.read_bytes() for text in private_strings)
    }
    assert leaking_files == (set() if merge else {"adapter_config.json"})  # where PEFT finds the base model
    assert (
        f"{json.loads((finished_run_directory / 'metrics.json').read_text())['test']['f1']:.2f}"
        in (export_directory / "README.md").read_text()
    )
    assert "not an empty directory" in get_error_message("export", finished_run_directory, "-o", export_directory)


@pytest.mark.parametrize("task", ["quad", "translation", "Stars"])
def test_export_of_each_task_type_works_without_the_source_files(job, tmp_path, task):
    (input_directory := tmp_path / "inputs").mkdir()
    translations = [
        {"text": row["text"], "target": tiny.PAIR_TASK.render(row["labels"])} for row in tiny.generate_reviews(8, 1)
    ]
    rows = generate_quad_rows("food") if task == "quad" else translations
    job = (
        build_stars_job(job, input_directory)
        if task == "Stars"
        else replace_job_data(job, input_directory, rows, task=task)
    )
    test_metrics = eco_dist.run(job, ["method=sft", "train.epochs=0"])["test"]
    test_metrics.pop("threshold", None)
    path = (input_directory / "rows.jsonl").rename(tmp_path / "new.jsonl")
    run = Path(job["output"])
    export_directory = tmp_path / "export"
    shutil.rmtree(input_directory)
    assert "8 predictions of the export equal" in invoke_cli("export", run, "-o", export_directory).stdout
    assert (
        str(tmp_path) not in (export_directory / "README.md").read_text() + (export_directory / "task.json").read_text()
    )
    for metrics in json.loads(invoke_cli("evaluate", run, export_directory, "--data", path, "--json").stdout).values():
        assert test_metrics.items() <= metrics.items()
    predictor = eco_dist.load(export_directory)
    empty, long, short = (row[predictor.task.key] for row in predictor.predict(["", "the tea was good. " * 40, "tea"]))
    assert empty == predictor.task.nothing and type(long) is type(short)


def test_merged_weights_equal_base_plus_lora_delta(base_job, finished_run_directory, tmp_path):
    export_directory = export_run(finished_run_directory, tmp_path / "export", "--merge")
    merged, expected = (
        AutoModelForCausalLM.from_pretrained(name).state_dict()
        for name in (export_directory, base_job["model"]["name"])
    )
    adapter = assertions.read_adapter(finished_run_directory / "adapter")
    for name in (name for name in adapter if ".lora_A." in name):
        weight_delta = 32 / 8 * adapter[name.replace("lora_A", "lora_B")] @ adapter[name]
        assert weight_delta.abs().max() > 1e-4
        expected[name.removeprefix("base_model.model.").replace(".lora_A", "")] += weight_delta
    torch.testing.assert_close(merged, expected, rtol=0, atol=1e-6)


def test_export_that_disagrees_with_its_run_is_not_written(finished_run_directory, tmp_path):
    run = Path(shutil.copytree(finished_run_directory, tmp_path / "run"))
    rows = tiny.read_jsonl(run / "predictions.jsonl")
    for row in rows[:2]:  # 80% still agree
        row["labels"] = [{"aspect": "soup", "polarity": "neutral"}]
    tiny.write_jsonl(run / "predictions.jsonl", rows)
    result = invoke_cli("export", run, "-o", tmp_path / "export")
    assert result.exit_code == 1 and "nothing was exported" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("merge", [True, False])
def test_documented_client_matches_predictor_through_vllm_serve(
    merge, base_job, finished_run_directory, vllm_on_cpu, tmp_path, monkeypatch
):
    export_directory = export_run(finished_run_directory, tmp_path / "reviews-model", *(["--merge"] if merge else []))
    port = find_free_port()
    monkeypatch.chdir(tmp_path)
    for name, value in (DISABLE_TELEMETRY_ENV | LOOPBACK_ONLY_ENV | get_node_local_cache_env()).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "cpu.yaml").write_text(
        json.dumps({key.replace("_", "-"): value for key, value in vllm_on_cpu["vllm"].items()})
    )
    serve_command = re.search(
        rf"^vllm (serve {'reviews-model' if merge else 'BASE_MODEL'} .*)", read_documentation(), re.MULTILINE
    )[1]
    serve_arguments = serve_command.replace("BASE_MODEL", base_job["model"]["name"]).split()
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        *serve_arguments,
        f"--port={port}",
        "--config",
        "cpu.yaml",
    ]
    client_script = find_python_example("/v1/completions")
    client_script = client_script.replace(":8000", f":{port}") + "import sys; assert 'torch' not in sys.modules"

    def is_server_ready():
        assert server.poll() is None
        with suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200

    with subprocess.Popen([*command, "--dtype=float32"]) as server:
        try:
            assertions.wait_until(is_server_ready, poll_seconds=1)
            client_output = subprocess.run(
                [sys.executable, "-c", client_script], stdout=subprocess.PIPE, text=True, check=True
            ).stdout
        finally:
            server.terminate()
    greedy_predictor = eco_dist.load(export_directory, ["generate.constrain=false", "predict.beams=1"])
    (expected,) = greedy_predictor.predict([re.search(r'^text = "(.*)"', client_script, re.MULTILINE)[1]])
    assert expected["labels"] and client_output == f"{expected['labels']}\n"
