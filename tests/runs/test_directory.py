"""The files that a run writes, and resuming from them."""

import functools
import json
from pathlib import Path

import pytest

import eco_dist
from eco_dist.data.scoring import score_files
from eco_dist.runs.layout import ADAPTER_WEIGHTS
from eco_dist.training.candidates import Scorer
from tests.support import tiny
from tests.support.assertions import read_events


def test_finished_run_holds_the_selected_adapter_and_its_scores(base_job, finished_run_directory):
    metrics = json.loads((finished_run_directory / "metrics.json").read_text())
    history = metrics["dev_history"]
    assert list(history) == ["warmup", "round-1", "round-2"]
    assert metrics["dev"] == history[metrics["adapter"]]
    assert metrics["adapter"] == "round-2"  # 8 dev examples are too few to select another
    published_path = finished_run_directory / "adapter" / ADAPTER_WEIGHTS
    source_path = finished_run_directory / "adapters" / metrics["adapter"] / ADAPTER_WEIGHTS
    assert published_path.read_bytes() == source_path.read_bytes()
    assert all(metrics["seconds"][stage] > 0 for stage in ("warmup", "generate", "train", "evaluate"))
    rescored = score_files(tiny.PAIR_TASK, Path(base_job["data"]["test"]), finished_run_directory / "predictions.jsonl")
    del rescored["scores"]
    assert rescored.items() <= metrics["test"].items() and rescored["f1"] > 0


@pytest.mark.parametrize(
    ("recipe", "expected_steps"), [("default", {"warmup": 4, "train": 8}), ("paper", {"train": 8})]
)
def test_sft_trains_for_the_same_number_of_steps_as_eco(job, recipe, expected_steps):
    eco_dist.run(job, ["method=sft", f"recipe={recipe}"])
    run_directory = Path(job["output"])
    assert {event["stage"]: event["step"] for event in read_events(run_directory, "step")} == expected_steps
    assert not (run_directory / "pairs").exists()


def test_pairs_are_regenerated_at_the_configured_interval(job):
    eco_dist.run(job, ["train.warmup_epochs=0", "train.epochs=3", "pairs.every=2", "data.limit=8"])
    adapters_by_round = {event["round"]: event["adapter"] for event in read_events(Path(job["output"]), "pairs")}
    assert adapters_by_round == {"round-1": "warmup", "round-3": "round-2"}


def test_run_interrupted_in_every_stage_is_bitwise_identical_with_dropout(
    job, tmp_path, interrupt_on_event, monkeypatch
):
    monkeypatch.setattr("eco_dist.planning.plan.MAX_SHARD_PROMPTS", 64)
    job["data"] = job["data"] | {"train": tiny.write_jsonl(tmp_path / "train.jsonl", tiny.generate_reviews(70, seed=5))}
    overrides = ["lora.dropout=0.1", "train.batch_size=24", "cluster.checkpoint_minutes=0"]
    eco_dist.run(job, [*overrides, f"output={tmp_path / 'uninterrupted'}"])

    shard_starts = []
    original_score_shard = Scorer.score_shard

    @functools.wraps(original_score_shard)  # worker groups call a method by its name
    def interrupt_second_shard(self, shard):
        shard_starts.append(shard[0].start_index)
        if len(shard_starts) == 2:
            raise KeyboardInterrupt
        return original_score_shard(self, shard)

    monkeypatch.setattr(Scorer, "score_shard", interrupt_second_shard)
    interruptions = [
        ("step", {"stage": "warmup", "step": 2}),
        ("never", {}),  # the scorer interrupts this attempt
        ("step", {"stage": "train", "step": 3}),  # the last step of an epoch
        ("step", {"stage": "train", "step": 5}),
        ("evaluation", {"split": "test"}),
    ]
    for event, fields in interruptions:
        interrupt_on_event(event, **fields)
        with pytest.raises(KeyboardInterrupt):
            eco_dist.run(job, overrides)
    eco_dist.run(job, overrides)
    assert shard_starts == [0, 35, 35, 0, 35], "a finished shard is not decoded again"
    for name in (f"adapters/round-2/{ADAPTER_WEIGHTS}", "pairs/round-2.parquet", "predictions.jsonl"):
        assert Path(job["output"], name).read_bytes() == (tmp_path / "uninterrupted" / name).read_bytes()
