"""The recovery path for a failed worker: start all workers again and repeat the call."""

from collections.abc import Callable

from eco_dist.errors import RunError, WorkerFailed
from eco_dist.utils.logs import get_logger

logger = get_logger(__name__)


def run_with_restarts[R](attempt: Callable[[], R], max_restarts: int, on_failure: Callable[[], None]) -> R:
    """Return the result of `attempt`, and call it again each time it raises WorkerFailed.

    Args:
        attempt: Starts the workers if none are running, and does the work.
        max_restarts: The value of `cluster.restarts`. One more failure raises RunError.
        on_failure: Called after every failure, including the last. It may shut down workers, or raise to end the loop.
    """
    restart_count = 0
    while True:
        try:
            return attempt()
        except WorkerFailed as error:
            on_failure()
            restart_count += 1
            if restart_count > max_restarts:
                raise RunError(f"{error}\nGave up after {max_restarts} restarts (cluster.restarts)") from None
            logger.warning(f"{error}\nRestarting the workers ({restart_count} of {max_restarts})")
