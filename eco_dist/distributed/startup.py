"""The phases of starting workers on Ray: import, connect the ranks, load the weights. Each has its own timeout."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from eco_dist.config import ClusterConfig, Job
from eco_dist.config.engine import EngineConfig
from eco_dist.distributed import worker_specs
from eco_dist.distributed.actor_creation import ActorGroups, create_actor_groups
from eco_dist.distributed.ray_worker_group import RayWorkerGroup, get_results
from eco_dist.errors import PEER_TO_PEER_HINT
from eco_dist.generation.interface import VllmWorker
from eco_dist.planning.plan import Plan
from eco_dist.training.candidates import Scorer

# Lower bounds on cluster.timeout_minutes at start-up, which a user may have sized for a training step.
MIN_IMPORT_TIMEOUT_SECONDS = 600
MIN_STARTUP_TIMEOUT_SECONDS = 60
ALL_REDUCE_TIMEOUT_SECONDS = 120  # for the first all-reduce, before any weights are loaded


@contextmanager
def start_training_actors(job: Job, plan: Plan, scorer: Scorer) -> Iterator[ActorGroups]:
    """Yield the trainers, vLLM engines and copies of `scorer` in `plan`. Under `turns`, the engines are asleep."""
    with (
        tempfile.TemporaryDirectory(prefix=".ranks-", dir=job.output, ignore_cleanup_errors=True) as shared_directory,
        create_actor_groups(job.model, job.cluster, plan, {"output": Path(shared_directory)}) as groups,
    ):
        trainers, engines, scorers = groups
        if job.cluster.deepspeed:  # the original file may exist on the driver's node only
            job = job.with_updates(cluster={"deepspeed": Path(shutil.copy(job.cluster.deepspeed, shared_directory))})
        engine_spec = worker_specs.get_engine_spec(EngineConfig.from_job(job), plan)
        _import_workers(
            job.cluster, {trainers: worker_specs.TRAINER, engines: engine_spec.class_path, scorers: worker_specs.SCORER}
        )
        _connect_ranks(job.cluster, trainers)
        futures = [
            actor.create_worker.remote(scorer.task, scorer.codec, scorer.max_graded_beams) for actor in scorers.actors
        ]
        futures += [actor.create_worker.remote(*engine_spec.arguments) for actor in engines.actors]
        if plan.gpu_count and plan.placement in ("shared", "turns"):
            _wait_for_workers(
                job.cluster, futures
            )  # vLLM fails if another process's GPU memory changes while it starts
        if plan.placement == "turns":
            engines.execute_all(VllmWorker.sleep)
        futures += [
            actor.create_worker.remote(job, plan.trainer_config, rank) for rank, actor in enumerate(trainers.actors)
        ]
        _wait_for_workers(job.cluster, futures)
        yield groups


@contextmanager
def start_engine_actors(
    config: EngineConfig, plan: Plan, spec: worker_specs.WorkerSpec, model_directory: Path
) -> Iterator[RayWorkerGroup[Any]]:
    """Yield a worker of `spec` for each engine of `plan`, on nodes that can read `model_directory`."""
    with create_actor_groups(config.model, config.cluster, plan, {"RUN": model_directory}) as groups:
        _import_workers(config.cluster, {groups.engines: spec.class_path})
        _wait_for_workers(
            config.cluster, [actor.create_worker.remote(*spec.arguments) for actor in groups.engines.actors]
        )
        yield groups.engines


def _import_workers(cluster: ClusterConfig, class_paths: dict[RayWorkerGroup[Any], str]) -> None:
    timeout_seconds = max(MIN_IMPORT_TIMEOUT_SECONDS, 60 * cluster.timeout_minutes)
    futures = [actor.import_worker.remote(path) for group, path in class_paths.items() for actor in group.actors]
    message = f"a worker did not import its libraries within {timeout_seconds:.0f} s (cluster.timeout_minutes)"
    get_results(futures, timeout_seconds, message)


def _connect_ranks(cluster: ClusterConfig, trainers: RayWorkerGroup[Any]) -> None:
    """Create the process group and run an all-reduce before any weights load, so that a hang is reported early."""
    timeout_seconds = ALL_REDUCE_TIMEOUT_SECONDS
    world_size = len(trainers.actors)
    message = (
        f"the first all-reduce over {world_size} ranks did not finish within {timeout_seconds} s. {PEER_TO_PEER_HINT}"
    )
    if trainers.node_count > 1:
        message += ". Across nodes, also check cluster.environment.NCCL_SOCKET_IFNAME and the firewall"
    store_future = trainers.actors[0].start_store.remote(is_single_node=trainers.node_count == 1)
    (store_address,) = get_results([store_future], timeout_seconds, message)
    group_timeout_minutes = max(10, cluster.timeout_minutes) + 1  # the driver's timeout must expire first
    futures = [
        actor.join_process_group.remote(rank, world_size, store_address, group_timeout_minutes)
        for rank, actor in enumerate(trainers.actors)
    ]
    get_results(futures, timeout_seconds, message)


def _wait_for_workers(cluster: ClusterConfig, futures: list[Any]) -> None:
    """Wait until the workers have loaded their weights, which runs collectives under ZeRO and tensor parallelism."""
    timeout_seconds = max(MIN_STARTUP_TIMEOUT_SECONDS, 60 * cluster.timeout_minutes)
    message = (
        f"a worker did not start within {timeout_seconds:.0f} s (cluster.timeout_minutes; raise it if the weights "
        f"load slowly); a collective may have hung. {PEER_TO_PEER_HINT}"
    )
    get_results(futures, timeout_seconds, message)
