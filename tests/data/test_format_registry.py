"""A new data format needs only a reader function and one entry in FORMATS."""

import json

import pytest

from eco_dist import UserError
from eco_dist.config import DataConfig, ReaderConfig
from eco_dist.data.formats import FORMATS, Format
from eco_dist.data.formats.record import Record, iter_lines
from eco_dist.data.readers import Example, read_examples
from eco_dist.data.rows import read_rows
from eco_dist.data.splits import load_splits
from tests.support.assertions import invoke_cli
from tests.support.tiny import PAIR_TASK

CONTENT = "Good tea => tea | positive\nDry cake => cake | negative\n"
EXPECTED = [
    Example("Good tea", PAIR_TASK.parse("tea | positive")),
    Example("Dry cake", PAIR_TASK.parse("cake | negative")),
]


def read_toy_records(path, reader_config):
    """Parse lines of the form `text => labels`."""
    for line_number, line in enumerate(iter_lines(path, reader_config), 1):
        text, _, labels = line.strip().partition(" => ")
        yield Record(f"{path}:{line_number}", {"text": text, "labels": labels})


@pytest.fixture
def toy_path(tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, "toy", Format(read_toy_records, (".toy",)))
    path = tmp_path / "train.toy"
    path.write_text(CONTENT)
    return path


def test_format_is_selected_by_suffix_or_by_name(toy_path):
    assert read_examples(toy_path, PAIR_TASK) == EXPECTED
    renamed_path = toy_path.rename(toy_path.with_suffix(".dat"))
    assert read_examples(renamed_path, PAIR_TASK, ReaderConfig(format="toy")) == EXPECTED


def test_format_serves_training_and_prediction(toy_path):
    splits = load_splits(DataConfig(train=toy_path, test=toy_path), PAIR_TASK, needs_dev=False)
    assert splits["train"] == EXPECTED
    assert [row.text for row in read_rows(toy_path)] == ["Good tea", "Dry cake"]


def test_format_serves_the_data_commands(toy_path, tmp_path):
    assert invoke_cli("data", "convert", toy_path, "-o", tmp_path / "converted.jsonl").exit_code == 0
    assert read_examples(tmp_path / "converted.jsonl", PAIR_TASK) == EXPECTED
    report = json.loads(invoke_cli("data", "check", toy_path, "--json").stdout)
    assert report["files"][str(toy_path)]["examples"] == 2


def test_format_inherits_label_validation_with_line_numbers(toy_path):
    toy_path.write_text(CONTENT + "Hot soup => soup | great\n")
    with pytest.raises(UserError, match=r"train\.toy:3: .*great"):
        read_examples(toy_path, PAIR_TASK)
