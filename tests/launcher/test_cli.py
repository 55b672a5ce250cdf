"""The `eco` command, for the subcommands that run locally."""

import hashlib
import json
import os
import re
import select
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

from eco_dist.preprocessing.job_loader import load_job
from eco_dist.utils.files import PACKAGE_DATA_DIRECTORY
from tests.support import REPOSITORY_ROOT, tiny
from tests.support.assertions import invoke_cli

COMMIT = "c0ffee" * 6 + "abcd"
JOB_YAML = "model: {name: some/model}\ndata: {train: train.jsonl, test: train.jsonl}\n"


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(tmp_path / "train.jsonl", tiny.generate_reviews(30, seed=0))
    return tmp_path


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (JOB_YAML + "train:\n  epoch: 2", [], "job.yaml:4: train.epoch: unknown key; did you mean 'epochs'?"),
        (JOB_YAML + "epochs: 2", [], "job.yaml:3: epochs: unknown key; did you mean 'train.epochs'?"),
        (JOB_YAML.replace("model:", "Model:"), [], "job.yaml:1: Model: unknown key; did you mean 'model'?"),
        (JOB_YAML + "train: {batch_size: 0}", [], "job.yaml:3: train.batch_size: should be greater than or equal to 1"),
        (JOB_YAML + "train: {epochs: yes}", [], "train.epochs: should be a number"),
        (JOB_YAML + "train: {learning_rate: fast}", [], "or should be 'auto' (got 'fast')"),
        (JOB_YAML + "train: {epochs: 0, warmup_epochs: 0}", [], "nothing would be trained"),
        (
            JOB_YAML + "method: ecco",
            [],
            "job.yaml:3: method: should be a method or file.py:function; did you mean 'eco'",
        ),
        (JOB_YAML + "seed: 1\nseed: 2", [], "job.yaml:4: seed: given twice"),
        (JOB_YAML + "train:\n\tepochs: 2", [], "job.yaml:4: not valid YAML"),
        ("model: some/model\ndata: {name: laptop}", [], "job.yaml:1: model: should hold keys, such as model: {name"),
        ("model: {name: some/model}", [], "data: this key is required"),
        ("", [], "job.yaml:1: a job file holds"),
        (JOB_YAML, ["data.name=laptop"], "set exactly one of data.name"),
        (JOB_YAML, ["data={name: laptops}"], "did you mean 'laptop'?"),
        (JOB_YAML, ["pairs.beam=3"], "command line: pairs.beam: unknown key; did you mean 'beams'?"),
        (JOB_YAML, ["seed"], "should be KEY=VALUE"),
        (JOB_YAML, ["data.dev=absent.jsonl"], "data.dev: there is no file absent.jsonl"),
        (JOB_YAML, ["data.dev=job.yaml"], 'job.yaml:1: found no "text"'),
        (JOB_YAML, [], "model.name: 'some/model' is not a directory, is not in the cache"),
        (JOB_YAML, ["model.name=./absent"], "model.name: there is no directory"),
        (JOB_YAML, ["model.name=."], "is not a model directory"),
    ],
)
def test_invalid_job_exits_2_with_a_one_line_message(working_directory, text, overrides, message):
    (working_directory / "job.yaml").write_text(text)
    result = invoke_cli("run", "job.yaml", *overrides)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert not (working_directory / "runs").exists()


def test_overlong_review_is_rejected_with_its_line_number(working_directory, job):
    tiny.write_jsonl(
        working_directory / "long.jsonl", [*tiny.generate_reviews(2, seed=0), {"text": "we sat " * 300, "labels": []}]
    )
    (working_directory / "job.yaml").write_text(yaml.safe_dump(job))
    result = invoke_cli("run", "job.yaml", "data.test=long.jsonl")
    assert result.exit_code == 2 and "long.jsonl:3: the prompt takes" in result.stderr


