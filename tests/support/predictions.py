"""Helpers for the tests of `eco predict`."""

import json

from tests.support import tiny
from tests.support.assertions import invoke_cli


def generate_texts(count, seed=1):
    """Return `count` distinct review texts."""
    return [f"{row['text']} {index}" for index, row in enumerate(tiny.generate_reviews(count, seed))]


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def invoke_predict(*arguments):
    """Run `eco predict`, which must succeed, and return the rows that it prints."""
    result = invoke_cli("predict", *arguments)
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def get_error_message(*arguments):
    """Run `eco`, which must exit with 2 and print no result, and return its standard error."""
    result = invoke_cli(*arguments)
    assert result.exit_code == 2 and not result.stdout, result.output
    return result.stderr


def assert_rows_match_run_predictions(rows, run_directory):
    """Assert that `rows` equal the predictions that the run stored."""
    expected_rows = tiny.read_jsonl(run_directory / "predictions.jsonl")
    assert any(row["labels"] for row in expected_rows)
    for actual, expected in zip(rows, expected_rows, strict=True):
        assert tiny.PAIR_TASK.read_labels(actual["labels"]) == tiny.PAIR_TASK.read_labels(expected["labels"])
        for key in ("text", "answer", "status"):
            assert actual[key] == expected[key]
