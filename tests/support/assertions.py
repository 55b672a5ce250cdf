"""Assertions, polling and readers of run directories that several test files share."""

import shutil
import time
from contextlib import contextmanager

import psutil
import pyarrow.parquet as pq
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from eco_dist.model.adapter_io import initialize_lora_weights, read_adapter, write_adapter
from eco_dist.runs.events import get_step_terms
from launcher.cli import main
from tests.support import reference
from tests.support.tiny import read_jsonl

WAIT_TIMEOUT_SECONDS = 180


def invoke_cli(*arguments):
    """Run `eco` in this process, and return click's result."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def mark_exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def wait_until(condition, poll_seconds=0.05):
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {WAIT_TIMEOUT_SECONDS} s"
        time.sleep(poll_seconds)
    return result


def wait_for_event(run_directory, event_name):
    events_path = run_directory / "events.jsonl"
    wait_until(lambda: events_path.exists() and f'"event": "{event_name}"' in events_path.read_text())


def wait_for_submission(output, invoke=invoke_cli):
    """Wait until the job that was submitted for `output` has ended, and return the output of `eco status`."""

    def get_final_status():
        status = invoke("status", output).stdout
        return None if status.startswith(("queued", "running")) else status

    return wait_until(get_final_status, poll_seconds=2)


def assert_processes_exited(processes):
    _, alive = psutil.wait_procs(processes, timeout=20)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def assert_bitwise_identical(run_directory, reference_directory):
    """Assert that two runs have the same bytes in their adapters and predictions."""
    patterns = ("adapter/*", "adapters/*/*", "predictions.jsonl")
    paths = [path for pattern in patterns for path in reference_directory.glob(pattern)]
    assert len(paths) > 6
    for path in paths:
        assert (run_directory / path.relative_to(reference_directory)).read_bytes() == path.read_bytes(), path


def save_random_adapter(directory, model, seed, noise_std=0.05):
    """Write an adapter for `model` whose initial weights have Gaussian noise added, and return `directory`."""
    generator = torch.Generator().manual_seed(seed)
    weights = {
        name: weight + noise_std * torch.randn(weight.shape, generator=generator)
        for name, weight in initialize_lora_weights(model.adapter.shapes, seed).items()
    }
    write_adapter(directory, model.adapter.peft_config, weights)
    return directory


def assert_beams_match_reference(output, request, model_directory, adapter_directory, grammars=()):
    """Assert that an engine's `output` equals the reference beam search. `grammars` is empty or has one per prompt."""
    model = reference.load_model(model_directory, adapter_directory)
    for index, (prompt_ids, beams) in enumerate(zip(request.prompts, output.beams, strict=True)):
        grammar = grammars[index] if index < len(grammars) else None
        expected = reference.run_diverse_beam_search(model, prompt_ids, request.params, grammar)
        assert [beam.token_ids for beam in beams] == [token_ids for token_ids, _ in expected]
        expected_log_probs = [cum_logprob for _, cum_logprob in expected]
        assert [beam.cum_logprob for beam in beams] == pytest.approx(expected_log_probs, rel=1e-4, abs=1e-4)


@contextmanager
def use_custom_objective_and_candidates(finished_run_directory, directory):
    """Yield overrides that reproduce a finished run through a plug-in loss and `pairs.from`, then delete both."""
    candidate_source = shutil.copytree(finished_run_directory, directory / "private" / "source")
    plugin_path = candidate_source.with_name("custom.py")
    plugin_path.write_text(
        "from eco_dist.training.objectives import compute_eco_loss\n"
        "def custom(chains, loss): return compute_eco_loss(chains, loss)"
    )
    eco_defaults = ["loss.comparison=softmax", "loss.weight=1", "pairs.chain=all"]
    yield [f"method={plugin_path}:custom", f"pairs.from={candidate_source}", *eco_defaults]
    shutil.rmtree(candidate_source.parent)


def read_events(run_directory, event_name):
    return [event for event in read_jsonl(run_directory / "events.jsonl") if event["event"] == event_name]


def read_train_steps(run_directory):
    return [event for event in read_events(run_directory, "step") if event["stage"] == "train"]


def read_chains(run_directory, round_name, field="ids"):
    """Return, for each example, `field` of the candidates in its chain."""
    rows = pq.read_table(run_directory / "pairs" / f"{round_name}.parquet").to_pylist()
    return [[row["candidates"][index][field] for index in row["chain"]] for row in rows]


def assert_same_training(run_directory, reference_directory):
    """Assert that two runs agree in pairs, gradients, losses and the adapter's change, up to rounding.

    Gradients are compared through Adam's first moment and the norm of each step.
    """
    if (reference_directory / "pairs").exists():
        for round_name in ("round-1", "round-2"):
            assert read_chains(run_directory, round_name) == read_chains(reference_directory, round_name)

    last_checkpoint = max((reference_directory / "checkpoints").glob("train-*")).relative_to(reference_directory)
    actual_moments = _read_first_moments(run_directory / last_checkpoint)
    expected_moments = _read_first_moments(reference_directory / last_checkpoint)
    assert reference.compute_relative_distance(actual_moments, expected_moments) < 1e-4

    expected_metrics = _read_step_metrics(reference_directory)
    assert _read_step_metrics(run_directory) == pytest.approx(expected_metrics, rel=1e-4, abs=1e-6)

    actual_weights = read_adapter(run_directory / "adapters" / "round-2")
    expected_weights = read_adapter(reference_directory / "adapters" / "round-2")
    initial_weights = read_adapter(reference_directory / "adapters" / "warmup")
    assert reference.compute_relative_distance(actual_weights, expected_weights, initial_weights) < 1e-4


def _read_first_moments(checkpoint_path):
    return {name: tensor for name, tensor in load_file(checkpoint_path).items() if name.startswith("exp_avg/")}


def _read_step_metrics(run_directory):
    return {
        (event["stage"], event["step"], name): value
        for event in read_events(run_directory, "step")
        for name, value in (get_step_terms(event) | {"grad_norm": event["grad_norm"]}).items()
        if (name, event["step"]) != ("pairs_in_order", 1)  # DPO starts with ties, which rounding breaks
    }
