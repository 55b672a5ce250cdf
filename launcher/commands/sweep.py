"""`eco sweep`."""

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import click

from eco_dist.runs import layout
from launcher.commands.options import overrides_argument, redirect_prints_to_stderr

if TYPE_CHECKING:
    from eco_dist.sweeps.expansion import Sweep


@click.command("sweep")
@click.argument("sweep_file", metavar="SWEEP")
@overrides_argument
@click.option("--dry-run", is_flag=True, help="List the runs and what they share, and change nothing.")
def run_or_list_sweep(sweep_file: str, overrides: tuple[str, ...], dry_run: bool) -> None:
    """Run a grid of jobs, one per GPU, and report on them. The same command resumes.

    SWEEP is a sweep file, or the name of a shipped one, such as small. `eco submit SWEEP` sends it to a cluster.
    """
    from eco_dist.sweeps.expansion import load_sweep

    with redirect_prints_to_stderr():
        sweep = load_sweep(sweep_file, overrides)
    if dry_run:
        click.echo(_format_run_list(sweep))
    else:
        run_sweep_and_print_scores(sweep, submitted=False)


def run_sweep_and_print_scores(sweep: "Sweep", submitted: bool) -> None:
    """Run `sweep`, and print the scores of its finished runs even if others failed."""
    from eco_dist.sweeps.runner import run_sweep

    print_results = partial(_print_results, sys.stdout)
    with redirect_prints_to_stderr():
        run_sweep(sweep, submitted, on_end=print_results)


def _format_run_list(sweep: "Sweep") -> str:
    """List each run with the cached artifacts that it would copy from an earlier run."""
    from eco_dist.sweeps.cache_keys import CANDIDATES, DEV_SCORES, ROUNDS, compute_cache_keys

    run_count = len(sweep.runs)
    lines = [f"{run_count} {'run' if run_count == 1 else 'runs'} in {sweep.options.output}"]
    finished_names = {run.name for run in sweep.runs if (run.job.output / layout.METRICS).exists()}
    producer_by_key: dict[str, str] = {}
    for run in sorted(sweep.runs, key=lambda run: run.name not in finished_names):
        producers = {
            artifact: producer_by_key.setdefault(key, run.name) for artifact, key in compute_cache_keys(run.job).items()
        }
        if run.name in finished_names:
            lines.append(f"{run.name}: finished")
            continue
        lines.append(run.name)
        unlisted_artifacts = {DEV_SCORES} if producers.get(ROUNDS) == run.name else {DEV_SCORES, CANDIDATES}
        for artifact, producer in producers.items():
            if producer != run.name and artifact not in unlisted_artifacts:
                lines.append(f"    copies the {artifact} of {producer}")
    return "\n".join(lines)


def _print_results(stdout: TextIO, sweep_directory: Path) -> None:
    from eco_dist.runs.scores import get_reported_scores
    from eco_dist.sweeps.directory import read_finished_runs
    from launcher.commands.tables import print_scores

    finished_runs, _ = read_finished_runs(sweep_directory)
    rows = {}
    for name, metrics in sorted(finished_runs.items()):
        title, scores = get_reported_scores(metrics)
        rows[f"{name}, {title}"] = scores
    if rows:
        with redirect_stdout(stdout):
            print_scores(rows)
            print(f"Report: {sweep_directory / layout.REPORT}")
