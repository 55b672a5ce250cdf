"""Exceptions that are reported as a message, without a traceback."""

import difflib
from collections.abc import Iterable

PEER_TO_PEER_HINT = (
    "On PCIe GPUs the usual cause is faulty peer-to-peer access: set cluster.environment.NCCL_P2P_DISABLE=1. "
    "`eco doctor` tests an all-reduce"
)


class UserError(Exception):
    """The job, the data or the command is invalid. The message names the file, line or key."""


class RunError(Exception):
    """A valid job could not finish. Its run directory can be resumed."""


class TrainingOutOfMemory(RunError):
    """A rank ran out of memory. The pipeline retries with smaller micro-batches."""


class DecodingOutOfMemory(TrainingOutOfMemory):
    """A worker ran out of memory while decoding. The pipeline retries with a smaller KV cache."""


class WorkerFailed(RunError):
    """An actor died or raised. All actors are restarted from the run directory."""


class Stopped(RunError):
    """The run received a stop request, and saved its state before it exited."""

    EXIT_CODE = 75  # EX_TEMPFAIL in sysexits.h


def format_suggestion(word: str, valid_words: Iterable[str]) -> str:
    """Return a hint for the invalid `word`: the closest of `valid_words`, or all of them if none is close."""
    choices = list(valid_words)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else f"choose from {', '.join(choices)}"
