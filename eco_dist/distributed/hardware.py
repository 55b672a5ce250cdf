"""Detection of the hardware to plan for: that of this machine, or of the Ray cluster in `cluster.address`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from eco_dist.config import ClusterConfig
from eco_dist.errors import UserError
from eco_dist.planning.hardware import (
    USABLE_HOST_MEMORY_FRACTION,
    Hardware,
    apply_hardware_overrides,
    detect_local_hardware,
)
from eco_dist.utils.environment_variables import DISABLE_TELEMETRY_ENV, override_environment
from eco_dist.utils.logs import get_logger

logger = get_logger(__name__)


@contextmanager
def detect_hardware(cluster: ClusterConfig, to_run: bool, submitted: bool = False) -> Iterator[Hardware]:
    """Yield the detected hardware with the overrides in `cluster`. A Ray connection stays open for the block.

    Args:
        cluster: The job's `cluster` section.
        to_run: Whether workers will start. If so, the overrides must not exceed the detected hardware.
        submitted: Whether the job runs unattended, in which case it waits for a GPU instead of using CPUs.
    """
    with ExitStack() as stack:
        stack.enter_context(override_environment(DISABLE_TELEMETRY_ENV | cluster.environment))
        if cluster.address and (to_run or cluster.gpus is None):
            from eco_dist.distributed.ray_session import connect_to_ray

            detected = stack.enter_context(connect_to_ray(cluster, wait_for_gpus=to_run, submitted=submitted))
        else:
            stack.enter_context(override_environment({"CUDA_VISIBLE_DEVICES": ""} if cluster.gpus == 0 else {}))
            detected = detect_local_hardware()
        yield _limit_to_detected(detected, cluster) if to_run else apply_hardware_overrides(detected, cluster)


def _limit_to_detected(detected: Hardware, cluster: ClusterConfig) -> Hardware:
    """Return the hardware that `cluster` configures, with no more memory than `detected` has."""
    if (cluster.gpus or 0) > sum(detected.gpus_by_node):
        cause = detected.gpu_error or f"there are {sum(detected.gpus_by_node)}"
        raise UserError(f"cluster.gpus: the job asks for {cluster.gpus}, but {cause}")
    if detected.gpu_error:
        logger.warning(f"The run uses the CPU, because {detected.gpu_error}")
    hardware = apply_hardware_overrides(detected, cluster)
    if detected.gpu_memory:
        hardware = replace(hardware, gpu_memory=min(detected.gpu_memory, hardware.gpu_memory or 0))
    if detected.host_memory:  # cluster.host_memory_gb may use the safety margin, but cannot exceed the limit
        limit_bytes = int(detected.host_memory / USABLE_HOST_MEMORY_FRACTION)
        hardware = replace(hardware, host_memory=min(limit_bytes, hardware.host_memory or 0))
    return hardware
