"""Usage: kill_harness.py JOB_JSON TARGET STAGE...

Runs the job, and sends SIGKILL to TARGET (`driver`, or an actor class name) once in each STAGE.
"""

import json
import sys
from pathlib import Path

import psutil

import eco_dist
from eco_dist.runs.events import EventLog

# By stage: the name and the fields of the event that triggers the kill.
KILL_EVENTS = {
    "warmup": ("step", {"stage": "warmup", "step": 2}),
    "generate": ("shard", {"round": "round-1"}),
    "train": ("step", {"stage": "train", "step": 4}),
    "evaluate": ("begin", {"stage": "evaluate"}),
}


def find_live_processes(target):
    driver = psutil.Process()
    if target == "driver":
        return [driver]
    actors = [child for child in driver.children(recursive=True) if child.name().startswith(f"ray::{target}")]
    return [actor for actor in actors if actor.status() != psutil.STATUS_ZOMBIE]


def main(job, target, *stages):
    original_append = EventLog.append

    def append_and_kill(self, event, **fields):
        original_append(self, event, **fields)
        for stage in stages:
            expected_event, expected_fields = KILL_EVENTS[stage]
            marker_path = Path(job["output"], f".killed-in-{stage}")
            if event != expected_event or not expected_fields.items() <= fields.items() or marker_path.exists():
                continue
            # There may be none: an engine that was killed during training is restarted only when it is next needed.
            if processes := find_live_processes(target):
                marker_path.touch()
                processes[-1].kill()

    EventLog.append = append_and_kill
    eco_dist.run(job)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), *sys.argv[2:])
