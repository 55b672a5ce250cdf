"""`eco doctor`: check whether this node is ready to train, or submit that check to Slurm."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from eco_dist.errors import UserError
from launcher.commands.options import overrides_argument, redirect_prints_to_stderr

if TYPE_CHECKING:
    from eco_dist.config import Job
    from eco_dist.diagnostics.results import CheckResult


@click.command("doctor")
@overrides_argument
@click.option("--self-test", is_flag=True, help="Also train a tiny random model in each layout. Takes a few minutes.")
@click.option("--slurm", "use_slurm", is_flag=True, help="Run the checks on a Slurm node.")
@click.option("--dry-run", is_flag=True, help="With --slurm, print the script and submit nothing.")
def check_installation(overrides: tuple[str, ...], self_test: bool, use_slurm: bool, dry_run: bool) -> None:
    """Check versions, the driver, the GPUs and an all-reduce. Exits 1 if a check fails.

    It takes the cluster and slurm keys of a job: --self-test --slurm cluster.gpus=4 slurm.partition=gpu.
    """
    if not use_slurm:
        if dry_run:
            raise UserError("--dry-run needs --slurm")
        sys.exit(0 if run_diagnostics(overrides, self_test) else 1)

    from launcher.backends.slurm import SlurmBackend
    from launcher.submission.diagnostics import DiagnosticsWorkload
    from launcher.submission.submit import submit_workload

    with redirect_prints_to_stderr(), tempfile.TemporaryDirectory() as model_directory:
        workload = DiagnosticsWorkload(overrides, self_test, Path(model_directory))
        message = submit_workload(workload, SlurmBackend(), dry_run)
    click.echo(message if dry_run else f"{message}\n`eco logs` prints its results.")


def run_diagnostics(overrides: Sequence[str], self_test: bool) -> bool:
    """Print a line for each check and, with `self_test`, a block for a bug report. Return whether none failed."""
    from eco_dist.diagnostics.bug_report import format_bug_report, redact_secrets
    from eco_dist.diagnostics.tiny_job import load_tiny_job

    job = load_tiny_job(Path("model"), overrides)
    variables = os.environ | job.cluster.environment
    results = []
    for result in _run_checks(job, overrides, self_test):
        print(redact_secrets(result.format_line(), variables), flush=True)
        results.append(result)
    if self_test:
        print(f"\nFor a bug report, paste this block:\n\n{format_bug_report(results, variables)}")
    return not any(result.failed for result in results)


def _run_checks(job: "Job", overrides: Sequence[str], self_test: bool) -> Iterator["CheckResult"]:
    from eco_dist.diagnostics.results import CheckResult
    from eco_dist.utils.environment_variables import override_environment

    try:
        with override_environment(job.cluster.environment):
            from eco_dist.diagnostics.system import check_system

            yield from check_system()
        # Imported after the versions are printed, since a missing package fails here.
        from eco_dist.diagnostics.all_reduce import check_all_reduce
        from eco_dist.diagnostics.self_test import describe_node, run_self_test
        from eco_dist.distributed.hardware import detect_hardware

        with detect_hardware(job.cluster, to_run=True) as hardware:
            all_reduce = check_all_reduce(sum(hardware.gpus_by_node), job.cluster.environment)
    except (ImportError, UserError) as error:
        yield CheckResult("FAILED", "imports" if isinstance(error, ImportError) else "hardware", str(error))
        return
    yield all_reduce
    if self_test:
        yield from run_self_test(describe_node(job, hardware, not all_reduce.failed), overrides)
