"""The error-ranking puzzles: their options, and `eco puzzle`."""

import json
import shutil
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import eco_dist
from eco_dist.config import EngineConfig
from eco_dist.data.readers import Example
from eco_dist.generation.search import BeamSearchParams
from eco_dist.generation.standalone import StandaloneEngine
from eco_dist.model.batching import Sample
from eco_dist.preprocessing.job_loader import load_job
from eco_dist.preprocessing.prepared_job import prepare_job
from eco_dist.puzzle import solve
from eco_dist.puzzle.questions import Puzzle, build_puzzles
from eco_dist.puzzle.solver import MAX_REPLY_TOKENS, REPLY_PREFIX
from eco_dist.runs.layout import REPORT
from eco_dist.tasks import TASKS
from tests.support import assertions, reference, tiny
from tests.support.assertions import invoke_cli

PAIR = tiny.PAIR_TASK


@st.composite
def draw_examples(draw):
    """Draw a tuple task and an example. Terms may repeat, overlap, be implicit, or be absent from the text."""
    task = draw(st.sampled_from([TASKS[name] for name in ("pair", "triplet", "quad", "target", "category")]))
    vocabulary, space = draw(st.sampled_from([(["tea", "Wine", "list", "the", "a|b", ","], " "), ("电池很好屏幕", "")]))
    words = draw(st.lists(st.sampled_from(vocabulary), min_size=1, max_size=10))
    quoted = st.builds(
        lambda index, size: space.join(words[index:][:size]), st.integers(0, len(words) - 1), st.integers(1, 3)
    )
    term = quoted | st.sampled_from(["elsewhere", *[None] * task.has_implicit])
    fields = dict.fromkeys(task.terms, term) | {"polarity": st.sampled_from(task.polarities)}
    label = st.fixed_dictionaries(fields | ({"category": st.just("food")} if task.has_category else {}))
    return task, Example(space.join(words), draw(st.lists(label, min_size=1, max_size=3)))


@given(draw_examples())
def test_each_option_has_one_error_of_its_level_and_the_solution_has_the_lowest(task_and_example):
    task, example = task_and_example
    puzzles = build_puzzles(task, example)
    assert [len(puzzle.options) for puzzle in puzzles] in ([], [2], [2, 3]) and puzzles == build_puzzles(task, example)
    for puzzle in puzzles:
        grades = [
            task.grade(example.text, example.labels, task.parse(task.render(option))) for option in puzzle.options
        ]
        assert [grade.errors for grade in grades] == [(level,) for level in puzzle.levels]
        assert len(set(puzzle.levels)) == len(puzzle.levels) and puzzle.levels[puzzle.solution_index] == min(
            puzzle.levels
        )


def test_all_levels_occur_and_solution_index_is_uniform():
    rows = [Example(row["text"], row["labels"]) for row in tiny.generate_reviews(600, seed=0)]
    puzzles = [puzzle for row in rows for puzzle in build_puzzles(PAIR, row)]
    assert len(puzzles) == 2 * sum(bool(row.labels) for row in rows)
    assert {level for puzzle in puzzles for level in puzzle.levels} == {1, 2, 3, 4, 5}
    for size in (2, 3):
        solution_counts = Counter(puzzle.solution_index for puzzle in puzzles if len(puzzle.options) == size)
        assert [solution_counts[index] / solution_counts.total() for index in range(size)] == pytest.approx(
            [1 / size] * size, abs=0.07
        )


def test_options_match_the_definitions_of_the_error_levels():
    label = {"aspect": "wine list", "polarity": "positive"}
    texts = (f"a great wine list here, day {day}" for day in range(40))
    puzzles = [puzzle for text in texts for puzzle in build_puzzles(PAIR, Example(text, [label]))]
    actual_options = {
        (level, PAIR.render(option))
        for puzzle in puzzles
        for level, option in zip(puzzle.levels, puzzle.options, strict=True)
    }
    assert actual_options == {
        *[(1, "great wine list | positive"), (1, "wine list here | positive")],
        *[(2, "wine | positive"), (2, "list | positive"), (3, "wine list | neutral"), (4, "wine list | negative")],
        *[(5, "none"), (5, "wine list | positive; great | positive"), (5, "wine list | positive; here | positive")],
    }


@pytest.mark.parametrize(
    ("reply", "choice"),
    [("B", 1), ("(A).", 0), ("**B**, as", 1), ("C", None), ("Apple | positive", None), ("a bed", None), ("", None)],
)
def test_reply_is_parsed_only_if_it_starts_with_an_option_letter(reply, choice):
    assert Puzzle("tea", [[], []], [1, 5]).parse_choice(reply) == choice


@pytest.fixture
def run_copy(finished_run_directory, tmp_path):
    return Path(shutil.copytree(finished_run_directory, tmp_path / "copy"))


def compute_mean_log_probs(model, prompt, answers):
    return reference.compute_log_probs(model, [(prompt, answer) for answer in answers]) / torch.tensor(
        list(map(len, answers))
    )


