"""A key that is set either has an effect or is refused."""

import json
from pathlib import Path

import pytest

from eco_dist.config import METHOD_SPECS, METHODS, RECIPES, ClusterConfig
from eco_dist.config.overrides import flatten_settings
from eco_dist.errors import UserError
from eco_dist.preprocessing.job_loader import load_engine_config, load_job, write_job
from eco_dist.sweeps.expansion import load_sweep

BASE = "model: {name: some/model}\ndata: {train: train.jsonl}\noutput: run\n"
CUSTOM_METHOD = "method=loss.py:compute_loss"


@pytest.fixture(autouse=True)
def job_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("loss.py").write_text("def compute_loss(chains, loss):\n    return -chains.log_probs[:, 0]\n")
    Path("job.yaml").write_text(BASE)


def load_job_text(text, *overrides):
    Path("job.yaml").write_text(BASE + text)
    return load_job("job.yaml", overrides)


def load_sweep_text(text, *overrides):
    Path("sweep.yaml").write_text("job: job.yaml\n" + text)
    return [run.job for run in load_sweep("sweep.yaml", overrides).runs]


@pytest.mark.parametrize(
    ("override", "disabling_overrides", "enabling_overrides"),
    [
        ("loss.margin=1", "", "loss.comparison=hinges"),
        ("loss.margin=1", "method=cpo", "recipe=paper"),
        ("loss.beta=0.1", "", "method=ppo"),
        ("loss.weight=2", "method=dpo", ""),
        ("loss.hinges=first", "method=sft", ""),
        ("loss.weight=2", "train.epochs=0", ""),
        ("loss.log_prob=mean", "method=cpo train.warmup_epochs=0", "method=cpo"),
        ("ppo.clip=0.1", "", "method=ppo"),
        ("icl.shots=4", "", "method=icl"),
        ("lora.rank=4", "method=icl", "method=sft"),
        ("lora.dropout=0.2", "method=dpo train.warmup_epochs=0", "method=dpo"),
        ("pairs.beams=3", "method=ppo", "method=dpo"),
        ("pairs.beams=3", "pairs.from=other", ""),
        ("pairs.from=other", "method=sft", "method=cpo"),
        ("pairs.penalty=2", "pairs.beams=1", ""),
        ("predict.threshold=0.5", "predict.beams=1", ""),
        ("predict.threshold=0.5", "task=translation predict.beams=4", "recipe=paper predict.beams=4"),
        ("predict.penalty=2", "recipe=paper", ""),
        ("generate.constrain=true", "task=translation", "recipe=paper"),
        ("generate.vllm.seed=1", "generate.engine=embedded", ""),
        ("generate.max_new_tokens=9", "method=bert", "method=icl"),
        ("train.base_rate=1e-4", "train.learning_rate=1e-3", ""),
        ("train.epochs=5", "train.max_steps=9", ""),
        ("train.start_from=base", "method=dpo", "method=cpo"),
        ("train.warmup_epochs=2", "method=sft recipe=paper", "recipe=paper"),
        ("train.batch_size=2", "method=icl", "method=bert"),
        ("train.lr_scheduler=cosine", "method=bert", "method=ppo"),
        ("train.warmup_ratio=0.1", "method=bert", "method=sft"),
        ("train.max_steps=9", "method=bert", ""),
        ("cluster.zero=3", "method=icl", ""),
    ],
)
def test_key_is_refused_only_where_it_has_no_effect(override, disabling_overrides, enabling_overrides, capsys):
    key = ".".join(override.partition("=")[0].split(".")[:2])
    with pytest.raises(UserError, match=f"command line: {key}: this key has no effect"):
        load_job("job.yaml", [override, *disabling_overrides.split()])
    load_job("job.yaml", [override, *enabling_overrides.split()])
    assert capsys.readouterr().err == ""


def test_registry_lists_only_keys_of_the_schema():
    sections = load_job("job.yaml").model_dump()
    assert all(spec.keys <= sections.keys() | flatten_settings(sections).keys() for spec in METHOD_SPECS.values())


@pytest.mark.parametrize("overrides", [[], ["seed=1"], ["task=quad"], ["method=sft"]])
def test_margin_alone_is_refused_with_its_line(overrides):
    with pytest.raises(UserError, match=r"job\.yaml:5: loss\.margin: this key has no effect"):
        load_job_text("loss:\n  margin: 1", *overrides)


@pytest.mark.parametrize(
    ("text", "override", "ignored_key"),
    [
        ("loss: {weight: 2}", "method=sft", "loss.weight"),
        ("lora: {rank: 4}", "method=icl", "lora.rank"),
        ("predict: {threshold: 0.5}", "predict.beams=1", "predict.threshold"),
        ("generate: {vllm: {seed: 1}}", "model.quantization=4bit", "generate.vllm"),
    ],
)
def test_key_that_an_override_disables_is_reported_and_ignored(text, override, ignored_key, capsys):
    load_job_text(text, override)
    assert f"Ignoring {ignored_key}: no effect" in capsys.readouterr().err


def test_override_can_enable_a_key_of_the_file():
    assert load_job_text("loss: {beta: 0.3}", "method=dpo").loss.beta == 0.3


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("method", METHODS)
def test_resolved_job_file_loads_silently_with_the_same_values(method, recipe, capsys):
    job = load_job("job.yaml", [f"method={method}", f"recipe={recipe}"])
    write_job(job, Path("resolved.yaml"))
    assert load_job("resolved.yaml").model_dump() == job.model_dump()
    assert capsys.readouterr().err == ""


