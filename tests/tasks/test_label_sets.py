"""Configured and learned label sets."""

import pytest

from eco_dist import UserError
from eco_dist.runs.task_files import load_task, save_task
from eco_dist.tasks import TASKS, find_task
from eco_dist.tasks.prompt import bind_label_sets, render_template

QUAD = TASKS["quad"]


def test_configured_categories_are_closed_and_learned_ones_are_open(tmp_path):
    for task, accepts_new_categories in [
        (find_task("category", None, ["Food", "{{ x"]), False),
        (TASKS["category"], True),
    ]:
        save_task(task.with_learned_categories(["Food", "{{ x", "FOOD"]), tmp_path)
        task = load_task(tmp_path)
        assert task.parse("food | positive") == [{"category": "Food", "polarity": "positive"}]
        assert bool(task.parse("view | positive")) == accepts_new_categories
        assert "The categories are Food and {{ x." in render_template(task.template, "tea")
        assert render_template(bind_label_sets("{{ categories }}: {{ text }}", task), "tea") == "Food, {{ x: tea"
    assert "categories" not in QUAD.with_learned_categories(map(str, range(114))).template


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["triplets"], "did you mean 'triplet'"),
        (["pair", ["positive", "negative", "neutral"]], "put neutral between"),
        (["pair", ["good", "Good"]], "given twice"),
        (["pair", None, ["food"]], "the task pair has none"),
        (["translation", ["bad", "good"]], "neither polarities nor categories"),
    ],
)
def test_invalid_task_name_or_label_set_is_rejected(arguments, message):
    with pytest.raises(UserError, match=message):
        find_task(*arguments)
