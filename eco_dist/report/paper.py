"""Looks up the results that the paper reports for a run's method and dataset."""

from pathlib import Path

from eco_dist.config import get_method_spec
from eco_dist.data.named import SETS
from eco_dist.report.runs import FinishedRun
from eco_dist.utils.files import read_json

_PAPER = read_json(Path(__file__).with_name("paper.json"))
CITATION: str = _PAPER["citation"]


def get_dataset_name(run: FinishedRun) -> str | None:
    """Return the named dataset that `run` was scored on, if any.

    A submitted run reads copies of the dataset's files, so it is recognized by the fingerprint of its test split.
    """
    if run.job["data.name"] and not run.job[f"data.{run.split}"]:
        return run.job["data.name"]
    fingerprints = _PAPER["test_fingerprints"]
    return next((name for name, fingerprint in fingerprints.items() if fingerprint == run.settings["data.test"]), None)


def get_paper_results(run: FinishedRun, metric: str) -> dict[str, float]:
    """Return the paper's `metric` by model name. It is empty unless `run` was scored on a dataset's test split."""
    dataset_name, row_name = (get_dataset_name(run) or "").lower(), _get_row_name(run)
    if dataset_name not in SETS or SETS[dataset_name]["task"] != run.settings["task"] or run.split != "test":
        return {}
    return {
        table["model"]: table["rows"][row_name][table["datasets"].index(dataset_name)]
        for table in _PAPER["tables"]
        if table["metric"] == metric and dataset_name in table["datasets"] and row_name in table["rows"]
    }


def _get_row_name(run: FinishedRun) -> str | None:
    """Return the name of the row in the paper's tables that corresponds to `run`, or None if no ablation does."""
    settings, spec = run.settings, get_method_spec(run.method)
    if spec.uses_shots:
        return f"{settings['icl.shots']}-shot"
    if not spec.selects_comparison:
        return run.method
    if settings["loss.comparison"] == "softmax":
        return None if settings["pairs.chain"] == "random" else run.method
    row_names = {
        ("both", "graded"): run.method,
        ("first", "graded"): "first hinge",
        ("second", "graded"): "second hinge",
        ("both", "random"): "random errors",
    }
    return row_names.get((settings["loss.hinges"], settings["pairs.chain"]))
