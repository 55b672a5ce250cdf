"""Reserving a Ray placement group for a plan, preparing its nodes, and creating actors in its bundles."""

import math
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from eco_dist.config import ClusterConfig, ModelConfig
from eco_dist.distributed.actors import EngineActor, ScorerActor, TrainerActor, WorkerActor
from eco_dist.distributed.placement import BundleLocation, WorkerPlacement, assign_placements, get_bundle_sizes
from eco_dist.distributed.ray_worker_group import RayWorkerGroup, get_results
from eco_dist.errors import RunError, UserError
from eco_dist.model.source import fetch_weights
from eco_dist.planning.plan import Plan
from eco_dist.utils.environment_variables import DISABLE_TELEMETRY_ENV
from eco_dist.utils.logs import get_logger

logger = get_logger(__name__)


class ActorGroups(NamedTuple):
    trainers: RayWorkerGroup[Any]
    engines: RayWorkerGroup[Any]
    scorers: RayWorkerGroup[Any]


@contextmanager
def create_actor_groups(
    model: ModelConfig, cluster: ClusterConfig, plan: Plan, required_paths: dict[str, Path]
) -> Iterator[ActorGroups]:
    """Yield an actor, without a worker yet, for each placement of `plan`. The actors exit at the end of the block.

    `required_paths` must exist on every node. Each key is the job key or argument that an error message names.
    """
    bundles = [
        {"CPU": size * plan.thread_count, "GPU": size if plan.gpu_count else 0} for size in get_bundle_sizes(plan)
    ]
    timeout_seconds = 60 * cluster.timeout_minutes
    is_local_model = Path(model.name).is_dir()
    if is_local_model:
        required_paths = required_paths | {"model.name": Path(model.name)}
    group = placement_group(bundles, strategy="PACK")

    def bind_to_bundle(target: Any, bundle_index: int, **options: Any) -> Any:
        strategy = PlacementGroupSchedulingStrategy(group, bundle_index)
        return ray.remote(target).options(num_cpus=0, scheduling_strategy=strategy, **options)

    def create_actors(actor_class: type[WorkerActor], placements: list[WorkerPlacement]) -> RayWorkerGroup[Any]:
        actors = []
        for placement in placements:
            runtime_env = {"env_vars": placement.environment | cluster.environment}
            actors.append(bind_to_bundle(actor_class, placement.bundle_index, runtime_env=runtime_env).remote())
        node_ids = {locations[placement.bundle_index].node_id for placement in placements}
        return RayWorkerGroup(actors, timeout_seconds, len(node_ids))

    try:
        if not group.wait(math.ceil(timeout_seconds)):
            raise RunError(f"Ray could not reserve the resources {bundles} within cluster.timeout_minutes")
        location_futures = [
            bind_to_bundle(_locate_bundle, index, num_gpus=bundle["GPU"]).remote(required_paths)
            for index, bundle in enumerate(bundles)
        ]
        locations = get_results(location_futures)
        if not is_local_model:
            bundle_by_node = {location.node_id: index for index, location in enumerate(locations)}
            download_env = {"env_vars": DISABLE_TELEMETRY_ENV | cluster.environment}
            download_futures = [
                bind_to_bundle(_download_weights, index, runtime_env=download_env).remote(model)
                for index in bundle_by_node.values()
            ]
            get_results(download_futures)
        trainer_placements, engine_placements, scorer_placements = assign_placements(plan, locations)
        yield ActorGroups(
            create_actors(TrainerActor, trainer_placements),
            create_actors(EngineActor, engine_placements),
            create_actors(ScorerActor, scorer_placements),
        )
    finally:
        remove_placement_group(group)  # also kills its actors


def _locate_bundle(required_paths: dict[str, Path]) -> BundleLocation:
    for key, path in required_paths.items():
        if not path.exists():
            raise UserError(f"{key}: node {socket.gethostname()} cannot see {path}. All nodes need it at the same path")
    context = ray.get_runtime_context()
    return BundleLocation(context.get_node_id(), sorted(context.get_accelerator_ids()["GPU"]))


def _download_weights(model: ModelConfig) -> None:
    """Fill this node's Hugging Face cache, so that no download counts against the start-up timeout."""
    from huggingface_hub import is_offline_mode

    try:
        if not is_offline_mode():
            fetch_weights(model)
    except UserError as error:  # not fatal: the cache may already hold every file that loading needs
        logger.warning(
            f"Node {socket.gethostname()}: {error}\n"
            "A gated model needs a token on every node: name its file in cluster.environment.HF_TOKEN_PATH"
        )
