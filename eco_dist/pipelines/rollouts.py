"""PPO's rollouts: completions that the policy samples for the next few steps, with their rewards and advantages."""

import math
import shutil
from collections.abc import Sequence
from itertools import chain, pairwise
from statistics import fmean, pstdev
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from eco_dist.generation.interface import Engine
from eco_dist.generation.search import Beam
from eco_dist.generation.voting import parse_beam
from eco_dist.model.batching import Experience, Sample
from eco_dist.pipelines.adapter_training import AdapterTrainingLoop, map_over_ranks
from eco_dist.pipelines.run_generator import RunGenerator
from eco_dist.runs import layout
from eco_dist.training.interface import Trainer
from eco_dist.training.schedule import StageSchedule
from eco_dist.utils.files import atomic_write
from eco_dist.utils.seeds import derive_seed

MIN_REWARD = -1.0  # of a completion that is truncated or does not parse


def normalize_reward(score: float, label_score: float) -> float:
    """Map `score` to (-1, 1]: 1 at `label_score`, and 0 where it is lower by `max(1, |label_score|)`."""
    shortfall = max(0.0, label_score - score) / max(1.0, abs(label_score))
    return (1 - shortfall) / (1 + shortfall)


def compute_gae(rewards: Sequence[float], values: Sequence[float], gae_lambda: float) -> list[float]:
    """Return the generalized advantage estimate of each token of a completion, with gamma 1 and a final value of 0."""
    advantages = []
    advantage = next_value = 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        advantage = reward + next_value - value + gae_lambda * advantage
        advantages.append(advantage)
        next_value = value
    return advantages[::-1]


def get_rollout_steps(schedule: StageSchedule, step_index: int, max_example_count: int) -> range:
    """Return the steps of the rollout that contains `step_index`.

    An epoch is divided evenly into rollouts of at most `max_example_count` examples, so none is a small remainder.
    """
    epoch_length = schedule.steps_per_epoch
    epoch_start = step_index - step_index % epoch_length
    rollout_count = math.ceil(epoch_length / max(1, max_example_count // schedule.batch_size))
    boundaries = (epoch_start + epoch_length * index // rollout_count for index in range(rollout_count + 1))
    start, stop = next((start, stop) for start, stop in pairwise(boundaries) if step_index < stop)
    return range(start, min(stop, schedule.total_steps))


class RolloutCollector:
    """Supplies `loop` with on-policy samples. Each rollout is stored, so that a resumed run trains on the same one."""

    def __init__(self, generator: RunGenerator, loop: AdapterTrainingLoop) -> None:
        self.generator = generator
        self.loop = loop
        self.workers = loop.workers
        self.prepared_job = generator.prepared_job
        self.job = generator.prepared_job.job
        self.run = generator.run
        self.prompts = generator.prepared_job.tokens.prompts["train"]

    def collect_samples(self) -> tuple[dict[int, Sample], int]:
        """Return the samples of the loop's current rollout by example index, and the global step at which it ends."""
        steps = get_rollout_steps(self.loop.schedule, self.loop.global_step, self.job.ppo.rollout)
        rollout_path = self.run.path / layout.ROLLOUTS / f"step-{steps.start:08}.parquet"
        if not rollout_path.exists():
            with self.run.events.time_stage("generate"):
                table = pa.Table.from_pylist(self._generate_rollout(steps))
                with atomic_write(rollout_path) as temporary_path:
                    pq.write_table(table, temporary_path)
        rows = pq.read_table(rollout_path).to_pylist()
        all_advantages = [advantage for row in rows for advantage in row["advantages"]]
        mean = fmean(all_advantages)
        std = pstdev(all_advantages) + 1e-8
        samples = {}
        for row in rows:
            whitened_advantages = [(advantage - mean) / std for advantage in row["advantages"]]
            returns = [advantage + value for advantage, value in zip(row["advantages"], row["values"], strict=True)]
            experience = Experience(row["log_probs"], whitened_advantages, returns, row["reward"], row["kl"])
            samples[row["example"]] = Sample(self.prompts[row["example"]], [row["ids"]], experience=experience)
        return samples, steps.stop

    def _generate_rollout(self, steps: range) -> list[dict[str, Any]]:
        """Return a row of the rollout file for each example of `steps`."""
        example_indices = list(chain.from_iterable(self.loop.schedule.iter_batch_indices(steps)))
        beams = self._sample_completions(example_indices)
        samples = [
            Sample(self.prompts[index], [beam.token_ids]) for index, beam in zip(example_indices, beams, strict=True)
        ]
        # The trainers recompute the log-probabilities: the engine rounds differently, and the first ratio must be 1.
        reference_path = self.run.get_adapter_path(layout.WARMUP_ADAPTER_NAME)
        self.workers.activate_trainers().execute_all(Engine.load_adapter, reference_path)
        reference_outputs = list(map_over_ranks(self.workers, Trainer.compute_log_probs_and_values, samples))
        self.loop.restore_state()
        policy_outputs = map_over_ranks(self.workers, Trainer.compute_log_probs_and_values, samples)

        rows = []
        for index, beam, (ref_log_probs, _), (log_probs, values) in zip(
            example_indices, beams, reference_outputs, policy_outputs, strict=True
        ):
            row = self._score_completion(index, beam)
            per_token_kl = [policy - reference for policy, reference in zip(log_probs, ref_log_probs, strict=True)]
            rewards = [-self.job.loss.beta * kl for kl in per_token_kl]
            rewards[-1] += row["reward"]
            advantages = compute_gae(rewards, values, self.job.ppo.gae_lambda)
            row |= {"kl": sum(per_token_kl), "log_probs": log_probs, "values": values, "advantages": advantages}
            rows.append(row)
        return rows

    def _sample_completions(self, example_indices: list[int]) -> list[Beam]:
        """Sample one completion for each example. The policy reaches the engines as a temporary adapter."""
        policy_name = f"step-{self.loop.global_step}"
        policy_path = self.run.get_adapter_path(policy_name)
        self.loop.restore_state()
        trainers = self.workers.activate_trainers()
        trainers.execute_all(Trainer.save_checkpoint, None, self.run.get_unwritten_path(policy_path))
        seed = derive_seed(self.job.seed, "rollout", self.loop.global_step)
        requests = self.generator.build_requests(example_indices, seed=seed)
        outputs = sorted(
            self.generator.generate("generate", policy_name, requests), key=lambda output: output.start_index
        )
        shutil.rmtree(policy_path)
        return [beam for output in outputs for (beam,) in output.beams]

    def _score_completion(self, example_index: int, beam: Beam) -> dict[str, Any]:
        task = self.prepared_job.task
        example = self.prepared_job.examples["train"][example_index]
        answer, predicted_labels, status = parse_beam(beam, task, self.prepared_job.codec)
        reward = MIN_REWARD
        if status == "ok":
            score = task.score(example.text, example.labels, predicted_labels)
            label_score = task.score(example.text, example.labels, example.labels)
            reward = normalize_reward(score, label_score)
        return {"example": example_index, "answer": answer, "ids": beam.token_ids, "status": status, "reward": reward}
