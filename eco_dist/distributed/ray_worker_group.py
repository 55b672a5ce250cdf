"""The WorkerGroup of Ray actors, and the translation of Ray's errors and timeouts."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Concatenate

import ray

from eco_dist.errors import PEER_TO_PEER_HINT, RunError, UserError, WorkerFailed
from eco_dist.utils.files import is_disk_full

_CALL_TIMEOUT_MESSAGE = (
    "a worker did not respond within cluster.timeout_minutes; a collective may have hung. "
    f"The last checkpoint is kept. {PEER_TO_PEER_HINT}"
)


class RayWorkerGroup[W]:
    """A WorkerGroup of `actors` on `node_count` nodes. A call fails if no result arrives for `timeout_seconds`."""

    def __init__(self, actors: list[Any], timeout_seconds: float, node_count: int) -> None:
        self.actors = actors
        self.timeout_seconds = timeout_seconds
        self.node_count = node_count

    def execute_all[**P, R](self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        futures = [actor.execute_method.remote(method.__name__, *args, **kwargs) for actor in self.actors]
        return get_results(futures, self.timeout_seconds)

    def map_unordered[T, R](self, method: Callable[[W, T], R], items: Iterable[T]) -> Iterator[R]:
        idle_actors = list(self.actors)
        actor_by_future: dict[Any, Any] = {}
        for item in items:
            if idle_actors:
                ready_futures, _ = ray.wait(list(actor_by_future), timeout=0)
            else:
                ready_futures = [_wait_for_any(list(actor_by_future), self.timeout_seconds)]
            idle_actors += [actor_by_future.pop(future) for future in ready_futures]
            # Submit before yielding, so that no actor is idle while the caller processes a result.
            actor = idle_actors.pop(0)
            actor_by_future[actor.execute_method.remote(method.__name__, item)] = actor
            yield from get_results(ready_futures)
        while actor_by_future:
            future = _wait_for_any(list(actor_by_future), self.timeout_seconds)
            del actor_by_future[future]
            yield from get_results([future])


def get_results(
    futures: list[Any], timeout_seconds: float | None = None, timeout_message: str = _CALL_TIMEOUT_MESSAGE
) -> list[Any]:
    """Return the results of Ray's `futures` in order. Raise at the first failure, as peers may block in a collective.

    Raises:
        RunError: With `timeout_message`, if no future completes for `timeout_seconds`; or if a node is out of memory.
        WorkerFailed: If an actor died or raised. A UserError, a RunError or a full disk is re-raised unchanged.
    """
    try:
        pending_futures = list(futures)
        while pending_futures:
            future = _wait_for_any(pending_futures, timeout_seconds, timeout_message)
            pending_futures.remove(future)
            ray.get(future)
        return ray.get(futures)
    except ray.exceptions.OutOfMemoryError as error:
        raise RunError(f"a node ran out of memory; set cluster.host_memory_gb to its free memory. {error}") from None
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        if isinstance(cause, UserError | RunError) or is_disk_full(cause):
            raise cause from None  # type: ignore[misc]
        raise WorkerFailed(f"a worker failed: {error}") from None


def _wait_for_any(
    futures: list[Any], timeout_seconds: float | None, timeout_message: str = _CALL_TIMEOUT_MESSAGE
) -> Any:
    ready_futures, _ = ray.wait(futures, timeout=timeout_seconds)
    if not ready_futures:
        raise RunError(timeout_message)
    return ready_futures[0]
