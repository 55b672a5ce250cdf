"""ZeRO stages, offloading, gradient checkpointing, custom DeepSpeed files and 4-bit training."""

import importlib.util
import json
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

import eco_dist
from eco_dist.distributed.launch import launch_workers
from eco_dist.model.adapter_io import read_adapter
from eco_dist.model.batching import Sample
from eco_dist.pipelines.runner import plan_job
from eco_dist.preprocessing.job_loader import load_job
from eco_dist.training.candidates import Scorer
from eco_dist.training.interface import Trainer
from eco_dist.training.schedule import StepBatch
from eco_dist.training.trainer_config import build_deepspeed_config
from tests.support import assertions, reference, tiny
from tests.support.model_shapes import save_model_config
from tests.support.probe_workers import MemoryProbeWorker
from tests.support.requirements import skip_or_fail


def assert_same_run(job, finished_run_directory):
    run = Path(job["output"])
    assertions.assert_same_training(run, finished_run_directory)
    assert (run / "predictions.jsonl").read_text() == (finished_run_directory / "predictions.jsonl").read_text()
    loaded = reference.get_lora_weights(reference.load_model(job["model"]["name"], run / "adapter"))
    assert reference.compute_relative_distance(loaded, read_adapter(finished_run_directory / "adapter")) < 1e-4


@pytest.mark.parametrize(
    "overrides",
    [
        ["cluster.workers=2", "cluster.zero=3", "cluster.micro_batch_tokens=120"],
        assertions.mark_exhaustive(
            ["cluster.workers=2", "cluster.offload=true", "cluster.gradient_checkpointing=true"]
        ),
        ["cluster.gradient_checkpointing=true"],
    ],
    ids=" ".join,
)
def test_layout_matches_single_process_zero_2(job, finished_run_directory, overrides):
    eco_dist.run(job, overrides)
    assert_same_run(job, finished_run_directory)


def test_checkpoint_resumes_across_zero_stages_and_uneven_world_sizes(job, finished_run_directory, interrupt_on_event):
    layouts = [
        ([], ("warmup", 2)),
        (["cluster.zero=3", "cluster.workers=3"], ("train", 2)),
        (["cluster.offload=true"], ("train", 6)),
    ]
    for overrides, (stage, step) in layouts:
        interrupt_on_event("step", stage=stage, step=step)
        with pytest.raises(KeyboardInterrupt):
            eco_dist.run(job, [*overrides, "cluster.checkpoint_minutes=0"])
    eco_dist.run(job)
    assert len(assertions.read_events(Path(job["output"]), "step")) == 12
    assert_same_run(job, finished_run_directory)


def test_gradient_checkpointing_reproduces_dropout_masks(job, tmp_path):
    for name in ("true", "false"):
        overrides = [f"cluster.gradient_checkpointing={name}", f"output={tmp_path / name}"]
        eco_dist.run(job, [*overrides, "lora.dropout=0.3", "train.epochs=0"])
    assert (
        reference.compute_relative_distance(
            read_adapter(tmp_path / "true/adapter"), read_adapter(tmp_path / "false/adapter")
        )
        < 1e-6
    )


def test_zero_3_shards_weights_across_two_ranks_from_load_time(job, tmp_path, monkeypatch, importable_test_modules):
    model_directory = save_model_config("small", tmp_path / "model")
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_directory))
    model.save_pretrained(model_directory)
    weight_bytes = 2 * model.num_parameters()
    monkeypatch.setattr("eco_dist.distributed.worker_specs.TRAINER", "tests.support.probe_workers:MemoryProbeWorker")
    overrides = [
        f"model.name={model_directory}",
        "model.dtype=bfloat16",
        "lora.rank=1",
        "cluster.workers=2",
        "cluster.zero=3",
    ]
    job = load_job(job, overrides)
    job.output.mkdir()
    with launch_workers(job, plan_job(job), Scorer(tiny.PAIR_TASK, None, None)) as workers:
        trainers = workers.activate_trainers()
        step = StepBatch([Sample([1, 2, 3], [[4, 5]])] * 2, "sft", learning_rate=0.0, seed=0)
        trainers.execute_all(Trainer.reset_training_state, None)
        metrics_before_offload = trainers.execute_all(Trainer.train_step, step)
        for sizes in trainers.execute_all(MemoryProbeWorker.measure_memory):
            print(f"fraction of the weights: {[size / weight_bytes for size in sizes]}")
            assert sizes == pytest.approx([weight_bytes / 2] * 3, rel=0.05)
        assert trainers.execute_all(Trainer.offload_base_weights) == [weight_bytes / 2] * 2
        trainers.execute_all(Trainer.reload_base_weights)
        assert trainers.execute_all(Trainer.train_step, step) == metrics_before_offload


def test_custom_deepspeed_config_is_applied(job, finished_run_directory, tmp_path):
    zero_section = {"zero_optimization": {"stage": 3, "reduce_bucket_size": 999, "stage3_prefetch_bucket_size": "auto"}}
    auto_values = {"train_batch_size": 8, "gradient_accumulation_steps": "auto", "bf16": {"enabled": "auto"}}
    (tmp_path / "ds.json").write_text(json.dumps(zero_section | auto_values))
    overrides = [f"cluster.deepspeed={tmp_path / 'ds.json'}"]
    config = build_deepspeed_config(load_job(job, overrides), eco_dist.plan(job, overrides).trainer_config)
    assert config["zero_optimization"] == {"stage": 3, "reduce_bucket_size": 999}
    eco_dist.run(job, overrides)
    assert_same_run(job, finished_run_directory)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"train_batch_size": 64}, "train_batch_size cannot be 64: train.batch_size is 8"),
        ({"gradient_clipping": 1.0}, "train.max_grad_norm is 10"),
        ({"bf16": {"enabled": True}}, "model.dtype gives float32"),
        ({"fp16": {"enabled": True}}, "fp16.enabled"),
        ({"optimizer": {"type": "Adam"}}, "optimizer cannot be"),
        ({"zero_optimization": {"stage": 1}}, "must be 2 or 3"),
        ({"zero_optimization": {"stage": 2, "overlap": True}}, "DeepSpeed rejects"),
    ],
)
def test_deepspeed_config_that_contradicts_the_job_is_rejected(job, tmp_path, extra, message):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}} | extra))
    with pytest.raises(eco_dist.UserError, match=message):
        eco_dist.plan(job, [f"cluster.deepspeed={tmp_path / 'ds.json'}"])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_4_bit_run_trains_and_predicts(job, dtype):
    if not importlib.util.find_spec("bitsandbytes"):
        skip_or_fail("bitsandbytes")
    overrides = ["model.quantization=4bit", f"model.dtype={dtype}", "train.batch_size=25", "train.warmup_epochs=6"]
    metrics = eco_dist.run(job, [*overrides, "train.epochs=1"])
    losses = [
        event["sft"] for event in assertions.read_events(Path(job["output"]), "step") if event["stage"] == "warmup"
    ]
    assert losses[-1] < 0.9 * losses[0]
    assert metrics["test"]["f1"] > 0 and metrics["pairs"]["round-1"]["error"] > 0
