"""Submitting any workload to any back end, and finding the submitted job later."""

import shlex
from pathlib import Path

from eco_dist.errors import UserError
from eco_dist.runs import layout
from eco_dist.utils.files import read_json, write_json
from launcher.backends.base import Backend, JobHandle, Workload
from launcher.backends.ray_jobs import RayJob, RayJobsBackend
from launcher.backends.slurm import SlurmBackend, SlurmJob

RECORD_PATH = Path(layout.SUBMITTED, "submission.json")  # relative to a state directory


def create_backend(ray_address: str | None) -> Backend:
    """Return the Ray Jobs back end for `ray_address`, or Slurm if there is none."""
    return RayJobsBackend(ray_address) if ray_address else SlurmBackend()


def submit_workload(workload: Workload, backend: Backend, dry_run: bool) -> str:
    """Submit `workload` to `backend` and record the job. Return the message for the user.

    With `dry_run`, write nothing and return what would be submitted. Raise UserError if a job with the same output
    is queued or running.
    """
    with backend.prepare(workload, dry_run) as submission:
        if dry_run:
            return submission.preview
        record_directory = backend.select_record_directory(workload.state_directory)
        # A prediction's state directory is a sibling of its output. For the other workloads it is the output.
        local_output = record_directory.parent / workload.output.name
        previous_job = find_submitted_job(record_directory)
        if previous_job and (state := previous_job.get_state()).is_active:
            raise UserError(
                f"output: a job for {local_output} is {state.name} ({state.detail}); wait, or `eco cancel` it"
            )
        job = submission.launch()
    if job is None:
        return f"{workload.output} is finished already."
    record = job.to_record()
    write_json(record_directory / RECORD_PATH, record)
    return f"Submitted as {record['id']}. Follow it with: eco status {shlex.quote(str(local_output))}"


def find_submitted_job(state_directory: Path) -> JobHandle | None:
    """Return the latest job that was submitted for `state_directory`, or None if there is none."""
    record_path = state_directory / RECORD_PATH
    if not record_path.exists():
        return None
    record = read_json(record_path)
    return RayJob(record["address"], record["id"]) if "address" in record else SlurmJob(record_path.parent)
