"""The default prompt of a tuple task. The review comes last, so all prompts share the instruction as a prefix.

This text is model input and is part of the run identity, so changing it invalidates existing runs.
"""

from collections.abc import Sequence

from eco_dist.tasks.label_sets import POLARITIES
from eco_dist.tasks.serialization import EMPTY_ANSWER, IMPLICIT_TERM

MAX_LISTED_CATEGORIES = 40  # a longer list would dominate the prompt; the model then learns them from the labels

_FIELD_DESCRIPTIONS = {"opinion": "the words that give the opinion", "polarity": "its sentiment"}


def build_default_template(
    fields: Sequence[str], polarities: tuple[str, ...], categories: Sequence[str], has_implicit: bool
) -> str:
    """Return the Jinja template that asks for tuples of `fields`, with the label sets `polarities` and `categories`."""
    scale = ("positive", "negative", "neutral") if polarities == POLARITIES else polarities
    descriptions = _join_phrases([_FIELD_DESCRIPTIONS.get(field, f"its {field}") for field in fields[1:]], "and")
    tuple_format = " | ".join([*fields[:-1], "sentiment"])
    sentences = [
        f"List each {fields[0]} that the review talks about, with {descriptions}: {_join_phrases(scale, 'or')}."
    ]
    if 1 < len(categories) <= MAX_LISTED_CATEGORIES:
        sentences.append(f"The categories are {_join_phrases(categories, 'and')}.")
    sentences.append(f"Write {tuple_format}, with a semicolon between items, or write {EMPTY_ANSWER}.")
    if has_implicit:
        sentences.append(f"Write {IMPLICIT_TERM} for a term that is only implied.")
    # A brace in a user's label must not open a Jinja tag.
    return " ".join(sentences).replace("{", "{{ '{' }}") + "\nReview: {{ text }}"


def _join_phrases(phrases: Sequence[str], conjunction: str) -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))
