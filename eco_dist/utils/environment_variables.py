"""Environment variables: scoped overrides, telemetry opt-outs, and validation of `cluster.environment`."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

DISABLE_TELEMETRY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",  # Ray also reports that reporting is disabled
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}

# Set for each worker by its placement.
_RESERVED_NAMES = ("CUDA_VISIBLE_DEVICES", "RANK", "LOCAL_RANK", "WORLD_SIZE")
_SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|PASSWD|APIKEY|(^|_)KEY)(_|$)", re.IGNORECASE)
_PATH_SUFFIXES = ("_PATH", "_FILE", "_DIR")
_BOOLEAN_VALUES = ("", "0", "1", "true", "false")
# A Hugging Face or W&B token, or the user information of a URL.
SECRET_VALUE = re.compile(r"\b(hf|wandb_v1)_\w{20,}|(?<=://)[^/\s@]+(?=@)")


@contextmanager
def override_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set the environment variables in `values` for the block.

    On exit, the whole environment is restored, including changes by libraries: the process may be a user's program.
    """
    original = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in set(os.environ) - set(original):
            del os.environ[name]
        os.environ.update(original)


def is_secret(name: str, value: str) -> bool:
    """Return whether the environment variable `name` with this `value` appears to hold a credential."""
    has_secret_name = bool(_SECRET_NAME.search(name)) and not name.upper().endswith(_PATH_SUFFIXES)
    return (has_secret_name and value.lower() not in _BOOLEAN_VALUES) or bool(SECRET_VALUE.search(value))


def validate_variables(variables: dict[str, str]) -> dict[str, str]:
    """Return `variables` unchanged, or raise ValueError for an invalid name, a reserved name or a credential.

    The variables are stored in the run directory and in Ray's `runtime_env`, which any client of the cluster can read.
    """
    for name, value in variables.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError("each key should be a variable name, as in {NCCL_P2P_DISABLE: 1}")
        if "\0" in value:
            raise ValueError(f"the value of {name} contains a NUL character")
        if name in _RESERVED_NAMES:
            raise ValueError(f"{name} is set for each worker by the plan; use cluster.gpus and cluster.workers")
        if is_secret(name, value):
            raise ValueError(
                f"{name} holds a credential, which would be stored with the run and be readable through Ray. "
                "Set it in the nodes' own environment, or name a file: HF_TOKEN_PATH for Hugging Face, NETRC for W&B"
            )
    return variables
