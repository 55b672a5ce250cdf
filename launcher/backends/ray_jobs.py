"""The Ray Jobs back end."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from eco_dist.errors import UserError
from eco_dist.utils.files import read_text
from eco_dist.utils.logs import get_logger
from launcher.backends.base import Backend, JobState, PreparedSubmission, StateName, Workload

logger = get_logger(__name__)

ENTRYPOINT = "python -m launcher submitted"
_STATE_NAMES: dict[str, StateName] = {
    "PENDING": "queued",
    "RUNNING": "running",
    "SUCCEEDED": "finished",
    "FAILED": "failed",
    "STOPPED": "cancelled",
}


@dataclass(frozen=True)
class RayJob:
    address: str
    submission_id: str

    def to_record(self) -> dict[str, str]:
        return {"id": self.submission_id, "address": self.address}

    def get_state(self) -> JobState:
        with _connect_client(self.address) as client:
            details = next((job for job in client.list_jobs() if job.submission_id == self.submission_id), None)
        label = f"Ray job {self.submission_id}"
        if details is None:
            return JobState("failed", f"{self.address} has no record of {label}")
        if details.driver_exit_code:
            label += f" exited with {details.driver_exit_code}; see `eco logs`"
        return JobState(_STATE_NAMES[details.status.value], label)

    def read_logs(self) -> str:
        with _connect_client(self.address) as client:
            return client.get_job_logs(self.submission_id)

    def cancel(self) -> None:
        with _connect_client(self.address) as client:
            client.stop_job(self.submission_id)


@dataclass(frozen=True)
class RayJobsBackend(Backend):
    """Uploads a snapshot to the running cluster whose dashboard is at `address`."""

    address: str

    @contextmanager
    def prepare(self, workload: Workload, dry_run: bool) -> Iterator[PreparedSubmission]:
        with tempfile.TemporaryDirectory() as upload_directory:
            manifest_path = Path(upload_directory, workload.manifest_name)
            workload.write_snapshot(manifest_path.parent, None)
            launch = partial(self._launch_job, manifest_path, workload.output)
            yield PreparedSubmission(self._format_preview(manifest_path), launch)

    def select_record_directory(self, state_directory: Path) -> Path:
        """Fall back to `runs/NAME`: `state_directory` is a path on the cluster, and may not be writable here."""
        for directory in (state_directory, Path("runs", state_directory.name).absolute()):
            existing_ancestor = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
            if os.access(existing_ancestor, os.W_OK):
                return directory
        raise UserError(
            f"output: cannot record the job id: neither {state_directory} nor the working directory is writable"
        )

    def _format_preview(self, manifest_path: Path) -> str:
        directory = manifest_path.parent
        input_paths = sorted({*directory.glob("*"), *directory.glob("*/*")} - {manifest_path})
        lines = [
            f"# {self.address} would receive the following, and run: {ENTRYPOINT} {manifest_path.name}",
            *(f"# {path.relative_to(directory)}" for path in input_paths),
            read_text(manifest_path).rstrip(),
        ]
        return "\n".join(lines)

    def _launch_job(self, manifest_path: Path, output: Path) -> RayJob:
        with _connect_client(self.address) as client:
            submission_id = client.submit_job(
                entrypoint=f"{ENTRYPOINT} {manifest_path.name}", runtime_env={"working_dir": str(manifest_path.parent)}
            )
        logger.info(f"The output is {output} on the cluster")
        return RayJob(self.address, submission_id)


def _connect_client(address: str) -> AbstractContextManager[Any]:
    from eco_dist.distributed.jobs_api import connect_jobs_client  # imports Ray

    return connect_jobs_client(address)
