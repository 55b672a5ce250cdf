"""Graceful shutdown on SIGTERM, which preemption and `kill` send."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_STOP_MESSAGE = b"Received SIGTERM: stopping once the current training step or decoding shard is saved\n"
_STDERR_DESCRIPTOR = 2


@contextmanager
def request_stop_on_sigterm(stop_path: Path) -> Iterator[None]:
    """Within the block, make SIGTERM create the file `stop_path` and acknowledge it on standard error."""

    def request_stop(*_: object) -> None:
        stop_path.touch()
        with suppress(OSError):  # the reader of a pipe may have received the signal too
            os.write(_STDERR_DESCRIPTOR, _STOP_MESSAGE)  # sys.stderr is not reentrant

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGTERM, request_stop)
            stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        yield
