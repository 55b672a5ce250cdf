"""Limits on host memory: the machine's, the cgroup's and the Slurm allocation's."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

PROCESS_DIRECTORY = Path("/proc/self")
_LIMIT_FILES = {"cgroup2": "memory.max", "cgroup": "memory.limit_in_bytes"}


def get_memory_limit() -> int:
    """Return the bytes that this process and its children may use: the minimum of all limits."""
    return min(filter(None, [psutil.virtual_memory().total, get_slurm_memory_limit(), *read_cgroup_memory_limits()]))


def get_slurm_memory_limit() -> int | None:
    """Return the bytes that the current Slurm allocation has on a node, or None if it sets no limit."""

    def read_count(*names: str) -> int:
        # SLURM_JOB_CPUS_PER_NODE lists the nodes' counts, as in `16(x2),8`.
        value = next((os.environ[name] for name in names if name in os.environ), "")
        return min(map(int, re.findall(r"(?<![x\d])\d+", value)), default=0)

    megabytes = (
        read_count("SLURM_MEM_PER_NODE")  # 0 requests all of the node's memory
        or read_count("SLURM_MEM_PER_CPU") * read_count("SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE")
        or read_count("SLURM_MEM_PER_GPU") * read_count("SLURM_GPUS_ON_NODE")
    )
    return megabytes << 20 or None


def read_cgroup_memory_limits() -> Iterator[int]:
    """Yield the limits in bytes of this process's cgroup (v1 or v2) and of its ancestors, each of which applies."""
    for directory, limit_file in _find_cgroup_directories():
        if (file := directory / limit_file).exists() and (limit := file.read_text().strip()) != "max":
            yield int(limit)
        # In v1 this includes the ancestors that a container cannot see.
        if (file := directory / "memory.stat").exists():
            yield from map(int, re.findall(r"^hierarchical_memory_limit (\d+)$", file.read_text(), re.MULTILINE))


def _find_cgroup_directories() -> Iterator[tuple[Path, str]]:
    """Yield each mounted directory from this process's memory cgroup upwards, with the name of its limit file."""
    if not (PROCESS_DIRECTORY / "cgroup").exists():
        return
    cgroup_paths = {}
    for line in (PROCESS_DIRECTORY / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in os.fsdecode((PROCESS_DIRECTORY / "mountinfo").read_bytes()).splitlines():
        mount, _, file_system = line.partition(" - ")
        if (file_system_type := file_system.partition(" ")[0]) in cgroup_paths:
            # A container without a cgroup namespace mounts only its own subtree, whose path is `mount_root`.
            mount_root, mount_point = mount.split()[3:5]
            cgroup = cgroup_paths[file_system_type]
            for ancestor in (cgroup, *cgroup.parents):
                if ancestor.is_relative_to(mount_root):
                    yield Path(mount_point, ancestor.relative_to(mount_root)), _LIMIT_FILES[file_system_type]
