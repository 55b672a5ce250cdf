"""`eco submitted`, the hidden entry point on the cluster. Stored sbatch scripts depend on its name and arguments."""

import os
import signal
import socket
import sys
from pathlib import Path

import click

from eco_dist.errors import UserError
from launcher.commands.doctor import run_diagnostics
from launcher.commands.options import PATH
from launcher.commands.sweep import run_sweep_and_print_scores
from launcher.submission import DIAGNOSTICS_MANIFEST, PREDICTION_MANIFEST, SWEEP_MANIFEST


@click.command("submitted", hidden=True)
@click.argument("manifest_path", metavar="MANIFEST", type=PATH)
@click.option("--slurm", "under_slurm", is_flag=True)
def execute_manifest(manifest_path: Path, under_slurm: bool) -> None:
    """Execute a submitted workload. Ray Jobs calls this once, and Slurm calls it on every node."""
    if not manifest_path.exists():
        raise UserError(f"output: node {socket.gethostname()} cannot see {manifest_path}. Use a shared file system")
    execute_workload = _EXECUTORS.get(manifest_path.name, _execute_training)
    node_count = int(os.environ["SLURM_JOB_NUM_NODES"]) if under_slurm else 1
    if node_count == 1:
        execute_workload(manifest_path, [])
        return

    from eco_dist.distributed.multi_node import run_worker_node, start_head_node

    node_rank = int(os.environ["SLURM_PROCID"])
    cpu_count = int(os.environ["SLURM_CPUS_PER_TASK"])
    attempt_id = f"{os.environ['SLURM_JOB_ID']}-{os.environ.get('SLURM_RESTART_COUNT', 0)}"
    rendezvous_path = manifest_path.with_name(f".nodes-{attempt_id}")
    if node_rank == 0:
        with start_head_node(rendezvous_path, node_count, cpu_count):
            execute_workload(manifest_path, ["cluster.address=auto"])
    else:
        # srun returns the highest exit code of its tasks, and that must be the driver's even after SIGTERM.
        signal.signal(signal.SIGTERM, lambda *_: None)
        run_worker_node(rendezvous_path, node_rank, os.environ["SLURM_LAUNCH_NODE_IPADDR"], cpu_count)


def _execute_training(manifest_path: Path, overrides: list[str]) -> None:
    from eco_dist.pipelines.runner import run_job
    from eco_dist.preprocessing.job_loader import load_job
    from launcher.commands.tables import print_run_summary

    job = load_job(manifest_path, overrides)
    print_run_summary(run_job(job, submitted=True), job.output)


def _execute_sweep(manifest_path: Path, overrides: list[str]) -> None:
    from eco_dist.utils.environment_variables import override_environment
    from launcher.submission.snapshot import load_sweep_snapshot

    sweep = load_sweep_snapshot(manifest_path, overrides)
    # Validating the runs imports huggingface_hub, which reads its cache and token paths only once.
    common_variables = set.intersection(*(set(run.job.cluster.environment.items()) for run in sweep.runs))
    with override_environment(dict(common_variables)):
        run_sweep_and_print_scores(sweep, submitted=True)


def _execute_prediction(manifest_path: Path, overrides: list[str]) -> None:
    from eco_dist.inference.file_prediction import PredictionRequest, predict_file
    from eco_dist.use.saved import Saved
    from eco_dist.utils.environment_variables import override_environment

    request = PredictionRequest.model_validate_json(manifest_path.read_bytes())
    request = request.with_updates(overrides=(*request.overrides, *overrides))
    with override_environment(Saved(request.run).build_engine_config(request.overrides).cluster.environment):
        predict_file(request, sys.stdout.buffer, submitted=True)


def _execute_diagnostics(manifest_path: Path, overrides: list[str]) -> None:
    from eco_dist.utils.files import read_json

    manifest = read_json(manifest_path)
    passed = run_diagnostics([*manifest["overrides"], *overrides], manifest["self_test"])
    sys.exit(0 if passed else 1)


_EXECUTORS = {
    SWEEP_MANIFEST: _execute_sweep,
    PREDICTION_MANIFEST: _execute_prediction,
    DIAGNOSTICS_MANIFEST: _execute_diagnostics,
}