@torch.no_grad()
def compute_reference_result(job, model):
    prepared_job = prepare_job(load_job(job))
    codec = prepared_job.codec
    outcomes = {"2": [], "3": []}
    for example, prompt in zip(prepared_job.examples["test"], prepared_job.tokens.prompts["test"], strict=True):
        for puzzle in build_puzzles(PAIR, example):
            question = codec.encode_messages([puzzle.format_question(PAIR)])[0] + codec.answer_ids(REPLY_PREFIX)[:-1]
            ((reply, _),) = reference.run_diverse_beam_search(
                model, question, BeamSearchParams(codec.end_id, MAX_REPLY_TOKENS)
            )
            choice = puzzle.parse_choice(codec.answer_text(reply))
            log_probs = compute_mean_log_probs(model, prompt, codec.encode_answers(map(PAIR.render, puzzle.options)))
            outcome = choice == puzzle.solution_index, int(log_probs.argmax()) == puzzle.solution_index, choice is None
            outcomes[str(len(puzzle.options))].append(outcome)
    return {
        "accuracy": {size: pytest.approx(100 * fmean(row[0] for row in rows)) for size, rows in outcomes.items()},
        "likelihood": {size: pytest.approx(100 * fmean(row[1] for row in rows)) for size, rows in outcomes.items()},
        "chance": {"2": 50, "3": pytest.approx(100 / 3)},
        "puzzles": {size: len(rows) for size, rows in outcomes.items()},
        "unreadable": {size: sum(row[2] for row in rows) for size, rows in outcomes.items()},
    }


@pytest.mark.parametrize("backend", ["embedded", assertions.mark_exhaustive("ray"), assertions.mark_exhaustive("vllm")])
def test_result_matches_the_reference_implementation(job, run_copy, finished_run_directory, backend, request):
    overrides = [f"cluster.engines={2 if backend == 'ray' else 1}"]
    if backend == "vllm":
        overrides += [
            f"generate.{key}={json.dumps(value)}" for key, value in request.getfixturevalue("vllm_on_cpu").items()
        ]
    result = invoke_cli("puzzle", run_copy, *overrides, "--json")
    assert result.exit_code == 0, result.stderr
    expected = compute_reference_result(job, reference.load_model(job["model"]["name"], run_copy / "adapter"))
    assert json.loads(result.stdout) == json.loads((run_copy / "puzzle.json").read_text()) == expected
    assert 0 < json.loads(result.stdout)["likelihood"]["2"] < 100
    assert (
        "puzzle" not in (finished_run_directory / REPORT).read_text().lower()
        and "puzzle" in (run_copy / REPORT).read_text().lower()
    )


def test_constant_reply_accuracy_equals_the_frequency_of_that_solution(job, tmp_path):
    model_directory, tokenizer = tmp_path / "says-b", tiny.build_tokenizer()
    model = AutoModelForCausalLM.from_pretrained(job["model"]["name"])
    with torch.no_grad():  # predict the end token after B, and B after any other token
        letter, end = tokenizer.convert_tokens_to_ids(["B", "<|end|>"])
        for weight in model.parameters():
            weight.fill_(weight.dim() == 1)
        model.model.embed_tokens.weight[:, 0] = model.lm_head.weight[letter, 0] = 1
        model.model.embed_tokens.weight[letter, 1] = model.lm_head.weight[end, 1] = 2
    model.save_pretrained(model_directory)
    tokenizer.save_pretrained(model_directory)
    eco_dist.run(job, ["method=icl", "icl.shots=2", f"model.name={model_directory}"])
    result = solve(job["output"])
    rows = tiny.read_jsonl(Path(job["data"]["test"]))
    puzzles = [puzzle for row in rows for puzzle in build_puzzles(PAIR, Example(row["text"], row["labels"]))]
    for size in (2, 3):
        expected_fraction = fmean(puzzle.solution_index == 1 for puzzle in puzzles if len(puzzle.options) == size)
        assert 0 < expected_fraction < 1 and result["accuracy"][str(size)] == pytest.approx(100 * expected_fraction)
    assert result["unreadable"] == {"2": 0, "3": 0}


def test_mean_log_probs_without_a_prefix_tree_match_the_reference(tmp_path):
    model_directory = tiny.save_random_model("bloom", tmp_path / "bloom")
    samples = [Sample([9, 8, 7], [[5, 1], [6, 7, 1]]), Sample([4] * 9, [[1]]), Sample([9, 8], [[3, 3, 1]])]
    engine = StandaloneEngine(EngineConfig(model={"name": str(model_directory)}), "float32", prefill_tokens=12)
    actual = engine.compute_mean_log_probs(samples)
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    for sample, row in zip(samples, actual, strict=True):
        expected = compute_mean_log_probs(model, sample.prompt_ids, sample.completion_ids)
        assert row == pytest.approx(expected.tolist(), abs=1e-4)


def test_predictions_without_gold_labels_require_the_unchanged_test_file(job, run_copy, tmp_path):
    expected = solve(run_copy)
    predictions_path = run_copy / "predictions.jsonl"
    tiny.write_jsonl(
        predictions_path, [{key: row[key] for key in row if key != "gold"} for row in tiny.read_jsonl(predictions_path)]
    )
    assert solve(run_copy) == expected
    other_test_path = tiny.write_jsonl(tmp_path / "other.jsonl", tiny.generate_reviews(10, seed=99))
    result = invoke_cli("puzzle", run_copy, f"data.test={other_test_path}")
    assert result.exit_code == 2 and "data.test: it has changed since the run" in result.stderr


def test_labels_without_tuples_are_rejected(run_copy):
    predictions_path = run_copy / "predictions.jsonl"
    tiny.write_jsonl(predictions_path, [row | {"gold": []} for row in tiny.read_jsonl(predictions_path)])
    result = invoke_cli("puzzle", run_copy)
    assert result.exit_code == 2 and "has a tuple to derive errors from" in result.stderr
