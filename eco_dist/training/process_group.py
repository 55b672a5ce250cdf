"""The ranks' process group: its rendezvous store, its initialization, and an all-reduce that validates it."""

import socket
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from eco_dist.errors import PEER_TO_PEER_HINT, RunError

_distributed: Any = torch.distributed

# On one node, the path of a new file on its own disk: FileStore needs flock, which many cluster file systems lack.
# Across nodes, the host and port of `start_store_server`.
StoreAddress = str | tuple[str, int]


def start_store_server(host: str) -> Any:
    """Start a TCPStore on a free port of the IP address `host`, and return it. It serves while it is referenced.

    TCPStore would listen on every address, so it gets a socket that is already bound.
    """
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return _distributed.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def init_process_group(rank: int, world_size: int, store_address: StoreAddress | None, timeout_minutes: float) -> None:
    """Initialize the default process group on NCCL, or on Gloo without a GPU, unless it exists.

    A single rank needs no `store_address`.
    """
    if _distributed.is_initialized():
        return
    timeout = timedelta(minutes=timeout_minutes)
    if isinstance(store_address, tuple):
        store = _distributed.TCPStore(*store_address, timeout=timeout)
    else:
        store = _distributed.FileStore(store_address, world_size) if store_address else _distributed.HashStore()
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    _distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)


def time_all_reduce(megabytes: int) -> float:
    """All-reduce a tensor of `megabytes`, verify every element of the sum, and return the seconds that it took."""
    rank, world_size = _distributed.get_rank(), _distributed.get_world_size()
    values = torch.full((megabytes << 18,), rank + 1.0, device="cuda" if torch.cuda.is_available() else "cpu")
    start = time.perf_counter()
    _distributed.all_reduce(values)
    values[0].item()  # waits for the GPU
    seconds = time.perf_counter() - start
    if not (values == world_size * (world_size + 1) / 2).all():
        raise RunError(f"an all-reduce over {world_size} ranks gave a wrong sum. {PEER_TO_PEER_HINT}")
    return seconds
