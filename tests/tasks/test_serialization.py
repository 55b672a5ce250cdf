"""Rendering and parsing of tuples."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eco_dist.tasks import TASKS

PAIR = TASKS["pair"]
polarities = st.sampled_from(["positive", "negative", "neutral"])
terms = st.text(st.sampled_from(list("|;\\ ,\"'a\n")) | st.characters(), min_size=1).filter(str.strip)
terms |= st.sampled_from(["none", "null", "NULL", r"\null", "salt, pepper", '"Joe\'s" pie', '15" screen'])


@pytest.mark.parametrize("name", ["pair", "triplet", "quad", "target", "category"])
@given(st.data())
def test_parse_inverts_render(name, data):
    task = TASKS[name]
    fields = {field: terms | st.none() if task.has_implicit and field in task.terms else terms for field in task.fields}
    labels = task.read_labels(data.draw(st.lists(st.fixed_dictionaries(fields | {"polarity": polarities}), max_size=3)))
    assert task.parse(task.render(labels)) == labels


def test_pair_prompt_and_serialization_match_existing_runs():
    assert PAIR.template == (
        "List each aspect that the review talks about, with its sentiment: positive, negative or neutral. "
        "Write aspect | sentiment, with a semicolon between items, or write none.\nReview: {{ text }}"
    )
    labels = [{"aspect": "null", "polarity": "positive"}, {"aspect": "a|b", "polarity": "neutral"}]
    assert PAIR.render(labels) == r"null | positive; a\|b | neutral"


@pytest.mark.parametrize(
    "answer",
    ["", "tea", "tea | good", "tea | pos", " | positive", "a | b | positive", "tea | positive; cake", "none; none"],
)
def test_malformed_answer_is_not_partially_parsed(answer):
    assert PAIR.parse(answer) is None
