"""Checks of the installation: package versions, the driver, the GPUs and the C compiler."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator

import torch
from packaging.requirements import Requirement

from eco_dist.diagnostics.results import CheckResult
from eco_dist.planning.hardware import GB, find_gpu_error, has_vllm
from eco_dist.planning.host_memory import get_memory_limit

COMMAND_TIMEOUT_SECONDS = 60
# Reported in a checkout that is not installed, and so has no metadata with version ranges.
_CORE_REQUIREMENTS = ["torch", "transformers", "peft", "deepspeed", 'ray; extra == "gpu"', 'vllm; extra == "gpu"']


def check_system() -> Iterator[CheckResult]:
    """Yield a result for Python, each required package, the host, the driver, each GPU and the C compiler."""
    yield CheckResult("ok", "python", f"{platform.python_version()} on {platform.platform()}")
    yield from _check_versions()
    yield CheckResult("ok", "host", f"{len(os.sched_getaffinity(0))} cores, {get_memory_limit() / GB:.0f} GB of memory")
    yield from _check_gpus()
    if torch.cuda.is_available() and has_vllm():
        yield check_compiler()
    else:
        yield CheckResult("skipped", "C compiler", "only vLLM on a GPU needs one")


def _check_versions() -> Iterator[CheckResult]:
    try:
        version, requirements = importlib.metadata.version("eco-dist"), importlib.metadata.requires("eco-dist") or []
    except importlib.metadata.PackageNotFoundError:
        version, requirements = "a checkout that is not installed", _CORE_REQUIREMENTS
    yield CheckResult("ok", "eco-dist", version)
    for requirement in map(Requirement, requirements):
        name, marker = requirement.name, requirement.marker
        if marker and not any(marker.evaluate({"extra": extra}) for extra in ("gpu", "4bit")):
            continue
        try:
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            if marker:
                yield CheckResult("skipped", name, "not installed (optional)")
            else:
                yield CheckResult("FAILED", name, "not installed")
        else:
            matches = requirement.specifier.contains(version, prereleases=True)
            detail = version if matches else f"{version}, but {requirement.specifier} is needed"
            yield CheckResult.from_outcome(matches, name, detail)


def _check_gpus() -> Iterator[CheckResult]:
    driver_version = ""
    if shutil.which("nvidia-smi"):
        succeeded, output = _run_command(["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"])
        if not succeeded:
            yield CheckResult("FAILED", "nvidia-smi", output)
        driver_version = output.partition("\n")[0] if succeeded else ""
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU"
    yield CheckResult("ok", "driver", f"{driver_version or 'none'}; torch is built for {build}")
    if gpu_error := find_gpu_error():
        yield CheckResult("FAILED", "GPUs", gpu_error)
    elif torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            device = torch.cuda.get_device_properties(index)
            yield CheckResult("ok", f"GPU {index}", f"{device.name}, {device.total_memory / GB:.0f} GB")
    elif driver_version and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        yield CheckResult("FAILED", "GPUs", "there is a driver, but torch cannot use it: install a torch built for it")
    else:
        yield CheckResult("ok", "GPUs", "none; runs use the CPU")


def check_compiler() -> CheckResult:
    """Compile a module that includes Python.h, with the compiler that Triton uses to launch vLLM's LoRA kernels."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler:
        return CheckResult("FAILED", "C compiler", "Triton needs one: install gcc, or set CC")
    include_directory = sysconfig.get_path("include", "posix_prefix")
    command = [compiler, "-shared", "-fPIC", f"-I{include_directory}", "-o", os.devnull, "-x", "c", "-"]
    succeeded, output = _run_command(command, stdin="#include <Python.h>\n")
    failure = f"Triton needs a working compiler (CC) and Python.h (python3-dev on Debian): {output}"
    return CheckResult.from_outcome(succeeded, "C compiler", f"{compiler} finds Python.h" if succeeded else failure)


def _run_command(command: list[str], stdin: str = "") -> tuple[bool, str]:
    """Return whether `command` succeeded, and its output."""
    try:
        process = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=COMMAND_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return process.returncode == 0, (process.stdout + process.stderr).strip()
