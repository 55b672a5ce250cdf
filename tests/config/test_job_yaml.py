"""YAML 1.2 in job files, sweep files and overrides, with PyYAML as the independent YAML 1.1 implementation."""

import string
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from eco_dist.config import Job, Section
from eco_dist.config.overrides import flatten_settings
from eco_dist.errors import UserError
from eco_dist.preprocessing.job_loader import load_job, write_job
from eco_dist.sweeps.expansion import load_sweep

BASE = "model: {name: some/model}\ntask: quad\n"
DATA = "data: {train: train.csv}\n"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def dump_job(job):
    return job.model_dump(mode="json")


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("slurm.partition", "0123", "0123"),
        ("slurm.partition", "'0123'", "0123"),
        ("slurm.account", "1e3", "1e3"),
        ("slurm.gpu_type", "0x1F", "0x1F"),
        ("slurm.time", "12:00:00", "12:00:00"),
        ("slurm.time", "null", None),
        ("model.revision", "2024-05-01", "2024-05-01"),
        ("seed", "010", 10),
        ("train.weight_decay", "1e-3", 0.001),
        ("labels.categories", "[1.10,2.20]", ["1.10", "2.20"]),
        ("labels.categories", "[no, On, true, null, 1_0]", ["no", "On", "true", "null", "1_0"]),
        ("cluster.environment", "{A: 010, B: off}", {"A": "010", "B": "off"}),
        ("cluster.zero", "3", 3),
        ("generate.constrain", "no", False),
        ("cluster.gradient_checkpointing", "Yes", True),
        ("generate.vllm", "{a: no, b: 'no', c: 5e-1}", {"a": False, "b": "no", "c": 0.5}),
    ],
)
def test_value_arrives_as_typed_from_every_source(key, text, expected):
    section, _, name = key.rpartition(".")
    entry = f"{section}:\n  {name}: {text}" if section else f"{name}: {text}"
    Path("base.yaml").write_text(BASE + DATA)
    is_model_key = section == "model"
    Path("job.yaml").write_text(f"{DATA}{entry}\n  name: m" if is_model_key else BASE + DATA + entry)
    Path("set.yaml").write_text(f"job: base.yaml\nset:\n  {key}: {text}")
    Path("grid.yaml").write_text(f"job: base.yaml\ngrid:\n  {key}:\n  - {text}")
    jobs = [load_job("job.yaml"), load_job("base.yaml", [f"{key}={text}"])]
    jobs += [load_sweep(file).runs[0].job for file in ("set.yaml", "grid.yaml")]
    assert [flatten_settings(dump_job(job))[key] for job in jobs] == [expected] * 4


def test_mapping_keys_and_nested_overrides_stay_text():
    Path("job.yaml").write_text(BASE + "data: {train: a.csv, spellings: {+1: positive, 00: neutral, no: negative}}")
    job = load_job("job.yaml", ["data.columns.text=Q1: comment #2", "cluster.environment.NCCL_P2P_DISABLE=1"])
    assert job.data.spellings == {"+1": "positive", "00": "neutral", "no": "negative"}
    assert (job.data.columns, job.cluster.environment) == ({"text": "Q1: comment #2"}, {"NCCL_P2P_DISABLE": "1"})


def test_merge_keys_and_aliases_are_resolved():
    Path("job.yaml").write_text(BASE + DATA + "pairs: &search {beams: 3}\npredict: {<<: *search, penalty: 2}")
    assert (load_job("job.yaml").predict.beams, load_job("job.yaml").predict.penalty) == (3, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("log: {wandb: off}", "job.yaml:4: log.wandb: should be a project name"),
        ("generate: {vllm: {a: 1, a: 2}}", "job.yaml:4: not valid YAML: found duplicate key"),
        ("train: {warmup_steps: 10}", "for learning-rate warm-up, set train.warmup_ratio"),
        ("lr_warmup: 10", "for learning-rate warm-up, set train.warmup_ratio"),
        ("train: {warmup_epoch: 1}", "did you mean 'warmup_epochs'"),
        ("train: {lr_scheduler_type: cosine}", "did you mean 'lr_scheduler'"),
    ],
)
def test_invalid_value_is_reported_with_its_cause(text, message):
    Path("job.yaml").write_text(BASE + DATA + text)
    with pytest.raises(UserError, match=message):
        load_job("job.yaml")


AMBIGUOUS_TEXT = st.sampled_from(["no", "Off", "null", "~", "1e3", "0o17", "089", "1:30", "<<", "=", "2024-01-01"])


@settings(max_examples=25)
@given(
    AMBIGUOUS_TEXT | st.text(string.ascii_letters + string.digits + " :#.,'\"é茶", min_size=1), st.floats(1e-30, 1e30)
)
def test_written_job_has_the_same_values_in_yaml_1_1_and_1_2(tmp_path_factory, text, number):
    file = tmp_path_factory.getbasetemp() / "round-trip.yaml"
    data = {"train": "absent.csv", "columns": {text: text}}
    values = {"slurm": {"partition": text}, "train": {"adam_epsilon": number}, "output": "unused"}
    job = load_job({"model": {"name": "m"}, "data": data} | values)
    write_job(job, file)
    assert yaml.safe_load(file.read_text()) == dump_job(load_job(file)) == dump_job(job)
    file.write_text(yaml.safe_dump(dump_job(job), allow_unicode=True))  # as earlier releases wrote it
    assert dump_job(load_job(file)) == dump_job(job)


def test_every_key_has_a_description():
    sections = [field.annotation for field in Job.model_fields.values() if isinstance(field.annotation, type)]
    for section in (Job, *(section for section in sections if issubclass(section, Section))):
        assert [name for name, field in section.model_fields.items() if not field.description] == []
