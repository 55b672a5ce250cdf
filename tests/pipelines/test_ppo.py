"""PPO: rollouts, rewards, the value head, and end-to-end runs against a reference loop."""

import math
from collections import Counter
from contextlib import closing
from pathlib import Path
from statistics import fmean

import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import eco_dist
from eco_dist.generation.search import BeamSearchParams, GenerationRequest
from eco_dist.model.adapter_io import read_adapter
from eco_dist.model.batching import Sample
from eco_dist.model.value_head import VALUE_HEAD_WEIGHT_NAME
from eco_dist.pipelines.rollouts import get_rollout_steps, normalize_reward
from eco_dist.preprocessing.job_loader import load_job
from eco_dist.preprocessing.prepared_job import prepare_job
from eco_dist.training.checkpoint import TrainingState
from eco_dist.training.schedule import StageSchedule
from eco_dist.training.trainer_config import TrainerConfig
from eco_dist.training.worker import TrainingWorker
from tests.support import assertions, reference, tiny

PPO_OVERRIDES = ["method=ppo", "ppo.rollout=16", "ppo.clip=0.02", "cluster.micro_batch_tokens=100"]


@pytest.fixture(scope="module")
def ppo_run(base_job, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("ppo")
    eco_dist.run(base_job | {"output": str(run_directory)}, PPO_OVERRIDES)
    return run_directory


def read_rollout(run_directory, step):
    return pq.read_table(run_directory / "rollouts" / f"step-{step:08}.parquet").to_pylist()


def compute_reference_reward(example, ids, codec):
    labels = tiny.PAIR_TASK.parse(codec.answer_text(ids)) if ids[-1] == codec.end_id else None
    if labels is None:
        return -1
    label_score = len(example.labels)
    return (
        2 / (1 + (label_score - tiny.PAIR_TASK.score(example.text, example.labels, labels)) / max(1, label_score)) - 1
    )


def test_run_matches_a_reference_ppo_loop_on_the_same_completions(job, ppo_run):
    prepared_job = prepare_job(load_job(job, PPO_OVERRIDES))
    model, ref_model = (reference.load_model(job["model"]["name"], ppo_run / "adapters/warmup", True) for _ in range(2))
    weights, head = reference.get_lora_weights(model), torch.zeros(64, requires_grad=True)
    optimizer = torch.optim.AdamW([*weights.values(), head], lr=2e-3, eps=1e-3, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=8)
    expected = []
    for first_step in range(0, 8, 2):
        rows = read_rollout(ppo_run, first_step)
        pairs = [(prepared_job.tokens.prompts["train"][row["example"]], row["ids"]) for row in rows]
        rewards = [
            compute_reference_reward(prepared_job.examples["train"][row["example"]], row["ids"], prepared_job.codec)
            for row in rows
        ]
        rollout = reference.compute_ppo_rollout(model, ref_model, head, pairs, rewards, beta=0.1, gae_lambda=0.95)
        for batch in (slice(8), slice(8, 16)):
            policy, value = reference.compute_ppo_losses(model, head, pairs[batch], rollout[batch], clip=0.02)
            (policy + 0.5 * value).backward()
            norm = torch.nn.utils.clip_grad_norm_([*weights.values(), head], 10)
            expected.append([policy.item(), 0.5 * value.item(), norm.item(), fmean(rewards[batch])])
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    steps = assertions.read_train_steps(ppo_run)
    for step, expected_values in zip(steps, expected, strict=True):
        actual = [step["policy"], step["value"], step["grad_norm"], step["logged"]["reward"]]
        assert actual == pytest.approx(expected_values, rel=1e-4, abs=1e-5)
    assert [step["logged"]["clipped"] for step in steps[::2]] == [0] * 4
    assert max(step["logged"]["clipped"] for step in steps) > 0, "clipping must be among the cases"
    assert (
        reference.compute_relative_distance(
            read_adapter(ppo_run / "adapters/round-2"), weights, read_adapter(ppo_run / "adapters/warmup")
        )
        < 1e-4
    )
    saved = TrainingState.read(ppo_run / "checkpoints/train-00000008.safetensors").weights
    assert reference.compute_relative_distance({"": saved[VALUE_HEAD_WEIGHT_NAME]}, {"": head}) < 1e-4
    assert sorted(path.name for path in (ppo_run / "adapters").iterdir()) == ["round-1", "round-2", "warmup"]


def test_run_interrupted_within_and_between_rollouts_is_bitwise_identical(job, ppo_run, interrupt_on_event):
    for event, fields in [("step", {"step": 1}), ("step", {"step": 2}), ("decoded", {}), ("step", {"step": 5})]:
        interrupt_on_event(event, stage="train" if event == "step" else "generate", **fields)
        with pytest.raises(KeyboardInterrupt):
            eco_dist.run(job, [*PPO_OVERRIDES, "cluster.checkpoint_minutes=0"])
    eco_dist.run(job, PPO_OVERRIDES)
    assertions.assert_bitwise_identical(Path(job["output"]), ppo_run)
    assert len(list(Path(job["output"], "adapters").iterdir())) == 3


def test_mean_reward_increases(job, tmp_path):
    train = tiny.write_jsonl(tmp_path / "train.jsonl", tiny.generate_reviews(192, seed=1))
    sizes = ["train.warmup_epochs=0", "train.epochs=3", "train.batch_size=32", "ppo.rollout=96"]
    eco_dist.run(job, ["method=ppo", f"data.train={train}", *sizes, "train.learning_rate=4e-3"])
    rewards = [step["logged"]["reward"] for step in assertions.read_train_steps(Path(job["output"]))]
    assert fmean(rewards[-6:]) > fmean(rewards[:6]) + 0.08


@pytest.mark.parametrize(("method", "rate"), [("ppo", 1e-4), ("dpo", 2.5e-5)])
def test_automatic_learning_rate_is_capped_in_the_rounds(job, method, rate):
    eco_dist.run(job, [f"method={method}", "train.learning_rate=auto", "train.epochs=1", "data.limit=4"])
    rates = [step["learning_rate"] for step in assertions.read_events(Path(job["output"]), "step")]
    assert rates == pytest.approx([1e-3, rate])


def test_sample_frequencies_match_model_probabilities(job, finished_run_directory):
    prepared_job = prepare_job(load_job(job))
    prompt = prepared_job.tokens.prompts["train"][0]
    end_id = prepared_job.codec.end_id
    sample_count = 300
    with closing(TrainingWorker(prepared_job.job, TrainerConfig(1000))) as trainer:
        trainer.load_adapter(finished_run_directory / "adapter")
        requests = (
            GenerationRequest(0, [prompt], BeamSearchParams(end_id, 2, seed=seed)) for seed in range(sample_count)
        )
        counts = Counter(tuple(trainer.generate(request).beams[0][0].token_ids) for request in requests)
    frequent_completions = [list(ids) for ids, _ in counts.most_common(4)]
    model = reference.load_model(job["model"]["name"], finished_run_directory / "adapter")
    for ids, probability in zip(
        frequent_completions,
        reference.compute_log_probs(model, [(prompt, ids) for ids in frequent_completions]).exp().tolist(),
        strict=True,
    ):
        std = math.sqrt(sample_count * probability * (1 - probability))
        assert abs(counts[tuple(ids)] - sample_count * probability) < 3.5 * std


@pytest.mark.parametrize(
    "family", ["bloom", *map(assertions.mark_exhaustive, sorted(tiny.FAMILIES.keys() - {"bloom"}))]
)
def test_value_head_reads_the_hidden_state_before_each_token(job, tmp_path, family):
    job = load_job(job, ["method=ppo", f"model.name={tiny.save_random_model(family, tmp_path / 'model')}"])
    samples = [Sample([5, 6, 7], [[40, 41, 3]]), Sample([5, 6, 8, 9, 10], [[3]])]
    with closing(TrainingWorker(job, TrainerConfig(1000))) as trainer:
        adapter = assertions.save_random_adapter(tmp_path / "adapter", trainer.model, seed=1)
        TrainingState.from_weights(weights := read_adapter(adapter)).write(tmp_path / "checkpoint")
        trainer.load_checkpoint(tmp_path / "checkpoint")
        trainer.save_checkpoint(None, tmp_path / "plain")
        outputs = trainer.compute_log_probs_and_values(samples)
    model = reference.load_model(job.model.name, tmp_path / "plain")
    for index, (prompt, (answer,), *_) in enumerate(samples):
        expected = torch.stack(
            reference.compute_token_log_probs_and_values(model, weights[VALUE_HEAD_WEIGHT_NAME], prompt, answer)
        )
        torch.testing.assert_close(torch.tensor(outputs[index]), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.exhaustive
def test_vllm_samples_the_rollouts(job, vllm_on_cpu):
    eco_dist.run(job | {"generate": vllm_on_cpu}, [*PPO_OVERRIDES, "model.dtype=bfloat16"])
    rows = [row for step in range(0, 8, 2) for row in read_rollout(Path(job["output"]), step)]
    assert sorted(row["example"] for row in rows) == sorted([*range(25)] * 2)
    assert len({tuple(row["ids"]) for row in rows}) > 15 and max(row["reward"] for row in rows) == 1


SCORES = st.floats(-100, 100)


@given(SCORES, SCORES, SCORES)
def test_normalized_reward_is_monotonic_and_bounded(first_score, second_score, label):
    lower, higher = (normalize_reward(score, label) for score in sorted([first_score, second_score]))
    assert -1 < lower <= higher + 1e-12 <= 1 + 1e-12
    assert normalize_reward(label, label) == 1


@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 40))
def test_rollouts_partition_each_epoch_evenly(examples, batch_size, max_example_count):
    schedule = StageSchedule("train", "ppo", 2, examples, batch_size, 1.0, 0)
    steps = range(2 * schedule.steps_per_epoch)
    rollouts = list(dict.fromkeys(get_rollout_steps(schedule, step, max_example_count) for step in steps))
    assert [step for rollout in rollouts for step in rollout] == list(steps)
    assert schedule.steps_per_epoch in [rollout.start for rollout in rollouts]
    sizes = list(map(len, rollouts))
    assert max(sizes) - min(sizes) <= 1 and max(sizes) * batch_size <= max(max_example_count, batch_size)
