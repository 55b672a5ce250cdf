import pytest
from hypothesis import given
from hypothesis import strategies as st

from eco_dist.data.readers import Example
from eco_dist.generation.search import Beam
from eco_dist.model.codec import Codec
from eco_dist.training.candidates import Candidate, Scorer, format_pair_counts, select_chain
from tests.support import tiny

CODEC = Codec.of(tiny.build_tokenizer(), "{{ text }}")
EXAMPLE = Example(
    "the green tea was good and the cake was bad", tiny.PAIR_TASK.parse("green tea|positive;cake|negative")
)


def grade_completions(*beams, keep=None):
    beams = [Beam(CODEC.answer_ids(text), log_prob) for text, log_prob in beams]
    return Scorer(tiny.PAIR_TASK, CODEC, keep).grade_beams(EXAMPLE, beams)


def test_candidates_are_classified_by_canonical_form_and_parse_status():
    candidates = grade_completions(
        ("cake | negative; Green  Tea | positive", -1),
        ("Cake | negative", -3),
        ("cake | negative; cake | negative", -2),
        ("cake is bad", -4),
    )
    assert [candidate.status for candidate in candidates] == ["correct", "repeat", "error", "unparsed"]
    truncated_beam = Beam(CODEC.answer_ids("cake | negative")[:-1], -1)
    assert Scorer(tiny.PAIR_TASK, CODEC, None).grade_beams(EXAMPLE, [truncated_beam])[0].status == "cut off"


@pytest.mark.parametrize(
    ("beams", "expected_chain"),
    [
        ([("none", -1), ("cake | negative", -2), ("tea | positive; cake | negative", -3)], [2, 0]),
        ([("cake | negative", -3), ("green tea | positive", -2)], [1]),
        ([("cake|negative", -3), ("green tea|positive", -2), ("bed|neutral", -9), ("view|neutral", -8)], [1, 3]),
        ([("green tea | positive; cake | negative", -1), ("cake", -2)], []),
    ],
    ids=["best and worst", "one distinct score", "log-probability breaks ties", "no error"],
)
def test_graded_chain_has_the_best_and_the_worst_scored_error(beams, expected_chain):
    assert select_chain(grade_completions(*beams)) == expected_chain


def test_keep_retains_the_greedy_beam_and_the_most_probable_others():
    candidates = grade_completions(("none", -9), ("bed | neutral", -5), ("view | neutral", -1), keep=2)
    assert [candidate.status for candidate in candidates] == ["error", "not kept", "error"]


@given(
    st.lists(st.tuples(st.sampled_from(["error", "error", "correct"]), st.integers(-3, 3)), max_size=6), st.integers()
)
def test_random_chain_has_two_distinct_errors_independent_of_scores(beams, seed):
    candidates = [Candidate("", [], 0.0, status, score) for status, score in beams]
    errors = {group for group, (status, _) in enumerate(beams) if status == "error"}
    chain = select_chain(candidates, "random", seed)
    assert len(set(chain)) == len(chain) == min(2, len(errors)) and set(chain) <= errors
    assert chain == select_chain([Candidate("", [], 0.0, status, -score) for status, score in beams], "random", seed)


def test_pair_counts_name_their_units_and_omit_zeros():
    counts = {"error": 88, "correct": 20, "cut off": 2, "unparsed": 0, "no hinge": 2, "two hinges": 20}
    assert format_pair_counts(counts) == (
        "110 candidates (88 incorrect, 20 correct, 2 truncated) "
        "for 22 examples (2 with no negative, 20 with 2 negatives)"
    )
