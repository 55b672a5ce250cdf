"""The Ray actor classes. Each wraps the same worker class that a single-process run calls directly."""

import os
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import ray

from eco_dist.distributed.environment import get_node_local_cache_env
from eco_dist.distributed.worker_groups import call_worker
from eco_dist.utils.progress import log_decoded_prompts

if TYPE_CHECKING:
    from eco_dist.training.process_group import StoreAddress


class WorkerActor:
    """Holds one worker. There is a subclass for each role, because Ray shows the class name in logs and in `ps`."""

    def import_worker(self, class_path: str) -> None:
        """Import the worker class at `class_path`. This uses no GPU, so all actors can do it concurrently."""
        os.environ.update(get_node_local_cache_env())
        self.worker_class = pkgutil.resolve_name(class_path)

    def create_worker(self, *arguments: Any) -> None:
        """Construct the imported class with `arguments`, which loads the weights."""
        self.worker = self.worker_class(*arguments)

    def execute_method(self, method_name: str, *args: Any, **kwargs: Any) -> Any:
        """Call the worker's method `method_name`, and return its result."""
        with log_decoded_prompts():
            return call_worker(self.worker, method_name, *args, **kwargs)


class TrainerActor(WorkerActor):
    def start_store(self, is_single_node: bool) -> "StoreAddress":
        """Create the ranks' rendezvous store on this node, and return its address."""
        from eco_dist.training.process_group import start_store_server

        if is_single_node:  # Ray keeps its sockets in this directory, so it is on a node-local disk
            return str(Path(ray.get_runtime_context().get_temp_dir(), f"eco-store-{uuid4().hex}"))
        self.store = start_store_server(ray.util.get_node_ip_address())
        return self.store.host, self.store.port

    def join_process_group(
        self, rank: int, world_size: int, store_address: "StoreAddress", timeout_minutes: float
    ) -> None:
        """Join the process group as `rank`, and validate it with a small all-reduce."""
        from eco_dist.training.process_group import init_process_group, time_all_reduce

        init_process_group(rank, world_size, store_address, timeout_minutes)
        time_all_reduce(megabytes=1)


class EngineActor(WorkerActor): ...


class ScorerActor(WorkerActor): ...
