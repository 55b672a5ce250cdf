"""The all-reduce check. Each process has one visible GPU, like the ranks of a run."""

import os
import tempfile
from collections.abc import Mapping

import torch
import torch.distributed

from eco_dist.diagnostics.processes import CheckError, ChildCall, run_in_child_processes
from eco_dist.diagnostics.results import CheckResult
from eco_dist.distributed.environment import LOOPBACK_ONLY_ENV, get_short_temp_directory
from eco_dist.training.process_group import init_process_group, time_all_reduce

TIMEOUT_SECONDS = 90
MEGABYTES = 64
CPU_RANK_COUNT = 2


def check_all_reduce(gpu_count: int, variables: Mapping[str, str]) -> CheckResult:
    """Time an all-reduce over the first `gpu_count` GPUs, or on the CPU if that is 0, with environment `variables`.

    After a failure on several GPUs, the result says whether it works without peer-to-peer access.
    """
    visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpu_count)))
    gpu_ids = [gpu_id.strip() for gpu_id in visible_ids.split(",")][:gpu_count] or [""] * CPU_RANK_COUNT
    try:
        seconds = _time_on_devices(gpu_ids, variables)
    except CheckError as error:
        cause = str(error)
        if gpu_count > 1 and {**os.environ, **variables}.get("NCCL_P2P_DISABLE", "0") == "0":
            try:
                _time_on_devices(gpu_ids, {**variables, "NCCL_P2P_DISABLE": "1"})
                cause += "; it works without peer-to-peer access, so set cluster.environment.NCCL_P2P_DISABLE=1"
            except CheckError:
                cause += "; it also fails with NCCL_P2P_DISABLE=1, so set NCCL_DEBUG=INFO to see NCCL's log"
        return CheckResult("FAILED", "all-reduce", cause, error.log)
    ranks = "1 rank" if len(gpu_ids) == 1 else f"{len(gpu_ids)} ranks"
    backend = "NCCL" if gpu_count else "Gloo"
    return CheckResult("ok", "all-reduce", f"{MEGABYTES} MB over {ranks} in {1000 * seconds:.0f} ms, with {backend}")


def _time_on_devices(gpu_ids: list[str], variables: Mapping[str, str]) -> float:
    with tempfile.TemporaryDirectory(dir=get_short_temp_directory()) as directory:
        calls = [
            ChildCall(
                f"{__name__}:run_rank",
                [rank, len(gpu_ids), f"{directory}/store"],
                {**LOOPBACK_ONLY_ENV, **variables, "CUDA_VISIBLE_DEVICES": gpu_id},
            )
            for rank, gpu_id in enumerate(gpu_ids)
        ]
        return max(run_in_child_processes(calls, TIMEOUT_SECONDS))


def run_rank(rank: int, world_size: int, store_file: str) -> float:
    """Join the process group as `rank`, and return the duration of an all-reduce in seconds."""
    init_process_group(rank, world_size, store_file, timeout_minutes=10)
    time_all_reduce(megabytes=1)  # warm-up: the first collective also opens the connections
    seconds = time_all_reduce(MEGABYTES)
    torch.distributed.destroy_process_group()
    return seconds
