"""Running a check in child processes, so that a crash or a hang fails only that check."""

import json
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from eco_dist.errors import RunError, UserError


class CheckError(Exception):
    """A child process failed or timed out."""

    def __init__(self, cause: str, log: str) -> None:
        super().__init__(cause)
        self.log = log


class ChildCall(NamedTuple):
    """A function call to run in a new interpreter."""

    function: str  # as `module:name`
    arguments: Sequence[Any]  # JSON values
    variables: Mapping[str, str] = {}  # added to the child's environment


def run_in_child_processes(calls: Sequence[ChildCall], timeout_seconds: float) -> list[Any]:
    """Run `calls` concurrently, each in a new interpreter, and return their JSON results in order.

    Raises CheckError as soon as one fails, or after `timeout_seconds`. The other processes are then killed.
    """
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        log_file = Path(directory, "log")
        children: dict[Path, subprocess.Popen[bytes]] = {}  # by result file
        log = stack.enter_context(log_file.open("ab"))
        for index, call in enumerate(calls):
            result_file = Path(directory, f"{index}.json")
            command = [sys.executable, "-m", __name__, str(result_file), call.function, json.dumps(call.arguments)]
            variables = {**os.environ, **call.variables}
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables)
            children[result_file] = child
            stack.callback(_kill_process_tree, child)

        deadline = time.monotonic() + timeout_seconds
        while True:
            exit_codes = {result_file: child.poll() for result_file, child in children.items()}
            for result_file, exit_code in exit_codes.items():
                if exit_code:
                    exit_status = f"was killed by signal {-exit_code}" if exit_code < 0 else f"exited with {exit_code}"
                    report = json.loads(result_file.read_text()) if result_file.exists() else {}
                    raise CheckError(
                        report.get("error", f"its process {exit_status}"), log_file.read_text(errors="replace")
                    )
            if None not in exit_codes.values():
                return [json.loads(result_file.read_text())["result"] for result_file in children]
            if time.monotonic() > deadline:
                cause = f"it did not finish within {timeout_seconds:g} s"
                raise CheckError(cause, log_file.read_text(errors="replace"))
            time.sleep(0.1)


def _kill_process_tree(child: subprocess.Popen[bytes]) -> None:
    if child.poll() is None:
        root = psutil.Process(child.pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        child.wait()


def _run_call(result_file: str, function: str, arguments: str) -> int:
    """Run one ChildCall in this process, write its result or error to `result_file`, and return the exit code."""
    try:
        report = {"result": pkgutil.resolve_name(function)(*json.loads(arguments))}
    except (UserError, RunError) as error:
        print(error, file=sys.stderr)
        report = {"error": str(error)}
    except Exception as error:
        traceback.print_exc()
        report = {"error": f"{type(error).__name__}: {error}"}
    Path(result_file).write_text(json.dumps(report))
    return 1 if "error" in report else 0


if __name__ == "__main__":
    sys.exit(_run_call(*sys.argv[1:]))
