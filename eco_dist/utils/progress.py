"""Progress reporting on standard error: a bar in a terminal, and periodic lines in a log file."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, Task, TextColumn, TimeRemainingColumn

from eco_dist.utils.logs import CONSOLE, get_logger

logger = get_logger(__name__)

LOG_LINE_SECONDS = 30

_decoding_listener: ContextVar[Callable[[int], None] | None] = ContextVar("decoding_listener", default=None)


def log_table(rows: dict[str, str]) -> None:
    """Log each title and text of `rows` as one aligned line."""
    for title, text in rows.items():
        logger.info(f"{title:<22}{text}")


def format_counts(counts: dict[str, int]) -> str:
    """Return the nonzero `counts` as `name count, ...`."""
    return ", ".join(f"{name} {count}" for name, count in counts.items() if count)


def report_decoded_prompts(prompt_count: int) -> None:
    """Report that an engine finished `prompt_count` more prompts of a shard. Without a listener, do nothing."""
    if prompt_count and (listener := _decoding_listener.get()):
        listener(prompt_count)


@contextmanager
def _listen_to_decoding(listener: Callable[[int], None]) -> Iterator[None]:
    token = _decoding_listener.set(listener)
    try:
        yield
    finally:
        _decoding_listener.reset(token)


@contextmanager
def log_decoded_prompts() -> Iterator[None]:
    """Log the number of prompts decoded in the block every LOG_LINE_SECONDS. For workers, which have no bar."""
    decoded_count, last_log_time = 0, time.monotonic()

    def add_prompts(prompt_count: int) -> None:
        nonlocal decoded_count, last_log_time
        decoded_count += prompt_count
        if time.monotonic() - last_log_time >= LOG_LINE_SECONDS:
            last_log_time = time.monotonic()
            logger.info(f"{decoded_count} prompts of the current shard decoded")

    with _listen_to_decoding(add_prompts):
        yield


@contextmanager
def track_progress(title: str, total: int, completed: int = 0) -> Iterator[Callable[..., None]]:
    """Show a progress bar from `completed` to `total` or, outside a terminal, a line every LOG_LINE_SECONDS.

    Yields the function `advance(amount, note="")`, which adds `amount` to the completed count.
    """
    columns = (
        TextColumn("{task.description:<18}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}"),
    )
    with Progress(*columns, console=CONSOLE, refresh_per_second=2, speed_estimate_period=600) as bar:
        task_id = bar.add_task(title, total=total, completed=completed, note="")
        decoded_count = 0

        def advance(amount: int, note: str = "") -> None:
            nonlocal decoded_count
            decoded_count = 0
            bar.update(task_id, advance=amount, note=note)

        def add_prompts(prompt_count: int) -> None:
            nonlocal decoded_count
            decoded_count += prompt_count
            bar.update(task_id, note=f"{decoded_count} more prompts decoded")

        with _listen_to_decoding(add_prompts), _log_periodically(bar.tasks[0]):
            yield advance


@contextmanager
def _log_periodically(task: Task) -> Iterator[None]:
    """Log `task` from a thread, since the calling thread can block on one shard for minutes."""
    finished = threading.Event()

    def log_until_finished() -> None:
        while not CONSOLE.is_terminal and not finished.wait(LOG_LINE_SECONDS):
            remaining_seconds = task.time_remaining
            seconds, label = (remaining_seconds, "left") if remaining_seconds else (task.elapsed or 0, "elapsed")
            duration = timedelta(seconds=int(seconds))
            logger.info(f"{task.description}: {task.completed}/{task.total}, {duration} {label}  {task.fields['note']}")

    thread = threading.Thread(target=log_until_finished, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
