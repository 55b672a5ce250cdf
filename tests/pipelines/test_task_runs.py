"""End-to-end runs of other tasks, and runs that start from `model.adapter`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import eco_dist
from eco_dist import UserError
from eco_dist.preprocessing.identity import compute_identity, describe_differences
from eco_dist.preprocessing.job_loader import load_job
from eco_dist.preprocessing.prepared_job import load_task_data, prepare_job
from eco_dist.runs.task_files import load_task
from eco_dist.tasks.prompt import render_template
from launcher.submission.snapshot import snapshot_job
from tests.support import tiny
from tests.support.assertions import invoke_cli
from tests.support.task_data import STARS_TASK_SOURCE, build_stars_job, generate_quad_rows, replace_job_data

WEIGHTS = "adapter_model.safetensors"
QUICK_OVERRIDES = ["train.epochs=1", "pairs.beams=2", "data.limit=8"]


def test_quad_run_stores_its_categories_and_a_continued_run_extends_them(job, tmp_path, capsys):
    (tmp_path / "own.jinja").write_text("Of {{ categories }}: {{ text }}")
    first_job = replace_job_data(
        job, tmp_path, generate_quad_rows("food"), task="Quad", prompt={"template": str(tmp_path / "own.jinja")}
    )
    with (tmp_path / "rows.jsonl").open("a") as stream:
        stream.write("{broken\n")
    metrics = eco_dist.run(
        first_job, [*QUICK_OVERRIDES, "data.skip_bad_lines=true", "lora.rank=4", "generate.max_new_tokens=3"]
    )
    assert metrics["data"]["test_in_train"] == 8 and sum(metrics["data"]["reading"]["train"].values()) == 1
    stderr = capsys.readouterr().err
    assert "8 of 8 dev examples are also in train" in stderr and "predicted nothing" in stderr and "Try more" in stderr
    assert load_task(tmp_path / "run").categories == ("food",)

    second_job = replace_job_data(job, tmp_path, generate_quad_rows("drinks"), prompt={})
    second_job = load_job(second_job, [f"model.adapter={tmp_path / 'run'}"])
    assert (second_job.task, second_job.lora.rank) == ("quad", 4)
    assert render_template(load_task_data(second_job).template, "tea") == "Of drinks, food: tea"


def test_translation_run_reports_the_bleu_of_its_predictions(job, tmp_path):
    rows = [
        {"text": row["text"], "target": tiny.PAIR_TASK.render(row["labels"])}
        for row in tiny.generate_reviews(8, seed=1)
    ]
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(replace_job_data(job, tmp_path, rows, task="translation")))
    stdout = invoke_cli("run", tmp_path / "job.yaml", *QUICK_OVERRIDES).stdout
    scores = json.loads((tmp_path / "run/metrics.json").read_text())["test"]["all_rows"]
    assert scores["bleu"] > 0
    assert f"{scores['bleu']:.2f}" in stdout and scores["signature"] in stdout
    score_result = invoke_cli(
        "score", "--task", "translation", tmp_path / "rows.jsonl", tmp_path / "run/predictions.jsonl", "--json"
    )
    assert json.loads(score_result.stdout)["bleu"] == scores["bleu"]


@pytest.mark.exhaustive
def test_documented_custom_task_runs_on_ray_from_a_job_snapshot(job, tmp_path):
    assert STARS_TASK_SOURCE.count("\n") < 40
    overrides = ["cluster.workers=2", "train.warmup_epochs=40", "train.learning_rate=0.005", "train.adam_epsilon=1e-8"]
    snapshot_job(load_job(build_stars_job(job, tmp_path), [*QUICK_OVERRIDES, *overrides]), tmp_path / "snapshot")
    (tmp_path / "my_task.py").unlink()
    metrics = eco_dist.run(tmp_path / "snapshot/job.yaml")
    assert metrics["test"]["all_rows"]["accuracy"] >= 50 and metrics["pairs"]["round-1"]["correct"] >= 4
    assert load_task(tmp_path / "run").parse("3 stars") == 3
    (tmp_path / "snapshot/task.py").write_text(STARS_TASK_SOURCE.replace("-abs", "-2 * abs"))
    with pytest.raises(UserError, match="task was Stars in code with hash"):
        eco_dist.run(tmp_path / "snapshot/job.yaml")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class Stars", "class Star", "defines no class Stars; choose from Star|did you mean"),
        ("nothing = 0", "nothing = zero", r"my_task.py:7: NameError"),
        ("def score", "def grade", "abstract method.*score"),
        ("range(1, 6)", "range(1, 5)", "rows.jsonl:1: Stars renders the label as '5 stars', but parses that as None"),
    ],
)
def test_error_in_a_custom_task_is_reported(job, tmp_path, old, new, message):
    job = build_stars_job(job, tmp_path)
    (tmp_path / "my_task.py").write_text(STARS_TASK_SOURCE.replace(old, new))
    with pytest.raises(UserError, match=message):
        eco_dist.run(job)


def test_named_dataset_sets_its_task_and_refuses_an_unlabelled_task(job):
    assert load_job("a6000-8b", ["data.name=acos-rest"]).task == "quad"
    with pytest.raises(UserError, match="aste-14lap is labelled for pair, triplet, not for quad"):
        eco_dist.run(job | {"data": {"name": "aste-14lap"}, "task": "quad"})


@pytest.mark.parametrize(("count", "message"), [(1001, "1001 tuples, but the limit"), (200, "the prompt takes")])
def test_row_with_too_many_labels_is_refused_with_its_line_number(job, tmp_path, count, message):
    rows = [
        *tiny.generate_reviews(2, seed=0),
        {"text": "tea", "labels": [{"aspect": "tea", "polarity": "neutral"}] * count},
    ]
    with pytest.raises(UserError, match=f"rows.jsonl:3: {message}"):
        eco_dist.run(replace_job_data(job, tmp_path, rows))


def test_long_text_and_a_label_with_twelve_aspects_are_not_truncated(job, tmp_path):
    model = Path(shutil.copytree(job["model"]["name"], tmp_path / "model"))
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 32768}
    (model / "config.json").write_text(json.dumps(config))
    labels = [{"aspect": f"soup {number}", "polarity": "negative"} for number in range(12)]
    aspects = ", ".join(label["aspect"] for label in labels)
    rows = [{"text": "We sat. " * 1000 + f"We ordered {aspects}. The soup was cold.", "labels": labels}]
    prepared_job = prepare_job(load_job(replace_job_data(job, tmp_path, rows), [f"model.name={model}"]))
    (prompt,), (label,) = prepared_job.tokens.prompts["train"], prepared_job.tokens.labels
    assert len(prompt) > 4000 and "The soup was cold." in prepared_job.codec.answer_text(prompt)
    assert tiny.PAIR_TASK.parse(prepared_job.codec.answer_text(label)) == labels
    assert len(label) < prepared_job.tokens.max_new_tokens


def test_both_stages_start_from_the_initial_adapter(job, finished_run_directory, tmp_path):
    overrides = [
        f"model.adapter={finished_run_directory}",
        "train.start_from=base",
        "train.learning_rate=1e-7",
        "prompt={}",
    ]
    snapshot_job(load_job(job, [*QUICK_OVERRIDES, *overrides]), tmp_path / "snapshot")
    eco_dist.run(tmp_path / "snapshot/job.yaml")
    initial_weights = load_file(finished_run_directory / "adapter" / WEIGHTS)
    assert max(weight.abs().max() for name, weight in initial_weights.items() if "lora_B" in name) > 1e-4
    for name in ("warmup", "round-1"):
        torch.testing.assert_close(
            load_file(tmp_path / "run/adapters" / name / WEIGHTS), initial_weights, atol=1e-6, rtol=0
        )
    assert (tmp_path / "run/prompt.json").read_text() == (finished_run_directory / "prompt.json").read_text()
    save_file({name: 2 * weight for name, weight in initial_weights.items()}, tmp_path / "snapshot/start" / WEIGHTS)
    with pytest.raises(UserError, match=r"model\.adapter was weights with hash"):
        eco_dist.run(tmp_path / "snapshot/job.yaml")


def test_identity_without_an_adapter_key_means_no_initial_adapter(job, finished_run_directory):
    identity = compute_identity(prepare_job(load_job(job)))
    recorded = {
        key: value for key, value in identity.items() if key != "model.adapter" and not key.startswith("labels.")
    }
    assert not describe_differences(recorded, identity)
    assert describe_differences(
        recorded, compute_identity(prepare_job(load_job(job, [f"model.adapter={finished_run_directory}"])))
    )


def test_incompatible_initial_adapter_is_refused(job, finished_run_directory, tmp_path):
    peft_directory = Path(shutil.copytree(finished_run_directory / "adapter", tmp_path / "plain"))
    other_model = tiny.save_random_model("llama", tmp_path / "model")  # with the same dimensions and name
    assert (
        prepare_job(load_job(job, [f"model.adapter={peft_directory}"])).initial_adapter.adapter_directory
        == peft_directory
    )
    save_file(
        {name: weight for name, weight in load_file(peft_directory / WEIGHTS).items() if "q_proj" in name},
        peft_directory / WEIGHTS,
    )
    assert prepare_job(load_job(job, [f"model.adapter={peft_directory}"])).job.lora.target_modules == ["q_proj"]
    for overrides, message in [
        ([f"model.adapter={finished_run_directory}", f"model.name={other_model}"], "is another base model"),
        ([f"model.adapter={peft_directory}", f"model.name={other_model}"], "is another base model"),
        ([f"model.adapter={finished_run_directory}", "lora.rank=4"], "lora.rank: model.adapter has 8, not 4"),
        (
            [f"model.adapter={peft_directory}", "lora.target_modules=[q_proj, down_proj]"],
            "another LoRA shape: .*down_proj.* is absent in the adapter",
        ),
        ([f"model.adapter={other_model}"], "a merged model goes in model.name"),
    ]:
        with pytest.raises(UserError, match=message):
            eco_dist.run(job, overrides)
    assert not (tmp_path / "run").exists()
