"""The graded score of an answer, and the metrics of tuple tasks."""

from itertools import permutations
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eco_dist.tasks import TASKS, find_task
from tests.support.tiny import read_jsonl

CASES = read_jsonl(Path(__file__).parents[1] / "cases" / "grading.jsonl")
PAIR = TASKS["pair"]
TEXT = "a b c d"
polarities = st.sampled_from(["positive", "negative", "neutral"])
spans = st.sampled_from([" ".join(TEXT.split()[start:end]) for end in range(1, 5) for start in range(end)])
answers = st.lists(st.fixed_dictionaries({"aspect": spans, "polarity": polarities}), max_size=4)


def build_pairs(*items):
    return [{"aspect": aspect, "polarity": polarity} for aspect, polarity in items]


@pytest.mark.parametrize("case", CASES, ids=[case["why"] for case in CASES])
def test_score_matches_worked_cases(case):
    task = TASKS[case["task"]]
    labels, answer = task.read_labels(case["labels"]), task.parse(task.render(case["prediction"]))
    assert task.score(case["text"], labels, answer) == case["score"]


@pytest.mark.parametrize(
    ("text", "label", "term", "score"),
    [
        ("Decor/music was fine", "Decor", "Decor/music", -0.25),
        ("电池续航，很好", "电池续航", "续航", -0.5),  # noqa: RUF001
        ("Un café serré", "café", "CAFE\u0301", 1),
        ("बैटरी अच्छी है", "बैटरी", "बैट", -2.5),  # a vowel sign does not end a word
    ],
)
def test_boundary_errors_respect_scripts_and_unicode_normalization(text, label, term, score):
    assert PAIR.grade(text, build_pairs((label, "positive")), build_pairs((term, "positive"))).score == score


def compute_reference_penalty(predicted, expected):
    """Return the penalty for matching two (aspect, polarity) pairs, of which None leaves the other unmatched."""
    if predicted is None or expected is None:
        return 0 if predicted is expected else 1.25
    predicted_words, expected_words = set(predicted[0].split()), set(expected[0].split())
    if predicted_words == expected_words:
        return 0.75 if "neutral" in (predicted[1], expected[1]) else 1
    if predicted[1] != expected[1] or not predicted_words & expected_words:
        return 2.5
    return 0.25 if predicted_words > expected_words else 0.5


@given(answers, answers)
def test_score_is_the_maximum_over_all_matchings(labels, answer):
    expected, predicted = ({(item["aspect"], item["polarity"]) for item in items} for items in (labels, answer))
    size = max(len(expected - predicted), len(predicted - expected))
    missing, wrong = ([*items, *[None] * (size - len(items))] for items in (expected - predicted, predicted - expected))
    min_penalty = min(sum(map(compute_reference_penalty, wrong, order)) for order in permutations(missing))
    assert PAIR.grade(TEXT, labels, answer).score == len(expected & predicted) - min_penalty
    assert PAIR.grade(TEXT, labels, answer) == PAIR.grade(TEXT, labels[::-1], answer[::-1] * 2)


def test_metrics_count_exact_tuples_as_multisets():
    tea, wine = ("tea", "positive"), ("wine list", "negative")
    labels, answers = (
        [build_pairs(tea, tea), build_pairs(wine), []],
        [build_pairs(tea), build_pairs(("wine", "negative")), []],
    )
    assert PAIR.measure(["tea, tea", "the wine list", "hello"], labels, answers) == {
        "precision": 50,
        "recall": pytest.approx(100 / 3),
        "f1": 40,
        "errors": {"L1": 0, "L2": 1, "L3": 0, "L4": 0, "L5": 0},
        "scores": [1, -0.5, 0],
    }
    assert PAIR.measure(["hello"], [[]], [[]])["f1"] == 0


@pytest.mark.parametrize(
    ("scale", "label", "answer", "score"),
    [
        ("12345", 1, 2, -0.75),
        ("12345", 1, 3, -0.75),
        ("12345", 2, 4, -1),
        ("1234", 2, 3, -1),
        (["negative", "neutral", "positive", "mixed"], "neutral", "POS", -0.75),
    ],
)
def test_polarity_error_across_the_scale_center_is_a_reversal(scale, label, answer, score):
    task = find_task("pair", list(scale))
    assert task.score("tea", *(task.read_labels(build_pairs(("tea", value))) for value in (label, answer))) == score