def test_resolved_job_file_reports_an_edit_and_refuses_an_override_without_effect(capsys):
    write_job(load_job("job.yaml").with_updates(loss={"margin": 3.0}), Path("resolved.yaml"))
    load_job("resolved.yaml")
    assert "Ignoring loss.margin" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"command line: loss\.beta"):
        load_job("resolved.yaml", ["loss.beta=0.5"])


@pytest.mark.parametrize(
    ("stored_overrides", "overrides"),
    [
        (["loss.comparison=hinges", "loss.margin=2"], ["loss.margin=2"]),
        ([CUSTOM_METHOD, "pairs.chain=graded"], [CUSTOM_METHOD]),
    ],
)
def test_stored_run_keeps_the_loss_and_chain_that_it_recorded(stored_overrides, overrides):
    stored = load_job("job.yaml", stored_overrides).model_dump(mode="json")
    Path("run").mkdir()
    Path("run/run.json").write_text(json.dumps({"format": 1, "identity": flatten_settings(stored)}))
    assert load_job("job.yaml", overrides).model_dump(mode="json") == stored


def test_stored_sweep_run_keeps_the_loss_that_it_recorded():
    (stored,) = load_sweep_text("set: {loss.comparison: hinges}\ngrid: {loss.margin: [2]}")
    stored.output.mkdir(parents=True)
    identity = flatten_settings(stored.model_dump(mode="json"))
    (stored.output / "run.json").write_text(json.dumps({"format": 1, "identity": identity}))
    (resumed,) = load_sweep_text("grid: {loss.margin: [2]}")
    assert resumed.model_dump() == stored.model_dump()


def test_new_seed_of_a_stored_sweep_does_not_train_with_another_loss():
    text = "set: {loss.margin: 2}\ngrid: {seed: [0, 1]}"
    stored, _ = load_sweep_text(text, "loss.comparison=hinges")
    stored.output.mkdir(parents=True)
    identity = flatten_settings(stored.model_dump(mode="json"))
    (stored.output / "run.json").write_text(json.dumps({"format": 1, "identity": identity}))
    with pytest.raises(UserError, match=r"loss\.margin: .* set loss\.comparison=hinges"):
        load_sweep_text(text)
    assert [job.loss.comparison for job in load_sweep_text(text, "loss.comparison=hinges")] == ["hinges", "hinges"]


@pytest.mark.parametrize("override", ["cluster.zero=3", "cluster.scorers=2", "cluster.checkpoint_minutes=1"])
def test_training_key_is_refused_at_prediction(override):
    base = {"model": {"name": "some/model"}}
    with pytest.raises(UserError, match=f"{override.partition('=')[0]}: this key has no effect on a finished run"):
        load_engine_config(base, [override], defaults={}, recorded={})
    submitted_override = f"cluster={ClusterConfig(engines=2).model_dump_json()}"
    assert load_engine_config(base, [submitted_override], defaults={}, recorded={}).cluster.engines == 2


def test_stored_run_resumes_with_an_ineffective_key_that_it_recorded():
    Path("run").mkdir()
    Path("run/run.json").write_text(json.dumps({"format": 1, "identity": {"loss.beta": 0.5}}))
    assert load_job("job.yaml", ["loss.beta=0.5"]).loss.beta == 0.5
    with pytest.raises(UserError, match="has no effect"):
        load_job("job.yaml", ["loss.beta=0.6"])


@pytest.mark.parametrize(
    "override", [*(f"recipe={recipe}" for recipe in RECIPES), "task=translation", "loss.comparison=hinges"]
)
def test_custom_objective_has_the_chain_of_eco(override):
    assert load_job("job.yaml", [CUSTOM_METHOD, override]).pairs == load_job("job.yaml", [override]).pairs


VARIANTS = "variants: {sft: {method: sft}, dpo: {method: dpo}}\n"


@pytest.mark.parametrize(
    ("text", "overrides", "run_count"),
    [
        (VARIANTS + "set: {loss.beta: 0.5}", [], 2),
        (VARIANTS + "set: {loss.beta: 0.5}", ["variants=sft"], 1),
        (VARIANTS + "grid: {pairs.beams: [2, 3]}", [], 4),
        (VARIANTS, ["loss.beta=0.5"], 2),
        ("grid: {predict.beams: [1, 4], predict.threshold: [0.3, 0.5]}", [], 4),
        ("grid: {method: [eco, ppo]}\nset: {ppo.clip: 0.1}", ["method=eco"], 1),
    ],
)
def test_sweep_accepts_a_key_that_affects_one_of_its_runs(text, overrides, run_count):
    assert len(load_sweep_text(text, *overrides)) == run_count


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (VARIANTS + "set: {ppo.clip: 0.1}", [], "sweep.yaml:3: ppo.clip"),
        (VARIANTS + "grid: {loss.weight: [1, 2]}", [], "sweep.yaml:3: loss.weight"),
        (VARIANTS, ["loss.weight=2"], "command line: loss.weight"),
        ("grid: {loss.margin: [1, 2]}", [], "set loss.comparison=hinges"),
        ("variants:\n  a: {loss.beta: 1, method: dpo}\n  b: {loss.beta: 1}", [], "sweep.yaml:4: loss.beta"),
    ],
)
def test_sweep_refuses_a_key_that_affects_none_of_its_runs(text, overrides, message):
    with pytest.raises(UserError, match=message):
        load_sweep_text(text, *overrides)
