"""Runs a sweep: validates every run, schedules the runs on the resource pool, and writes the report."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from eco_dist.config import Job
from eco_dist.errors import RunError, Stopped
from eco_dist.report import write_run_report
from eco_dist.runs import layout
from eco_dist.sweeps import steps
from eco_dist.sweeps.cache_keys import DEV_SCORES, compute_cache_keys, get_artifact_paths
from eco_dist.sweeps.directory import open_sweep, read_finished_runs, write_sweep_listing
from eco_dist.sweeps.expansion import Sweep
from eco_dist.sweeps.resources import ResourcePool, detect_resources, fit_run_to_hardware
from eco_dist.sweeps.scheduler import ResourceRequest, schedule_requests
from eco_dist.sweeps.validation import ValidatedRun, validate_runs
from eco_dist.sweeps.worker import WorkerPool, WorkItem
from eco_dist.utils.logs import get_logger
from eco_dist.utils.signals import request_stop_on_sigterm

logger = get_logger(__name__)

_POLL_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True)
class RunState:
    job: Job
    artifact_paths: dict[str, Path]  # by cache key: the artifacts that other runs may wait for
    remaining_steps: list[steps.RunStep]

    def find_completed_keys(self) -> set[str]:
        """Return the cache keys of the artifacts that exist in the run directory."""
        return {cache_key for cache_key, path in self.artifact_paths.items() if path.exists()}


def run_sweep(sweep: Sweep, submitted: bool = False, on_end: Callable[[Path], None] | None = None) -> dict[str, Any]:
    """Run or resume `sweep`, and return each run's metrics by run name.

    `submitted` is true inside a cluster job. `on_end` is called with the sweep directory, even if some runs failed.
    Raise RunError if a run failed, and Stopped if a stop was requested.
    """
    directory = sweep.options.output
    with open_sweep(sweep):
        jobs = [run.job for run in sweep.runs]
        resources = detect_resources(jobs, sweep.options.gpus, submitted)
        # On a GPU host, importing the libraries may initialize CUDA, which a forked process cannot use.
        with closing(WorkerPool(preload=not resources.hardware.gpus_by_node)) as workers:
            if not all((job.output / layout.METRICS).exists() for job in jobs):
                workers.get_worker(0)  # it preloads its libraries while the runs are validated
            states = dict(_plan_run(run, resources, sweep.options.puzzle) for run in validate_runs(sweep, submitted))
            write_sweep_listing(sweep)
            with request_stop_on_sigterm(directory / layout.STOP):
                failures = _execute_runs(states, resources, workers, directory)
        metrics_by_name, _ = read_finished_runs(directory)
        if metrics_by_name:
            write_run_report(directory, [directory / name for name in metrics_by_name])
        if on_end:
            on_end(directory)
    if failures:
        details = "".join(f"\n  {name}: {error}" for name, error in failures.items())
        raise RunError(f"{len(failures)} of {len(states)} runs failed. The same command retries them{details}")
    return metrics_by_name


def _plan_run(run: ValidatedRun, resources: ResourcePool, with_puzzle: bool) -> tuple[ResourceRequest, RunState]:
    job = run.job
    if steps.get_remaining_steps(job, with_puzzle):
        job, _ = fit_run_to_hardware(run, resources.hardware)
    paths_by_kind = get_artifact_paths(job)
    # No run waits for dev scores: they are cheap, and a run without dev examples never produces them.
    paths_by_key = {
        cache_key: paths_by_kind[kind]
        for kind, cache_key in compute_cache_keys(job, run.identity).items()
        if kind != DEV_SCORES
    }
    request = ResourceRequest(job.output.name, job.cluster.gpus or 1, frozenset(paths_by_key))
    return request, RunState(job, paths_by_key, steps.get_remaining_steps(job, with_puzzle))


def _execute_runs(
    states: dict[ResourceRequest, RunState], resources: ResourcePool, workers: WorkerPool, directory: Path
) -> dict[str, RunError]:
    """Execute the remaining steps of every run, and return the failures by run name."""
    pending = [request for request, state in states.items() if state.remaining_steps]
    running: dict[ResourceRequest, list[int]] = {}  # each run's slots; the worker of the first slot executes it
    completed_keys = {cache_key for state in states.values() for cache_key in state.find_completed_keys()}
    failures: dict[str, RunError] = {}
    run_count, stop_path = len(pending), directory / layout.STOP
    if run_count < len(states):
        logger.info(f"{len(states) - run_count} of {len(states)} runs are already finished")

    def start_run(request: ResourceRequest, slots: list[int]) -> None:
        pending.remove(request)
        running[request] = slots
        log_path = directory / layout.SWEEP_LOGS / f"{request.name}.log" if resources.slot_count > 1 else None
        log_note = f"; its log is {log_path}" if log_path else ""
        logger.info(f"Run {run_count - len(pending)} of {run_count}: {request.name}{log_note}")
        environment, cpu_affinity = resources.get_environment(slots), resources.get_cpu_affinity(slots)
        item = WorkItem(states[request].remaining_steps, environment, cpu_affinity, log_path)
        workers.get_worker(slots[0]).submit(item)

    while running or (pending and not stop_path.exists()):
        if not stop_path.exists():
            for request, slots in schedule_requests(pending, running, resources.slot_count, completed_keys).items():
                start_run(request, slots)
        connections = [workers.get_worker(slots[0]).connection for slots in running.values()]
        ready_connections = wait(connections, timeout=_POLL_INTERVAL_SECONDS)
        for request, slots in list(running.items()):
            completed_keys |= states[request].find_completed_keys()
            worker = workers.get_worker(slots[0])
            if worker.connection in ready_connections:
                del running[request]
                if failure := worker.receive_failure():
                    failures[request.name] = failure
                    logger.warning(f"{request.name}: {failure}")
                else:
                    logger.info(f"{request.name}: finished")
            elif stop_path.exists():  # on every poll, since a run deletes its stop file when it starts
                with suppress(FileNotFoundError):
                    (states[request].job.output / layout.STOP).touch()
    if stop_path.exists() and (pending or any(isinstance(failure, Stopped) for failure in failures.values())):
        raise Stopped("stopped on request, with the progress saved; the same command resumes")
    return failures
