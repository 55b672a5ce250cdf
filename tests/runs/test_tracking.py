"""TensorBoard and Weights & Biases, with the real libraries and no network."""

import json
import socket
import struct
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import wandb
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.util.tensor_util import make_ndarray
from wandb.proto.wandb_internal_pb2 import Record

import eco_dist
from eco_dist.runs.events import EventLog
from tests.support import tiny
from tests.support.assertions import read_events

SECRET = "hf_not_for_anyone"
# W&B's offline log has LevelDB's record format.
BLOCK_BYTES = 32768
HEADER_BYTES = 7
FULL_RECORD, LAST_FRAGMENT = 1, 4


@pytest.fixture(scope="module")
def run_directory(base_job, tmp_path_factory):
    """A run that is interrupted in its first round and resumed from an earlier checkpoint, so some steps repeat."""
    directory = tmp_path_factory.mktemp("tracked")
    job = base_job | {"output": str(directory / "run"), "log": {"tensorboard": True, "wandb": "trial"}}
    job["slurm"] = {"setup": [f"export HF_TOKEN={SECRET}"]}
    original_append = EventLog.append

    def append_and_interrupt(self, event, **fields):
        original_append(self, event, **fields)
        if (fields.get("stage"), fields.get("step")) == ("train", 2):
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.delenv("WANDB_ERROR_REPORTING", raising=False)
        for name in ("CACHE", "CONFIG", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(directory / name))
        with pytest.MonkeyPatch.context() as first_attempt_patch, pytest.raises(KeyboardInterrupt):
            first_attempt_patch.setattr(EventLog, "append", append_and_interrupt)
            eco_dist.run(job)
        eco_dist.run(job)
        wandb.teardown()
    return directory / "run"


def read_wandb_records(path):
    data = path.read_bytes()
    offset = HEADER_BYTES
    payload = b""
    while offset < len(data):
        _, fragment_bytes, record_type = struct.unpack_from("<IHB", data, offset)
        offset += HEADER_BYTES
        payload += data[offset : offset + fragment_bytes]
        offset += fragment_bytes
        if record_type in (FULL_RECORD, LAST_FRAGMENT):
            yield Record.FromString(payload)
            payload = b""
        if (remaining_bytes := -offset % BLOCK_BYTES) < HEADER_BYTES:  # the rest of the block is padding
            offset += remaining_bytes


def assert_curves_match_run(curves, run_directory):
    steps = read_events(run_directory, "step")
    assert len(steps) == 4 + 8 + 2
    expected = {
        f"{stage}/{term}": {step["step"]: (step | step["logged"])[term] for step in steps if step["stage"] == stage}
        for stage, term in [("warmup", "sft"), ("train", "calibration"), ("train", "grad_norm")]
    }
    metrics = json.loads((run_directory / "metrics.json").read_text())
    expected["dev/f1"] = {4 * epoch: scores["f1"] for epoch, scores in enumerate(metrics["dev_history"].values())}
    expected["pairs/error"] = {4 * epoch: counts["error"] for epoch, counts in enumerate(metrics["pairs"].values())}
    expected["test/L5"] = {8: metrics["test"]["errors"]["L5"]}
    for name, points in expected.items():
        assert [step for step, _ in curves[name]] == list(points), name
        assert dict(curves[name]) == pytest.approx(points, rel=1e-5), name
    assert curves["train/label_share"]


def test_tensorboard_has_each_step_once_after_a_resume(run_directory):
    (log_path,) = (run_directory / "tensorboard").iterdir()
    curves = defaultdict(list)
    for event in EventFileLoader(str(log_path)).Load():
        for value in event.summary.value:
            curves[value.tag].append((event.step, make_ndarray(value.tensor).item()))
    assert_curves_match_run(curves, run_directory)


def test_wandb_has_one_run_over_both_attempts(run_directory):
    attempts = [list(read_wandb_records(path)) for path in sorted(run_directory.glob("wandb/offline-run-*/*.wandb"))]
    records = [record for attempt in attempts for record in attempt]
    run_keys = {(record.run.project, record.run.run_id) for record in records if record.HasField("run")}
    assert len(run_keys) == 1 and run_keys.pop()[0] == "trial"
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]
    curves = defaultdict(list)
    for record in attempts[-1]:
        row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for name, value in row.items():
            curves[name].append((row["step"], value))
    assert_curves_match_run(curves, run_directory)


def test_wandb_upload_contains_no_review_path_host_or_secret(base_job, run_directory):
    log_paths = run_directory.glob("wandb/offline-run-*/*.wandb")
    records = [str(record) for path in log_paths for record in read_wandb_records(path)]
    files = [path.read_text() for path in run_directory.glob("wandb/offline-run-*/files/**/*") if path.is_file()]
    uploaded_text = "\n".join([*records, *files])
    assert "learning_rate" in uploaded_text
    reviews = [row["text"] for path in base_job["data"].values() for row in tiny.read_jsonl(Path(path))]
    for private_text in [
        *reviews,
        SECRET,
        str(run_directory.parent.parent),
        f'"{socket.gethostname()}"',
        sys.executable,
    ]:
        assert private_text not in uploaded_text


@pytest.mark.parametrize("setting", ["log.tensorboard=true", "log.wandb=trial"])
def test_missing_tracker_package_is_refused_before_the_run_starts(job, monkeypatch, setting):
    name = setting.removeprefix("log.").partition("=")[0]
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(eco_dist.UserError, match=f"Install the `{name}` extra"):
        eco_dist.run(job, [setting])
    assert not Path(job["output"]).exists()
