"""The assignment of GPUs to actors. Ray reserves whole GPUs in bundles, and each actor gets explicit device ids.

Ray's own assignment gives a GPU to one actor only, and its fractional GPUs cannot express tensor parallelism.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from eco_dist.distributed.environment import CPU_ACCELERATOR_ENV, LOOPBACK_ONLY_ENV
from eco_dist.planning.plan import Plan
from eco_dist.utils.environment_variables import DISABLE_TELEMETRY_ENV

IN_PROCESS_ENGINE_ENV = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # otherwise vLLM runs its engine core in a subprocess
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # top-k and top-p are unused, and the sampler is compiled with the node's nvcc
}
# transformers loads all weights into one allocator segment, and `empty_cache` cannot release a fixed-size segment
# while any tensor remains in it. Expandable segments release pages, through the CUDA API that vLLM's sleep mode needs.
OFFLOADING_TRAINER_ENV = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


@dataclass(frozen=True)
class BundleLocation:
    """The node and the GPUs on which Ray scheduled a placement group's bundle."""

    node_id: str  # Ray's node id
    gpu_ids: list[str]  # physical ids, as in CUDA_VISIBLE_DEVICES


@dataclass(frozen=True)
class WorkerPlacement:
    """The bundle index and the environment variables of one actor."""

    bundle_index: int
    environment: dict[str, str]


def get_bundle_sizes(plan: Plan) -> list[int]:
    """Return the size of each bundle of `plan`: one for each engine, then one for each rank not colocated with one.

    A size counts GPUs or, on a CPU, groups of `plan.thread_count` cores.
    """
    engine_sizes = [plan.tensor_parallel] * plan.engine_count
    colocated_rank_count = 0 if plan.placement == "separate" else sum(engine_sizes)
    return engine_sizes + [1] * max(0, plan.trainer_config.world_size - colocated_rank_count)


def assign_placements(
    plan: Plan, locations: Sequence[BundleLocation]
) -> tuple[list[WorkerPlacement], list[WorkerPlacement], list[WorkerPlacement]]:
    """Return the (trainer, engine, scorer) placements of `plan`, given the `locations` of its bundles."""
    is_single_node = len({location.node_id for location in locations}) == 1

    def create_placement(bundle_index: int, gpu_ids: list[str], thread_count: int) -> WorkerPlacement:
        environment = {
            **DISABLE_TELEMETRY_ENV,
            "CUDA_VISIBLE_DEVICES": ",".join(gpu_ids),
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
            "OMP_NUM_THREADS": str(thread_count),
            "VLLM_HOST_IP": "127.0.0.1",  # an engine never spans nodes
            **IN_PROCESS_ENGINE_ENV,
        }
        if is_single_node:
            environment |= LOOPBACK_ONLY_ENV
        if not gpu_ids:
            environment |= CPU_ACCELERATOR_ENV
        return WorkerPlacement(bundle_index, environment)

    bundle_sizes = get_bundle_sizes(plan)
    first_trainer_bundle = plan.engine_count if plan.placement == "separate" else 0
    trainers = [
        create_placement(index, locations[index].gpu_ids[gpu_index : gpu_index + 1], plan.thread_count)
        for index in range(first_trainer_bundle, len(bundle_sizes))
        for gpu_index in range(bundle_sizes[index])
    ][: plan.trainer_config.world_size]
    # Adjacent ranks of the ring share a node.
    trainers.sort(key=lambda placement: locations[placement.bundle_index].node_id)
    if plan.placement == "turns":
        trainers = [replace(trainer, environment=trainer.environment | OFFLOADING_TRAINER_ENV) for trainer in trainers]
    engines = [
        create_placement(index, locations[index].gpu_ids, plan.thread_count) for index in range(plan.engine_count)
    ]
    scorers = [create_placement(index % len(locations), [], 1) for index in range(plan.scorer_count)]
    return trainers, engines, scorers
