"""Sweep workers. Each is a fork server that executes every step of a run in a new child process.

A crash therefore fails only one run, a run's memory is released when it ends, and on a CPU the libraries load once.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil

from eco_dist.distributed.environment import CPU_ACCELERATOR_ENV, get_node_local_cache_env
from eco_dist.errors import RunError, Stopped, UserError
from eco_dist.sweeps.steps import RunStep, preload_libraries
from eco_dist.utils.environment_variables import DISABLE_TELEMETRY_ENV, override_environment

SHUTDOWN_TIMEOUT_SECONDS = 30  # for a finished or interrupted step to exit
_STDOUT_FD, _STDERR_FD = 1, 2


@dataclass(frozen=True)
class WorkItem:
    """The steps of one run, with the process settings to execute them under."""

    steps: Sequence[RunStep]
    environment: Mapping[str, str]
    cpu_affinity: Sequence[int]  # empty to keep the worker's
    log_path: Path | None  # None to write to the sweep's standard error


class Worker:
    """The sweep's handle to a worker process. Closing `connection`, even by a crash, interrupts the current run."""

    def __init__(self, preload: bool) -> None:
        self.connection, worker_connection = multiprocessing.Pipe()
        self._is_busy = False
        descriptor = worker_connection.fileno()
        command = [sys.executable, "-P", "-m", __name__, str(descriptor), *(["preload"] if preload else [])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with worker_connection:
            self.process = subprocess.Popen(
                command, env=environment, pass_fds=[descriptor], stdin=subprocess.DEVNULL, stdout=_STDERR_FD
            )

    def submit(self, item: WorkItem) -> None:
        """Start `item`. `connection` becomes readable when it ends."""
        self._is_busy = True
        with suppress(OSError):  # receive_failure reports a dead worker
            self.connection.send(item)

    def receive_failure(self) -> RunError | None:
        """Wait for the submitted item to end, and return its error, or None if it succeeded."""
        self._is_busy = False
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            return _build_exit_error(self.process.wait())

    def shutdown(self) -> None:
        """Make the process exit, without waiting for it."""
        self.connection.close()
        if not self._is_busy:  # it may still be importing libraries, and a clean exit would take a second
            self.process.kill()


class WorkerPool:
    """One worker for each slot. With `preload`, each imports the training libraries before it forks."""

    def __init__(self, preload: bool) -> None:
        self._preload = preload
        self._workers: dict[int, Worker] = {}

    def get_worker(self, slot: int) -> Worker:
        """Return the worker of `slot`, starting it on first use and after it has exited."""
        if slot not in self._workers or self._workers[slot].process.returncode is not None:
            self._workers[slot] = Worker(self._preload)
        return self._workers[slot]

    def close(self) -> None:
        """Shut down all workers, and wait for them to exit."""
        for worker in self._workers.values():
            worker.shutdown()
        for worker in self._workers.values():
            worker.process.wait()


def _serve_work_items(sweep_connection: Connection, preload: bool) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # the sweep process handles both
        signal.signal(signal_number, lambda *_: None)
    if preload:
        with override_environment(
            DISABLE_TELEMETRY_ENV | CPU_ACCELERATOR_ENV | get_node_local_cache_env() | {"CUDA_VISIBLE_DEVICES": ""}
        ):
            preload_libraries()
    with suppress(EOFError, OSError):
        while True:
            sweep_connection.send(_execute_item(sweep_connection.recv(), sweep_connection))


def _execute_item(item: WorkItem, sweep_connection: Connection) -> RunError | None:
    for step in item.steps:
        if failure := _fork_step(step, item, sweep_connection):
            return failure
    return None


def _fork_step(step: RunStep, item: WorkItem, sweep_connection: Connection) -> RunError | None:
    """Execute `step` in a child process, and return its error. Raise EOFError if `sweep_connection` closes."""
    if sweep_connection.poll():
        raise EOFError
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(
        target=_execute_step, args=(step, item, sender, sweep_connection)
    )
    child.start()
    while child.is_alive() and not receiver.poll():
        if sweep_connection in wait([sweep_connection, receiver, child.sentinel], timeout=1):
            _terminate_process_tree(child)
            raise EOFError
    has_result = receiver.poll()
    failure = receiver.recv() if has_result else None
    child.join(SHUTDOWN_TIMEOUT_SECONDS)
    _terminate_process_tree(child)
    return failure if has_result else _build_exit_error(child.exitcode or 0)


def _execute_step(step: RunStep, item: WorkItem, sender: Connection, sweep_connection: Connection) -> None:
    def raise_first_interrupt(*_: object) -> None:  # Ctrl-C arrives twice: from the terminal, and from the worker
        signal.signal(signal.SIGINT, lambda *_: None)
        raise KeyboardInterrupt

    sweep_connection.close()
    os.environ.update(item.environment)
    try:
        signal.signal(signal.SIGINT, raise_first_interrupt)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if item.cpu_affinity:
            os.sched_setaffinity(0, item.cpu_affinity)
        if item.log_path:
            _redirect_output(item.log_path)
        step()
        sender.send(None)
    except KeyboardInterrupt:
        sender.send(Stopped("interrupted"))
    except (UserError, RunError) as error:
        sender.send(error if isinstance(error, Stopped) else RunError(str(error)))
    except Exception as error:
        traceback.print_exc()
        sender.send(RunError(f"{type(error).__name__}: {error}"))


def _redirect_output(log_path: Path) -> None:
    log_path.parent.mkdir(exist_ok=True)
    with log_path.open("ab") as log_file:
        for descriptor in (_STDOUT_FD, _STDERR_FD):
            os.dup2(log_file.fileno(), descriptor)


def _terminate_process_tree(child: BaseProcess) -> None:
    """Send SIGINT to `child`, wait up to SHUTDOWN_TIMEOUT_SECONDS, then kill it and its descendants."""
    if not child.is_alive():
        return
    root_process = psutil.Process(child.pid)
    processes = [root_process, *root_process.children(recursive=True)]
    root_process.send_signal(signal.SIGINT)
    child.join(SHUTDOWN_TIMEOUT_SECONDS)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    child.join()


def _build_exit_error(exit_code: int) -> RunError:
    if exit_code == -signal.SIGTERM:
        return Stopped("terminated by SIGTERM")
    if exit_code >= 0:
        return RunError(f"its process exited with code {exit_code}")
    hint = ", possibly by the out-of-memory killer" if exit_code == -signal.SIGKILL else ""
    return RunError(f"its process was killed by signal {-exit_code}{hint}")


if __name__ == "__main__":
    _serve_work_items(Connection(int(sys.argv[1])), preload="preload" in sys.argv)
