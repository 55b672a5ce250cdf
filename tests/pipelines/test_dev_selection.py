"""The threshold and the adapter are chosen only on enough held-out dev examples."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import eco_dist
from eco_dist.generation.voting import DEFAULT_THRESHOLD, MIN_DEV_EXAMPLES, THRESHOLDS, select_threshold
from eco_dist.utils.files import read_json, write_json
from tests.support import tiny

OVERRIDES = ["method=sft", "train.epochs=1", "predict.beams=3"]


def replace_dev(job, rows):
    path = tiny.write_jsonl(Path(job["output"]).with_name("dev.jsonl"), rows)
    return job | {"data": job["data"] | {"dev": str(path)}}


def run_with_best_score_on_warmup(job, interrupt_on_event):
    interrupt_on_event("step", stage="train", step=1)
    with pytest.raises(KeyboardInterrupt):
        eco_dist.run(job, OVERRIDES)
    path = Path(job["output"], "dev", "warmup.json")
    write_json(path, read_json(path) | {"f1": 101.0, "threshold": 0.5})
    return eco_dist.run(job, OVERRIDES)


@given(st.lists(st.floats(0, 100), min_size=len(THRESHOLDS), max_size=len(THRESHOLDS)), st.integers(0, 5000))
def test_threshold_moves_away_from_the_default_only_as_dev_grows(scores, example_count):
    smaller, larger = (select_threshold(scores, example_count * factor) for factor in (1, 4))
    assert abs(smaller - DEFAULT_THRESHOLD) <= abs(larger - DEFAULT_THRESHOLD) + 1e-6
    assert smaller == DEFAULT_THRESHOLD or example_count >= MIN_DEV_EXAMPLES


@pytest.mark.parametrize(("example_count", "expected"), [(3, 0.35), (30, 0.35), (400, 0.5), (10**6, 0.6)])
def test_threshold_is_shrunk_by_the_size_of_dev(example_count, expected):
    # The penalized optimum is 0.6 - 2 / sqrt(example_count), and never below the default.
    scores = [70 - 50 * (threshold - 0.6) ** 2 for threshold in THRESHOLDS]
    assert select_threshold(scores, example_count) == expected


def test_threshold_is_the_center_of_a_plateau_and_not_an_isolated_peak():
    scores = [90 if threshold == 0.2 else 80 if 0.6 <= threshold <= 0.8 else 50 for threshold in THRESHOLDS]
    assert select_threshold(scores, 500) == 0.7


def test_large_dev_split_selects_the_adapter_and_the_threshold(job, interrupt_on_event):
    metrics = run_with_best_score_on_warmup(replace_dev(job, tiny.generate_reviews(30, seed=77)), interrupt_on_event)
    assert (metrics["adapter"], metrics["test"]["threshold"]) == ("warmup", 0.5)
    assert metrics["chosen_on_dev"] == ["checkpoint", "threshold"]


def test_rescored_run_evaluates_its_published_adapter(job, finished_run_directory):
    run = Path(shutil.copytree(finished_run_directory, job["output"]))
    shutil.copytree(run / "adapters" / "warmup", run / "adapter", dirs_exist_ok=True)
    (run / "metrics.json").unlink()
    assert eco_dist.run(job)["adapter"] == "warmup"


def test_three_held_out_dev_examples_are_too_few_for_selection(job, interrupt_on_event, capsys):
    rows = tiny.generate_reviews(3, seed=77) + tiny.read_jsonl(Path(job["data"]["train"]))
    metrics = run_with_best_score_on_warmup(replace_dev(job, rows), interrupt_on_event)
    assert (metrics["adapter"], metrics["test"]["threshold"], metrics["chosen_on_dev"]) == ("round-1", 0.35, [])
    assert (metrics["dev"]["examples"], metrics["dev"]["in_train"]) == (3, 25)
    assert "too small to choose on: it has 3 held-out examples" in capsys.readouterr().err


def test_dev_and_test_equal_to_train_are_counted_and_have_no_headline_score(job, capsys):
    job["data"] = dict.fromkeys(job["data"], job["data"]["train"])
    metrics = eco_dist.run(job, OVERRIDES)
    for split in ("dev", "test"):
        assert (metrics[split]["f1"], metrics[split]["examples"], metrics[split]["in_train"]) == (None, 0, 25)
    assert metrics["test"]["all_rows"]["f1"] > 0 and metrics["dev_history"] == {}
    assert "25 of 25 dev examples are also in train" in capsys.readouterr().err
