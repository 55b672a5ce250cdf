"""The defaults that each recipe gives to each method."""

import pytest

import eco_dist
from eco_dist.config import RECIPES, compute_peak_learning_rate
from eco_dist.preprocessing.job_loader import load_job


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("seed=1", ("softmax", "all", "sum")),
        ("loss.hinges=first", ("hinges", "graded", "sum")),
        ("loss.comparison=hinges", ("hinges", "graded", "sum")),
        ("recipe=paper", ("hinges", "graded", "sum")),
        ("recipe=authors", ("hinges", "graded", "mean")),
        ("task=translation", ("hinges", "graded", "mean")),
    ],
)
def test_softmax_is_the_default_only_for_the_default_recipe_on_tuple_tasks(job, override, expected):
    loaded = load_job(job, [override])
    assert (loaded.loss.comparison, loaded.pairs.chain, loaded.loss.log_prob) == expected


def test_softmax_with_loss_hinges_is_rejected(job):
    with pytest.raises(eco_dist.UserError, match="has no first hinge"):
        load_job(job, ["loss.comparison=softmax", "loss.hinges=first"])


@pytest.mark.parametrize("recipe", RECIPES)
def test_dpo_and_ppo_start_from_the_warmup_and_cpo_follows_the_recipe(job, recipe):
    start_from = {
        method: load_job(job, [f"recipe={recipe}", f"method={method}"]).train.start_from
        for method in ("dpo", "ppo", "cpo")
    }
    assert start_from == {"dpo": "warmup", "ppo": "warmup", "cpo": load_job(job, [f"recipe={recipe}"]).train.start_from}


@pytest.mark.parametrize(
    ("overrides", "hidden_size", "objective", "expected"),
    [
        ([], 64, "eco", 1e-3),
        ([], 2304, "eco", 2.5e-4),
        (["method=dpo"], 1152, "sft", 5e-4),
        (["method=dpo"], 1152, "dpo", 1.25e-5),
        (["method=dpo", "train.learning_rate=3e-4"], 1152, "dpo", 3e-4),
        (["method=bert"], 768, "sft", 5e-5),
    ],
)
def test_auto_learning_rate_depends_on_hidden_size_and_objective(overrides, hidden_size, objective, expected):
    job = load_job({"model": {"name": "some/model"}, "data": {"train": "train.jsonl"}, "output": "unused"}, overrides)
    assert compute_peak_learning_rate(job, hidden_size, objective) == pytest.approx(expected)
