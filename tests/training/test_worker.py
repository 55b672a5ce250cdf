"""The training worker against a reference PyTorch loop, and the partition of its batches."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import eco_dist
from eco_dist.model.adapter_io import initialize_lora_weights, read_adapter
from eco_dist.model.batching import Sample, partition_micro_batches
from eco_dist.model.tree import PrefixTree
from eco_dist.preprocessing.job_loader import load_job
from eco_dist.preprocessing.prepared_job import prepare_job
from eco_dist.training.schedule import StageSchedule
from tests.support import assertions, reference


def get_shapes(weights):
    return {name: weight.shape for name, weight in weights.items()}


@pytest.mark.parametrize("recipe", ["default", "paper", "authors"])
def test_rounds_match_a_reference_training_loop(job, recipe):
    job["pairs"] = job["pairs"] if recipe == "default" else {"penalty": 1.5}
    overrides = [f"recipe={recipe}", "train.max_grad_norm=0.3"]
    metrics = eco_dist.run(job, overrides)
    run, prepared_job = Path(job["output"]), prepare_job(load_job(job, overrides))
    assert list(metrics["pairs"]) == (["round-1", "round-2"] if recipe == "default" else ["round-1"])
    assert metrics["pairs"]["round-1"]["two hinges"] > 0
    assert (metrics["pairs"]["round-1"]["not kept"] == 25) == (recipe == "authors")

    model = reference.load_model(job["model"]["name"], run / "adapters" / "warmup", trainable=True)
    weights = reference.get_lora_weights(model)
    initial_weights = (
        read_adapter(run / "adapters" / "warmup")
        if recipe == "default"
        else initialize_lora_weights(get_shapes(weights), 0)
    )
    for name, weight in weights.items():
        weight.data.copy_(initial_weights[name])
    optimizer = torch.optim.AdamW(weights.values(), lr=2e-3, eps=1e-3, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=8)
    stage, grad_norms = StageSchedule("train", "eco", 2, 25, 8, 0, seed=0), []
    for epoch in range(2):
        name = f"round-{epoch + 1}" if recipe == "default" else "round-1"
        errors, scores = assertions.read_chains(run, name), assertions.read_chains(run, name, "score")
        label_grades = [len(example.labels) for example in prepared_job.examples["train"]]
        rows = zip(
            prepared_job.tokens.prompts["train"], prepared_job.tokens.labels, errors, label_grades, scores, strict=True
        )
        samples = [
            Sample(prompt, [label, *negatives], [label_grade, *negative_grades])
            for prompt, label, negatives, label_grade, negative_grades in rows
        ]
        for step in stage.iter_step_batches(samples, range(4 * epoch, 4 * epoch + 4)):
            reference.compute_eco_loss(model, step.samples, prepared_job.job.loss).backward()
            grad_norms.append(float(torch.nn.utils.clip_grad_norm_(weights.values(), 0.3)))
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    logged = [event["grad_norm"] for event in assertions.read_events(run, "step") if event["stage"] == "train"]
    assert logged == pytest.approx(grad_norms, rel=1e-4)
    assert max(grad_norms) > 0.3, "at least one step must be clipped"
    trained_weights = read_adapter(run / "adapters" / "round-2")
    assert reference.compute_relative_distance(trained_weights, weights, initial_weights) < 1e-4


@pytest.mark.parametrize("token_budget", [1, 120])
def test_training_is_independent_of_micro_batch_tokens(job, finished_run_directory, token_budget):
    eco_dist.run(job, [f"cluster.micro_batch_tokens={token_budget}"])
    assertions.assert_same_training(Path(job["output"]), finished_run_directory)


def test_bfloat16_training_keeps_float32_master_weights_and_tracks_float32(job, finished_run_directory):
    eco_dist.run(job, ["model.dtype=bfloat16", "train.epochs=0", "cluster.micro_batch_tokens=120"])
    actual, expected = (
        read_adapter(run / "adapters" / "warmup") for run in (Path(job["output"]), finished_run_directory)
    )
    assert all(
        weight.dtype == torch.float32 and not torch.equal(weight, weight.bfloat16().float())
        for weight in actual.values()
    )
    initial_weights = initialize_lora_weights(get_shapes(actual), seed=0)
    assert reference.compute_relative_distance(actual, expected, initial_weights) < 0.2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_non_finite_loss_stops_the_run_before_an_adapter_is_saved(job, dtype):
    with pytest.raises(eco_dist.RunError, match="not finite"):
        eco_dist.run(job, ["train.learning_rate=1e30", f"model.dtype={dtype}"])
    assert not Path(job["output"], "adapters").exists()


TOKEN_IDS = st.lists(st.integers(0, 2), min_size=1, max_size=8)


@given(
    st.lists(
        st.tuples(TOKEN_IDS, st.lists(TOKEN_IDS, min_size=1, max_size=3)).map(lambda row: Sample(*row)),
        min_size=1,
        max_size=12,
    ),
    st.integers(1, 5),
    st.integers(1, 60),
    st.booleans(),
)
def test_partition_keeps_all_samples_in_equally_many_micro_batches_within_the_budget(
    samples, world_size, token_budget, shares_prefixes
):
    batches_by_rank = partition_micro_batches(samples, world_size, token_budget, shares_prefixes)
    assert len(batches_by_rank) == world_size and len({len(rank_batches) for rank_batches in batches_by_rank}) == 1
    batches = [batch for rank_batches in batches_by_rank for batch in rank_batches]
    assert sorted(sample for batch in batches for sample in batch) == sorted(samples)
    for batch in (batch for batch in batches if len(batch) > 1):
        rows = [prompt + completion[:-1] for prompt, completions, *_ in batch for completion in completions]
        tree = PrefixTree()
        for row in rows:
            tree.add_path(row)
        assert (len(tree) if shares_prefixes else len(rows) * max(map(len, rows))) <= token_budget
