"""A private Ray cluster over the nodes of one allocation, with a file-based rendezvous on the shared file system."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import ray

from eco_dist.distributed.ray_session import OBJECT_STORE_BYTES, start_local_ray
from eco_dist.errors import RunError, UserError
from eco_dist.utils.environment_variables import DISABLE_TELEMETRY_ENV, override_environment
from eco_dist.utils.files import read_json, write_json

RENDEZVOUS_TIMEOUT_SECONDS = 100
_HEAD_FILE = "head.json"
_REGISTRATION_FILE = "node-{}.json"
# By default `ray start` binds fixed ports, on which two jobs on one node would conflict.
_EPHEMERAL_PORT_OPTIONS = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]


@contextmanager
def start_head_node(rendezvous_path: Path, node_count: int, cpu_count: int) -> Iterator[None]:
    """Start the head with `cpu_count` CPUs, and wait until the cluster has `node_count` nodes.

    The directory `rendezvous_path` is removed at the end of the block, which makes the worker nodes exit.
    """
    registration_files = [rendezvous_path / _REGISTRATION_FILE.format(rank) for rank in range(1, node_count)]
    try:
        if not _wait_until(lambda: all(file.exists() for file in registration_files)):
            raise UserError(
                f"output: some of the {node_count} nodes cannot see {rendezvous_path.parent}. Use a shared file system"
            )
        head_ip = read_json(registration_files[0])["head_ip"]
        with (
            override_environment(DISABLE_TELEMETRY_ENV),
            start_local_ray(cpu_count, None, head_ip) as (address, temp_directory),
        ):
            write_json(rendezvous_path / _HEAD_FILE, {"address": address, "temp_directory": temp_directory})
            if not _wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) == node_count):
                raise RunError(f"not all {node_count} nodes could join Ray at {address}")
            yield
    finally:
        shutil.rmtree(rendezvous_path, ignore_errors=True)


def run_worker_node(rendezvous_path: Path, node_rank: int, head_ip: str, cpu_count: int) -> None:
    """Join the head at `head_ip` as node `node_rank`, and serve until the head removes `rendezvous_path`."""
    head_ip = _replace_localhost(head_ip)
    head_file = rendezvous_path / _HEAD_FILE
    write_json(rendezvous_path / _REGISTRATION_FILE.format(node_rank), {"head_ip": head_ip})
    if not _wait_until(lambda: head_file.exists() or not rendezvous_path.exists()) or not rendezvous_path.exists():
        return  # the head reports the error
    head = read_json(head_file)
    with socket.socket(type=socket.SOCK_DGRAM) as route_probe:
        route_probe.connect((head_ip, 1))  # sends no packet, but selects the interface that reaches the head
        node_ip = _replace_localhost(route_probe.getsockname()[0])
    temp_directory = Path(head["temp_directory"])  # Ray uses the head's path on every node
    owns_temp_directory = not temp_directory.exists()
    temp_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    command = [
        *(sys.executable, "-m", "ray.scripts.scripts", "start", "--block"),
        f"--object-store-memory={OBJECT_STORE_BYTES}",
        f"--address={head['address']}",
        f"--node-ip-address={node_ip}",
        f"--num-cpus={cpu_count}",
        *_EPHEMERAL_PORT_OPTIONS,
    ]
    ray_variables = {"RAY_AUTH_MODE": "token", "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0"}
    variables = os.environ | DISABLE_TELEMETRY_ENV | ray_variables
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as process:
        try:
            while head_file.exists() and process.poll() is None:
                time.sleep(0.5)
        finally:
            process.terminate()
    if owns_temp_directory:
        shutil.rmtree(temp_directory, ignore_errors=True)


def _replace_localhost(ip: str) -> str:
    """Ray replaces 127.0.0.1 with the host's external address, which breaks Slurm nodes that share one host."""
    return "127.0.0.2" if ip == "127.0.0.1" else ip


def _wait_until(condition: Callable[[], bool]) -> bool:
    """Return whether `condition` became true within RENDEZVOUS_TIMEOUT_SECONDS."""
    deadline = time.monotonic() + RENDEZVOUS_TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True