def test_truncated_weights_are_rejected_with_the_file_name(working_directory, job):
    weights = Path(shutil.copytree(job["model"]["name"], working_directory / "model"), "model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-100])
    (working_directory / "job.yaml").write_text(yaml.safe_dump(job))
    result = invoke_cli("run", "job.yaml", "model.name=model")
    assert result.exit_code == 2 and "model.safetensors is cut short" in result.stderr


def test_run_prints_scores_output_paths_and_next_commands(working_directory, base_job, finished_run_directory):
    (working_directory / "job.yaml").write_text(yaml.safe_dump(base_job | {"output": str(finished_run_directory)}))
    metrics = json.loads((finished_run_directory / "metrics.json").read_text())
    output = invoke_cli("run", "job.yaml").stdout
    lines = [line.split() for line in output.splitlines()]
    assert ["P", "R", "F1", "L1", "L2", "L3", "L4", "L5"] in lines
    table = {(line[0], line[1]): line[4] for line in lines if len(line) == 10 and line[0][-1] == ","}
    expected = {("dev,", name): scores["f1"] for name, scores in metrics["dev_history"].items()}
    expected["test,", metrics["adapter"]] = metrics["test"]["f1"]
    assert table == {row: f"{f1:.2f}" for row, f1 in expected.items()}
    assert f"Adapter: {finished_run_directory / 'adapter'}\n" in output
    assert f"Report: {finished_run_directory / 'report.html'}\n" in output
    assert f"eco predict {finished_run_directory} " in output


def test_score_compares_two_files_line_by_line(working_directory):
    rows = tiny.read_jsonl(working_directory / "train.jsonl")
    result = json.loads(invoke_cli("score", "--task", "pair", "train.jsonl", "train.jsonl", "--json").stdout)
    assert result["f1"] == 100 and result["scores"] == [len(row["labels"]) for row in rows]
    assert "100.00" in invoke_cli("score", "train.jsonl", "train.jsonl").stdout
    for other, message in [(rows[1:], "has 29"), (rows[::-1], "other.jsonl:1: the text differs")]:
        result = invoke_cli("score", "train.jsonl", tiny.write_jsonl(working_directory / "other.jsonl", other))
        assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("program", "forbidden_modules"),
    [
        ("main(['score', 'train.jsonl', 'train.jsonl'], standalone_mode=False)", {"torch", "ray"}),
        ("main(['--help'], standalone_mode=False)", {"torch", "ray", "pydantic", "numpy"}),
        ("import launcher.submission.status", {"torch", "ray"}),
        ("import eco_dist.pipelines.runner", {"torch", "ray"}),
        ("import eco_dist.training.worker", {"ray", "vllm"}),
    ],
)
def test_heavy_libraries_are_imported_only_where_needed(working_directory, program, forbidden_modules):
    program = f"import sys; from launcher.cli import main; {program}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert not forbidden_modules & set(loaded.split())


@pytest.mark.parametrize(
    "job_file", sorted((PACKAGE_DATA_DIRECTORY / "jobs").glob("*.yaml")), ids=lambda path: path.name
)
def test_shipped_job_loads_by_name_from_any_directory(working_directory, job_file):
    job = load_job(job_file.stem)
    input_paths = [job.data.train, job.data.dev, job.data.test, job.prompt.template]
    assert all(path.is_file() for path in input_paths if path)
    assert job.output == working_directory / "runs" / job_file.stem


def test_job_overrides_recipe_defaults(working_directory):
    (working_directory / "job.yaml").write_text(JOB_YAML + "method: ECO\nrecipe: Paper\nloss: {margin: 2}\npairs:\n")
    job = load_job("job.yaml", ["train.learning_rate=1e-4"])
    assert (job.loss.margin, job.loss.log_prob, job.train.learning_rate, job.train.batch_size) == (2, "sum", 1e-4, 4)


