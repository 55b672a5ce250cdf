"""A sweep's hardware as a pool of slots, and the share of it that each run needs."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace

from eco_dist.config import Job
from eco_dist.distributed.hardware import detect_hardware
from eco_dist.errors import UserError
from eco_dist.planning.advice import make_plan
from eco_dist.planning.hardware import GB, Hardware, apply_hardware_overrides
from eco_dist.planning.plan import Plan
from eco_dist.sweeps.validation import ValidatedRun, add_run_name_to_errors


@dataclass(frozen=True)
class ResourcePool:
    """The slots of a sweep. A slot is one GPU with its share of the CPU cores, or the whole host if it has no GPU."""

    hardware: Hardware
    gpu_ids: list[str]  # values for CUDA_VISIBLE_DEVICES; empty on a Ray cluster, which assigns the GPUs itself
    cpu_ids: list[int]

    @property
    def slot_count(self) -> int:
        return sum(self.hardware.gpus_by_node) or 1

    def get_environment(self, slots: list[int]) -> dict[str, str]:
        """Return the environment variables that restrict a process to `slots`."""
        if not self.gpu_ids:
            return {}
        return {
            "CUDA_VISIBLE_DEVICES": ",".join(self.gpu_ids[slot] for slot in slots),
            "OMP_NUM_THREADS": str(len(self.get_cpu_affinity(slots))),
        }

    def get_cpu_affinity(self, slots: list[int]) -> list[int]:
        """Return the CPU ids of `slots`, or an empty list if the process is not to be pinned."""
        if not self.gpu_ids:
            return []
        cpus_per_slot = max(1, len(self.cpu_ids) // self.slot_count)
        indices = [slot * cpus_per_slot + offset for slot in slots for offset in range(cpus_per_slot)]
        return sorted({self.cpu_ids[index % len(self.cpu_ids)] for index in indices})


def detect_resources(jobs: list[Job], gpu_count: int | None, submitted: bool) -> ResourcePool:
    """Return the pool for `jobs`, limited to `gpu_count` GPUs unless that is None."""
    gpu_memory_limits = [job.cluster.gpu_memory_gb for job in jobs]
    cluster = jobs[0].cluster.with_updates(
        gpus=0 if all(job.cluster.gpus == 0 for job in jobs) else gpu_count,
        gpu_memory_gb=max(filter(None, gpu_memory_limits)) if all(gpu_memory_limits) else None,
        host_memory_gb=None,
    )
    try:
        with detect_hardware(cluster, to_run=True, submitted=submitted) as hardware:
            local_gpu_count = 0 if cluster.address else sum(hardware.gpus_by_node)
    except UserError as error:
        raise UserError(str(error).replace("cluster.gpus: the job", "gpus: the sweep")) from None
    if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        gpu_ids = [gpu_id.strip() for gpu_id in visible_devices.split(",")][:local_gpu_count]
    else:
        gpu_ids = [str(index) for index in range(local_gpu_count)]
    return ResourcePool(hardware, gpu_ids, sorted(os.sched_getaffinity(0))[: hardware.cpus_by_node[0]])


def fit_run_to_hardware(run: ValidatedRun, hardware: Hardware) -> tuple[Job, Plan]:
    """Return the job and the plan of `run` on the fewest GPUs of `hardware` that it fits on.

    A `cluster.gpus` that the job sets is kept. `cluster.host_memory_gb` is set to those GPUs' share of the host.
    """
    available_count, requested_count = sum(hardware.gpus_by_node), run.job.cluster.gpus
    with add_run_name_to_errors(run.job):
        if (requested_count or 0) > available_count:
            raise UserError(f"cluster.gpus: the run asks for {requested_count}, but the sweep has {available_count}")
        if requested_count is not None:
            return _plan_on_gpus(run, hardware, requested_count)
        for gpu_count in range(1, available_count):
            with suppress(UserError):
                return _plan_on_gpus(run, hardware, gpu_count)
        return _plan_on_gpus(run, hardware, available_count)


def _plan_on_gpus(run: ValidatedRun, hardware: Hardware, gpu_count: int) -> tuple[Job, Plan]:
    job = run.job.with_updates(cluster={"gpus": gpu_count})
    run_hardware = apply_hardware_overrides(hardware, job.cluster)
    if gpu_count and run_hardware.host_memory:
        host_fraction = min(1, gpu_count / max(hardware.gpus_by_node))
        job = job.with_updates(cluster={"host_memory_gb": round(host_fraction * run_hardware.host_memory / GB, 1)})
        run_hardware = apply_hardware_overrides(hardware, job.cluster)
    if hardware.gpu_memory:
        run_hardware = replace(run_hardware, gpu_memory=min(hardware.gpu_memory, run_hardware.gpu_memory or 0))
    return job, make_plan(job, run.dimensions, run.lengths, run_hardware)
