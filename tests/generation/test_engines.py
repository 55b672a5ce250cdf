"""Both engines, against the reference search and the trainer's log-probabilities."""

from contextlib import closing
from pathlib import Path

import pytest
import torch

from eco_dist.distributed.launch import launch_workers
from eco_dist.generation.constraint import GrammarConstraint
from eco_dist.generation.search import BeamSearchParams, GenerationRequest
from eco_dist.model.batching import Sample
from eco_dist.pipelines.runner import plan_job
from eco_dist.preprocessing.job_loader import load_job
from eco_dist.preprocessing.prepared_job import prepare_job
from eco_dist.training.candidates import Scorer
from eco_dist.training.trainer_config import TrainerConfig
from eco_dist.training.worker import TrainingWorker
from tests.support import reference
from tests.support.assertions import assert_beams_match_reference, save_random_adapter


@pytest.mark.parametrize("engine", ["embedded", "vllm"])
def test_beams_and_log_probs_match_the_reference_after_each_adapter_swap(engine, job, request, tmp_path):
    generate_section = request.getfixturevalue("vllm_on_cpu") if engine == "vllm" else {"engine": engine}
    # The LoRA rank is not one of vLLM's, a request needs several trees, and prompts fill blocks of vLLM's prefix cache.
    overrides = ["lora.rank=4", "cluster.micro_batch_tokens=60"]
    prepared_job = prepare_job(load_job(job | {"generate": generate_section}, overrides))
    task, codec = prepared_job.task, prepared_job.codec
    texts = sorted((example.text for example in prepared_job.examples["train"]), key=len)[::-4]
    texts.append(texts[0])
    prompts = codec.encode_prompts(texts)
    assert len(prompts[0]) > 32
    Path(job["output"]).mkdir()
    with (
        closing(TrainingWorker(prepared_job.job, TrainerConfig(1000))) as trainer,
        launch_workers(prepared_job.job, plan_job(prepared_job.job), Scorer(task, codec, None)) as workers,
    ):
        first_adapter, second_adapter = (
            save_random_adapter(tmp_path / str(seed), trainer.model, seed, 0.01) for seed in (1, 2)
        )
        constraint = GrammarConstraint(task, "words", prepared_job.job.model, codec)
        first_beam_log_probs = []
        end_states = set()
        for adapter, params, constrained_texts in [
            (first_adapter, BeamSearchParams(codec.end_id, 14, num_beam_groups=5, diversity_penalty=1.5), []),
            (second_adapter, BeamSearchParams(codec.end_id, 14, num_beam_groups=5, diversity_penalty=3), texts),
            (second_adapter, BeamSearchParams(codec.end_id, 1, num_beam_groups=5, diversity_penalty=1.5), []),
            (first_adapter, BeamSearchParams(codec.end_id, 1, num_beam_groups=5, diversity_penalty=1.5), []),
            (first_adapter, BeamSearchParams(codec.end_id, 14, seed=1), []),
        ]:
            grammars = [constraint.build_grammar(text) for text in constrained_texts]
            generation_request = GenerationRequest(0, prompts, params, grammars)
            (output,) = workers.generate(adapter, [generation_request])
            if params.seed is None:
                predicates = [reference.build_pair_grammar(text, codec) for text in constrained_texts]
                assert_beams_match_reference(output, generation_request, job["model"]["name"], adapter, predicates)

            trainer.reset_training_state(adapter)
            samples = [
                Sample(prompt, [beam.token_ids for beam in beams])
                for prompt, beams in zip(prompts, output.beams, strict=True)
            ]
            log_probs = torch.tensor([[beam.cum_logprob for beam in beams] for beams in output.beams])
            with torch.no_grad():
                expected = trainer.compute_chains(samples).log_probs[:, : params.num_beam_groups]
            torch.testing.assert_close(log_probs, expected, rtol=1e-4, atol=1e-4)
            first_beam_log_probs.append(log_probs[:, 0])
            end_states |= {beam.token_ids[-1] == codec.end_id for beams in output.beams for beam in beams}
    greedy, _, second_adapter_token, first_adapter_token, sampled = first_beam_log_probs
    assert abs(sampled[0] - sampled[-1]) < 1e-4, "a sample must depend only on the seed and the prompt"
    assert (sampled - greedy).abs().max() > 0.01, "sampling must differ from greedy decoding"
    assert (second_adapter_token - first_adapter_token).abs().max() > 0.01, "a stale adapter must be detectable"
    assert end_states == {True, False}, "the cases must include both finished and truncated beams"
