"""An externally managed Ray cluster on loopback, with token authentication."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from eco_dist.utils.environment_variables import DISABLE_TELEMETRY_ENV
from tests.support.assertions import wait_until

NODE_IP_ADDRESS = "127.0.0.2"  # Ray would replace 127.0.0.1 with an external address


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@dataclass
class RayCluster:
    address: str
    environment: dict
    head: subprocess.Popen | None = None

    @contextmanager
    def start_node(self, *options, command_prefix=()):
        """Run `ray start` with `options` for the duration of the block, and yield its process."""
        command = [
            *command_prefix,
            *(sys.executable, "-u", "-m", "ray.scripts.scripts", "start", "--block"),
            f"--node-ip-address={NODE_IP_ADDRESS}",
            "--object-store-memory=100000000",
            f"--dashboard-agent-listen-port={find_free_port()}",
            *options,
        ]
        log_path = Path(self.environment["HOME"], f"{find_free_port()}.log")
        with (
            log_path.open("w") as log,
            subprocess.Popen(command, env=self.environment, stdout=log, stderr=log) as process,
        ):
            try:
                wait_until(lambda: process.poll() is not None or "Ray runtime started" in log_path.read_text())
                assert process.poll() is None, log_path.read_text()
                yield process
            finally:
                process.terminate()

    def start_worker(self, *options, command_prefix=()):
        return self.start_node(f"--address={self.address}", *options, command_prefix=command_prefix)


@contextmanager
def start_ray_cluster(home_directory, *head_options):
    """Start a head node with `head_options`, and yield its RayCluster."""
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
    port = find_free_port()
    variables = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.urandom(16).hex(),
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
        "HOME": str(home_directory),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    cluster = RayCluster(f"{NODE_IP_ADDRESS}:{port}", os.environ | DISABLE_TELEMETRY_ENV | variables)
    port_options = [f"--port={port}", f"--ray-client-server-port={find_free_port()}"]
    with cluster.start_node("--head", *port_options, *head_options) as head:
        cluster.head = head
        yield cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Yield the dashboard URL and the RayCluster of a head node without CPUs or GPUs."""
    port = find_free_port()
    options = ["--num-cpus=0", "--include-dashboard=true", f"--dashboard-port={port}"]
    with start_ray_cluster(tmp_path_factory.mktemp("home"), *options) as running_cluster:
        yield f"http://127.0.0.1:{port}", running_cluster


@pytest.fixture
def invoke_remote_cli(cluster):
    """Return a function that runs `eco` with the cluster's token. It uses a subprocess, as Ray reads a token once."""
    _, running_cluster = cluster

    def invoke(*arguments, command_prefix=()):
        command = [*command_prefix, sys.executable, "-m", "launcher", *map(str, arguments)]
        return subprocess.run(command, env=running_cluster.environment, capture_output=True, text=True)

    return invoke
