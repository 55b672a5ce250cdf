"""The scheduling policy of a sweep: which pending runs start next, and on which slots of the resource pool."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ResourceRequest:
    name: str
    slot_count: int
    cache_keys: frozenset[str] = frozenset()  # of the artifacts that the run copies if they exist, or else produces


def schedule_requests(
    pending: Sequence[ResourceRequest],
    running: dict[ResourceRequest, list[int]],
    slot_count: int,
    completed_keys: set[str],
) -> dict[ResourceRequest, list[int]]:
    """Return the `pending` requests to start now, each with its slots.

    `running` holds the occupied slots among `slot_count`, and `completed_keys` the cache keys of existing artifacts.
    A request stays pending while another run produces one of its artifacts, and does not block later requests.
    """
    occupied_slots = {slot for slots in running.values() for slot in slots}
    free_slots = [slot for slot in range(slot_count) if slot not in occupied_slots]
    in_progress_keys = {key for request in running for key in request.cache_keys - completed_keys}
    consumer_counts = Counter(key for request in pending for key in request.cache_keys - completed_keys)

    def get_priority(request: ResourceRequest) -> tuple[int, bool]:
        """Rank large requests first, while enough slots are free at once, then those that others will wait for."""
        return request.slot_count, slot_count > 1 and any(consumer_counts[key] > 1 for key in request.cache_keys)

    scheduled = {}
    for request in sorted(pending, key=get_priority, reverse=True):
        if request.slot_count <= len(free_slots) and request.cache_keys.isdisjoint(in_progress_keys):
            scheduled[request] = free_slots[: request.slot_count]
            free_slots = free_slots[request.slot_count :]
            in_progress_keys |= request.cache_keys - completed_keys
    return scheduled