def test_wheel_runs_the_quickstart_outside_the_checkout(working_directory, base_job):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    source = shutil.copytree(REPOSITORY_ROOT, working_directory / "source", symlinks=True, ignore=ignored)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", "dist", source], check=True)
    shutil.rmtree(source)
    shutil.unpack_archive(next(working_directory.glob("dist/*.whl")), working_directory / "site", "zip")
    overrides = [f"model.name={base_job['model']['name']}", "data.limit=8"]
    subprocess.run(
        [sys.executable, "-m", "launcher", "run", "quickstart", *overrides], cwd=working_directory / "site", check=True
    )
    resolved = yaml.safe_load((working_directory / "site/runs/quickstart/job.yaml").read_text())
    assert Path(resolved["data"]["train"]).is_relative_to(working_directory / "site")
    assert (working_directory / "site/runs/quickstart/metrics.json").exists()
    subprocess.run(
        [sys.executable, "-m", "launcher", "sweep", "table-3", "--dry-run"], cwd=working_directory / "site", check=True
    )


def test_doctor_checks_versions_and_times_an_all_reduce():
    report = subprocess.run([sys.executable, "-m", "launcher", "doctor"], capture_output=True, text=True, check=True)
    assert re.search(r"ok +deepspeed +0\.", report.stdout) and re.search(r"over 2 ranks in \d+ ms", report.stdout)


@pytest.fixture
def hub(base_job, tmp_path):
    """Serve the tiny model as `open/model` on loopback, and gate the rest. Yield variables and the downloaded names."""
    model = Path(base_job["model"]["name"])
    downloaded_names = []

    class HubHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            file = model / path.rpartition("/")[2]
            names = [*(entry.name for entry in model.iterdir()), "original/consolidated.safetensors"]
            listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
            if "open/model" not in path:
                code, error, body = 403, "GatedRepo", b""
            elif "/tree/" in path:
                code, error, body = 200, "", json.dumps(listing if path.endswith(COMMIT) else []).encode()
            elif path.startswith("/api/"):
                model_info = {"id": "open/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in names]}
                code, error, body = 200, "", json.dumps(model_info).encode()
            else:
                code, error, body = (200, "", file.read_bytes()) if file.exists() else (404, "EntryNotFound", b"")
                downloaded_names.append(file.name)
            self.send_response(code)
            etag = hashlib.sha256(body).hexdigest()
            headers = {"X-Error-Code": error, "X-Repo-Commit": COMMIT, "ETag": etag, "Content-Length": len(body)}
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        yield {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}, downloaded_names
        server.shutdown()


def test_prepare_enables_an_offline_run_and_reports_a_gated_model(working_directory, job, hub):
    (working_directory / "job.yaml").write_text(yaml.safe_dump(job))
    hub_variables, downloaded_names = hub
    online_environment = os.environ | hub_variables

    def run_command(command, model, environment):
        arguments = [sys.executable, "-m", "launcher", command, "job.yaml", f"model.name={model}", "train.epochs=0"]
        return subprocess.run(arguments, env=environment, capture_output=True, text=True)

    gated_result = run_command("prepare", "closed/model", online_environment)
    assert gated_result.returncode == 2 and "is gated" in gated_result.stderr
    result = run_command("prepare", "open/model", online_environment)
    assert COMMIT in result.stdout, result.stderr
    assert "model.safetensors" in downloaded_names and "consolidated.safetensors" not in downloaded_names
    result = run_command("run", "open/model", online_environment | {"HF_HUB_OFFLINE": "1"})
    assert result.returncode == 0, result.stderr


@pytest.mark.exhaustive
def test_local_model_makes_no_hub_request(working_directory, job):
    (working_directory / "job.yaml").write_text(yaml.safe_dump(job))
    with socket.create_server(("127.0.0.1", 0)) as hub:
        online_environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}",
            "HF_HUB_OFFLINE": "0",
        }
        command = [sys.executable, "-m", "launcher", "run", "job.yaml", "train.epochs=0"]
        subprocess.run(command, env=online_environment, check=True, timeout=60)
        assert not select.select([hub], [], [], 0)[0]
