"""Edited, missing and corrupt files in a run directory."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import eco_dist
from eco_dist.errors import UserError
from eco_dist.generation.voting import DecodingConfig
from eco_dist.model.fingerprint import ModelFingerprint
from eco_dist.preprocessing.job_loader import load_job
from eco_dist.runs.decoding import read_decoding_config, write_decoding_config
from eco_dist.runs.events import EventLog
from eco_dist.runs.fingerprints import TEMPLATES, fingerprint_plugin, format_identity_value
from eco_dist.runs.layout import ADAPTER_WEIGHTS
from eco_dist.runs.lengths import TextLengths
from eco_dist.runs.migrations import parse_fingerprint
from eco_dist.runs.record import (
    RunRecord,
    read_last_start_event,
    read_predictions,
    write_export_record,
    write_run_record,
)
from eco_dist.runs.task_files import save_task
from eco_dist.runs.validation import load_validated_task
from eco_dist.tasks import find_task
from eco_dist.training.candidates import read_pairs
from eco_dist.utils.files import read_json, write_json


@pytest.fixture
def run_directory(job, finished_run_directory):
    return Path(shutil.copytree(finished_run_directory, job["output"]))


def truncate_file(path, fraction=0.5):
    os.truncate(path, int(path.stat().st_size * fraction))


def update_json(path, **fields):
    write_json(path, read_json(path) | fields)


@pytest.mark.parametrize(
    ("section", "key", "value"), [("lora", "alpha", 8), ("lora", "rank", 4), ("model", "quantization", "4bit")]
)
def test_edited_job_file_is_refused(run_directory, section, key, value):
    values = yaml.safe_load((run_directory / "job.yaml").read_text())
    values[section][key] = value
    (run_directory / "job.yaml").write_text(yaml.safe_dump(values))
    with pytest.raises(UserError, match=f"job.yaml: {section}.{key} is {value}, but run.json says"):
        eco_dist.load(run_directory)


def test_key_deleted_from_the_job_file_keeps_its_recorded_value(run_directory):
    values = yaml.safe_load((run_directory / "job.yaml").read_text())
    del values["lora"]
    (run_directory / "job.yaml").write_text(yaml.safe_dump(values))
    assert eco_dist.load(run_directory).saved.build_engine_config().lora.dropout == 0  # the default is 0.1


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("prompt.json", {"template": "Text: {{ text }}"}),
        ("task.json", {"name": "triplet"}),
        ("task.json", {"polarities": ["bad", "good"]}),
        ("decoding.json", {"beams": 3}),
        ("lengths.json", {"max_new_tokens": 3}),
        ("adapter/adapter_config.json", {"lora_alpha": 8}),
    ],
)
def test_edited_settings_file_is_refused(run_directory, name, fields):
    update_json(run_directory / name, **fields)
    with pytest.raises(UserError, match=f"{name}: .* but run.json says"):
        eco_dist.load(run_directory)


def test_initial_adapter_with_an_edited_alpha_is_refused(job, run_directory, tmp_path):
    update_json(run_directory / "adapter/adapter_config.json", lora_alpha=8)
    with pytest.raises(UserError, match=r"lora\.alpha is 8, but run\.json says"):
        load_job(job, [f"model.adapter={run_directory}", f"output={tmp_path / 'next'}"])


def test_deleted_decoding_file_of_a_constrained_run_is_refused(run_directory):
    (run_directory / "decoding.json").unlink()
    with pytest.raises(UserError, match=r"decoding\.json: the file is missing"):
        eco_dist.load(run_directory)


def test_deleted_lengths_file_is_read_from_the_run_record(run_directory):
    expected = TextLengths(**read_json(run_directory / "lengths.json"))
    (run_directory / "lengths.json").unlink()
    assert TextLengths.read(run_directory) == expected


def test_export_refuses_an_edited_decoding_file_and_recovers_a_deleted_one(tmp_path):
    write_decoding_config(tmp_path, expected := DecodingConfig(quoting="words", beams=4, threshold=0.5))
    TextLengths.from_texts(["the tea was good"], max_new_tokens=9).write(tmp_path)
    write_export_record(tmp_path, ModelFingerprint("files", "abc"), job_settings={}, is_merged=False)
    assert RunRecord.read(tmp_path).base_model_fingerprint == ModelFingerprint("files", "abc")
    update_json(tmp_path / "decoding.json", beams=1)
    with pytest.raises(UserError, match=r"decoding\.json: beams is 1, but export\.json says 4"):
        read_decoding_config(tmp_path)
    (tmp_path / "decoding.json").unlink()
    assert read_decoding_config(tmp_path) == expected


def test_edited_task_code_is_refused_before_it_runs(tmp_path):
    (source_path := tmp_path / "own.py").write_text("from eco_dist.tasks import TupleTask\nclass Own(TupleTask): ...")
    save_task(task := find_task(f"{source_path}:Own"), tmp_path)
    write_run_record(tmp_path, {"task": fingerprint_plugin(task.plugin)}, task.categories)
    assert load_validated_task(RunRecord.read(tmp_path)).name == "Own"
    (tmp_path / "task.py").write_text("raise SystemExit")
    with pytest.raises(UserError, match=r"task\.py: task is Own in code with hash"):
        load_validated_task(RunRecord.read(tmp_path))


def test_category_run_needs_its_unedited_task_file(tmp_path):
    save_task(task := find_task("category").with_learned_categories(["food", "service"]), tmp_path)
    write_run_record(tmp_path, {"task": "category"}, task.categories)
    record = RunRecord.read(tmp_path)
    assert load_validated_task(record).categories == ("food", "service")
    update_json(tmp_path / "task.json", categories=["food"])
    with pytest.raises(UserError, match=r"task\.json: labels\.categories is"):
        load_validated_task(record)
    (tmp_path / "task.json").unlink()
    with pytest.raises(UserError, match=r"task\.json: the file is missing"):
        load_validated_task(record)


@pytest.mark.parametrize("fraction", [0, 0.5])
@pytest.mark.parametrize(
    "name",
    [
        f"adapter/{ADAPTER_WEIGHTS}",
        "adapter/adapter_config.json",
        "run.json",
        "metrics.json",
        "prompt.json",
        "task.json",
        "lengths.json",
        "decoding.json",
    ],
)
def test_loading_names_a_truncated_file(run_directory, name, fraction):
    truncate_file(run_directory / name, fraction)
    with pytest.raises(UserError, match=re.escape(str(run_directory / name))):
        eco_dist.load(run_directory)


@pytest.mark.parametrize("fraction", [0, 0.01])
@pytest.mark.parametrize(
    ("name", "read_file"),
    [
        ("predictions.jsonl", read_predictions),
        ("events.jsonl", read_last_start_event),
        ("job.yaml", eco_dist.load),
        ("pairs/round-1.parquet", lambda directory: read_pairs(directory / "pairs/round-1.parquet")),
    ],
)
def test_readers_name_a_truncated_file(run_directory, name, read_file, fraction):
    truncate_file(run_directory / name, fraction)
    with pytest.raises(UserError, match=re.escape(str(run_directory / name))):
        read_file(run_directory)


def test_finished_run_restores_its_truncated_adapter(job, finished_run_directory, run_directory, capsys):
    truncate_file(run_directory / "adapter" / ADAPTER_WEIGHTS)
    truncate_file(run_directory / "predictions.jsonl", 0)
    eco_dist.run(job)
    assert "predictions.jsonl: expected 10 rows, found 0" in capsys.readouterr().err
    assert (run_directory / "adapter" / ADAPTER_WEIGHTS).read_bytes() == (
        finished_run_directory / "adapter" / ADAPTER_WEIGHTS
    ).read_bytes()


def test_corrupt_adapter_that_is_no_longer_needed_does_not_stop_a_run(job, finished_run_directory, run_directory):
    truncate_file(run_directory / "adapters/round-1" / ADAPTER_WEIGHTS)
    (run_directory / "metrics.json").unlink()
    assert eco_dist.run(job)["test"] == read_json(finished_run_directory / "metrics.json")["test"]


def test_resumed_run_rebuilds_corrupt_files_bitwise_identically(job, finished_run_directory, run_directory):
    names = [f"adapters/{name}/{ADAPTER_WEIGHTS}" for name in ("warmup", "round-2")]
    names += [f"adapter/{ADAPTER_WEIGHTS}", "pairs/round-1.parquet", "dev/round-1.json", "predictions.jsonl"]
    for name in [*names, "metrics.json"]:
        truncate_file(run_directory / name)
    log_path = run_directory / "events.jsonl"
    log_path.write_bytes(b'\0\0\xff\n[]\n{"event": "step"}\n{"eve' + log_path.read_bytes()[:-9])
    assert eco_dist.run(job)["test"] == read_json(finished_run_directory / "metrics.json")["test"]
    for name in names:
        assert (run_directory / name).read_bytes() == (finished_run_directory / name).read_bytes(), name


@given(st.lists(st.binary(max_size=20), max_size=5))
def test_corrupt_log_lines_hide_no_valid_event(tmp_path_factory, corrupt_lines):
    events = EventLog(tmp_path_factory.getbasetemp() / "corrupt-events.jsonl")
    valid_line = json.dumps({"event": "seconds", "stage": "train", "seconds": 2}).encode()
    events.path.write_bytes(b"\n".join([valid_line, *corrupt_lines, valid_line, b'{"event": "sec']))
    events.truncate_partial_line()
    events.append("seconds", stage="train", seconds=1)
    assert events.summarize_throughput()["seconds"]["train"] == 5


@given(st.sampled_from(list(TEMPLATES)), st.from_regex("[0-9a-f]{16}", fullmatch=True), st.integers(0, 10**9))
def test_format_1_sentences_upgrade_without_loss(kind, digest, count):
    extra_fields = {"examples": {"count": count}, "code": {"name": "Stars"}}
    fingerprint = {"kind": kind, "hash": digest} | extra_fields.get(kind, {})
    assert parse_fingerprint(format_identity_value(fingerprint)) == fingerprint


@pytest.mark.parametrize(
    "assignment",
    [
        *(f"key = '{name}'" for name in ("answer", "status", "Status", "text", "problem", "")),
        "gold_key = 'answer'",
        "gold_key = 'labels'",
        "metric = 'unparsed'",
        "terms = ('aspect', 'confidence')",
    ],
)
def test_task_class_with_a_reserved_name_is_refused(tmp_path, assignment):
    (path := tmp_path / "own.py").write_text(
        f"from eco_dist.tasks import TupleTask\nclass Own(TupleTask): {assignment}"
    )
    with pytest.raises(UserError, match=f"task: Own.{assignment.split()[0]} "):
        find_task(f"{path}:Own")
