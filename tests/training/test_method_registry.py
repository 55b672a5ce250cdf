"""A new method needs one file with its loss, and one entry in `METHOD_SPECS`."""

import pkgutil
from pathlib import Path

import pytest
import torch

import eco_dist
from eco_dist.config.methods import ADAPTER_KEYS, METHOD_SPECS, PAIR_KEYS, MethodSpec
from eco_dist.preprocessing.job_loader import load_job
from eco_dist.sweeps.cache_keys import ROUNDS, WARMUP, compute_cache_keys
from eco_dist.training.objective_loader import Objective
from eco_dist.training.objectives import Chains
from tests.support import assertions

TOY_LOSS_SOURCE = """
def compute_toy_loss(chains, loss):
    margins = chains.log_probs[:, 0] - chains.log_probs[:, 1]
    return {"sft": -chains.log_probs[:, 0], "ranking": loss.weight * (-margins).sigmoid() * chains.present[:, 1]}
"""
TOY_SPEC = MethodSpec("toy", PAIR_KEYS | {"loss.weight"}, loss_path="toy_loss:compute_toy_loss", uses_pairs=True)


@pytest.fixture
def toy_loss_path(tmp_path, monkeypatch):
    (path := tmp_path / "toy_loss.py").write_text(TOY_LOSS_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(METHOD_SPECS, TOY_SPEC.name, TOY_SPEC)
    return path


def test_registered_method_trains_like_the_same_custom_objective(job, toy_loss_path, tmp_path):
    overrides = ["loss.weight=3", "pairs.chain=graded"]
    metrics = eco_dist.run(job, ["method=toy", *overrides])
    run_directory = Path(job["output"])
    assert metrics["pairs"]["round-1"]["error"] > 0
    assert assertions.read_train_steps(run_directory)[0]["ranking"] > 0
    assert "toy" in (run_directory / "report.html").read_text()

    eco_dist.run(job, [f"method={toy_loss_path}:compute_toy_loss", *overrides, f"output={tmp_path / 'custom'}"])
    assertions.assert_same_training(run_directory, tmp_path / "custom")


def test_registered_method_rejects_keys_outside_its_spec(job, toy_loss_path):
    with pytest.raises(eco_dist.UserError, match=r"loss\.beta: this key has no effect with method=toy"):
        load_job(job, ["method=toy", "loss.beta=0.5"])


def compute_scaled_nll(chains, loss):
    return -loss.beta * chains.likelihoods(loss)[:, 0]


def compute_unreduced_loss(chains, loss):
    return {"nll": -chains.log_probs}


def compute_log_ratio_loss(chains, loss, reference):
    return (reference - chains.log_probs)[:, 0]


def load_label_only_job(monkeypatch, loss_function, *overrides):
    """Register `loss_function` as a method that uses no pairs and reads `loss.beta`, and return a job of it."""
    spec = MethodSpec("toy", ADAPTER_KEYS | {"loss.beta"}, loss_path=f"{__name__}:{loss_function.__name__}")
    monkeypatch.setitem(METHOD_SPECS, spec.name, spec)
    return load_job("quickstart", ["method=toy", *overrides])


def compute_terms(job):
    log_probs = torch.tensor([[-8.0, 0, 0]])
    chains = Chains(log_probs, torch.tensor([[2, 0, 0]]), torch.zeros(1, 3), label_length=2.0)
    return Objective(job.method, job).compute_chain_loss(chains, log_probs)


def test_sweep_over_a_loss_key_of_a_label_only_method_shares_no_rounds(monkeypatch):
    first_keys, second_keys = (
        compute_cache_keys(load_label_only_job(monkeypatch, compute_scaled_nll, f"loss.beta={beta}")) for beta in (1, 2)
    )
    assert first_keys[WARMUP] == second_keys[WARMUP]
    assert first_keys[ROUNDS] != second_keys[ROUNDS]


def test_registered_loss_can_return_a_tensor_and_read_log_prob_without_a_warmup(monkeypatch):
    overrides = ["loss.beta=0.5", "loss.log_prob=mean", "train.warmup_epochs=0"]
    terms = compute_terms(load_label_only_job(monkeypatch, compute_scaled_nll, *overrides))
    assert {name: term.tolist() for name, term in terms.items()} == {"loss": [2.0]}


@pytest.mark.parametrize(
    ("loss_function", "message"),
    [(compute_unreduced_loss, "one value per example"), (compute_log_ratio_loss, "sets uses_pairs")],
)
def test_invalid_registered_loss_is_rejected(monkeypatch, loss_function, message):
    with pytest.raises(eco_dist.UserError, match=message):
        compute_terms(load_label_only_job(monkeypatch, loss_function))


@pytest.mark.parametrize("spec", METHOD_SPECS.values(), ids=METHOD_SPECS)
def test_import_paths_of_each_spec_resolve(spec):
    assert bool(spec.loss_path) == spec.trains_adapter != bool(spec.no_adapter_hint)
    for path in filter(None, [spec.loss_path, spec.pipeline_path, spec.planner_path]):
        assert callable(pkgutil.resolve_name(path))
