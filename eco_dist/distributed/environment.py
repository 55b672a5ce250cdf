"""Environment variables that configure the network interfaces and cache directories of workers."""

import os
import tempfile
from pathlib import Path

# Collectives have no authentication, so a single-node run binds them to loopback.
LOOPBACK_ONLY_ENV = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
CPU_ACCELERATOR_ENV = {"DS_ACCELERATOR": "cpu"}

_CACHE_VARIABLES = (
    "TRITON_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "VLLM_CACHE_ROOT",
    "VLLM_CONFIG_ROOT",
    "FLASHINFER_WORKSPACE_BASE",
)
_MAX_TEMP_PATH_BYTES = 24  # Ray appends about 80 bytes for its sockets, and a socket path is limited to 107


def get_short_temp_directory() -> str:
    """Return the temporary directory if its path is short and plain enough for Ray's sockets, and otherwise /tmp."""
    directory = tempfile.gettempdir()
    is_usable = len(os.fsencode(directory)) <= _MAX_TEMP_PATH_BYTES and directory.replace("/", "").isalnum()
    return directory if is_usable else "/tmp"


def get_node_local_cache_env() -> dict[str, str]:
    """Return variables that put compile caches and vLLM's sockets on a node-local disk, except those already set.

    The default caches fail in a home directory that is read-only or shared between nodes.
    """
    directory = Path(get_short_temp_directory(), f"eco-cache-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    if directory.lstat().st_uid != os.getuid():  # compiled code is loaded from here
        directory = Path(tempfile.mkdtemp(prefix="eco-cache-", dir=directory.parent))
    variables = {name: str(directory / name.lower()) for name in _CACHE_VARIABLES}
    variables["VLLM_RPC_BASE_PATH"] = str(directory)
    return {name: path for name, path in variables.items() if name not in os.environ}
