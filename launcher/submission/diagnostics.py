"""The workload of `eco doctor --slurm`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from eco_dist.config import ClusterConfig
from eco_dist.diagnostics.tiny_job import load_tiny_job, save_tiny_model
from eco_dist.errors import UserError
from eco_dist.planning.advice import make_plan
from eco_dist.preprocessing.prepared_job import read_planning_inputs
from eco_dist.runs import layout
from eco_dist.utils.files import write_json
from launcher.backends.base import Requirements
from launcher.submission import DIAGNOSTICS_MANIFEST

ASSUMED_GPU_MEMORY_GB = 16  # only for sizing the allocation; the tiny model fits any GPU
CPU_RANK_COUNT = 2


class DiagnosticsWorkload:
    """An `eco doctor` submission. A tiny model, written to the empty `model_directory`, sizes its allocation."""

    manifest_name = DIAGNOSTICS_MANIFEST

    def __init__(self, overrides: Sequence[str], self_test: bool, model_directory: Path) -> None:
        self._job = load_tiny_job(model_directory, overrides)
        self._manifest = {"overrides": list(overrides), "self_test": self_test}
        self._model_directory = model_directory
        self.output = self.state_directory = self._job.output

    def get_requirements(self, dry_run: bool) -> Requirements:
        job = self._job
        if job.slurm.nodes not in ("auto", 1):
            raise UserError(f"slurm.nodes: `eco doctor` checks one node, not {job.slurm.nodes}")
        if any(self.output.glob("*")) and not (self.output / layout.SUBMITTED / self.manifest_name).exists():
            raise UserError(f"output: {self.output} holds other files; choose another directory")
        gpu_memory_gb = job.cluster.gpu_memory_gb or ASSUMED_GPU_MEMORY_GB
        job = job.with_updates(cluster={"gpu_memory_gb": gpu_memory_gb}, slurm={"nodes": 1})
        save_tiny_model(self._model_directory)
        dimensions, lengths = read_planning_inputs(job)
        if not job.cluster.gpus:
            job = job.with_updates(cluster={"workers": CPU_RANK_COUNT})
        return Requirements(
            job.cluster,
            job.slurm,
            lambda cluster, hardware: make_plan(job.with_updates(cluster=cluster), dimensions, lengths, hardware),
            models=[],
        )

    def lock_output(self) -> AbstractContextManager[bool]:
        return nullcontext(False)  # the checks run again on every submission

    def write_snapshot(self, directory: Path, cluster: ClusterConfig | None) -> None:
        write_json(directory / self.manifest_name, self._manifest)
