"""`task.json` and `task.py`: the task of a run or an export, with its label sets."""

from pathlib import Path
from typing import Any

from eco_dist.runs import layout
from eco_dist.runs.migrations import LEGACY_TASK_RECORD
from eco_dist.tasks import Task, TupleTask, find_task
from eco_dist.utils.files import read_json_object, write_json, write_text
from eco_dist.utils.plugins import split_plugin_name

# For a label set, None stands for the task class's own. `learnt` means that the categories were inferred from the data.
_LABEL_DEFAULTS = {"polarities": None, "categories": None, "learnt": False}


def save_task(task: Task, directory: Path) -> None:
    """Write task.json in `directory` and, if `task` is a user's class, a copy of its source file."""
    record: dict[str, Any] = {"name": task.name}
    if task.plugin:
        write_text(directory / layout.TASK_CODE, task.plugin.source)
        record["name"] = f"{layout.TASK_CODE}:{task.name}"
    if isinstance(task, TupleTask):
        task_class = type(task)
        record["polarities"] = None if task.polarities == task_class.polarities else task.polarities
        record["categories"] = None if task.categories == task_class.categories else task.categories
        record["learnt"] = task.has_learned_categories
    write_json(directory / layout.TASK_RECORD, record)


def read_task_record(directory: Path) -> dict[str, Any]:
    """Return the content of task.json in `directory`, with a `name` that `find_task` accepts. Runs no user code."""
    path = directory / layout.TASK_RECORD
    record: dict[str, Any] = _LABEL_DEFAULTS | (read_json_object(path, "name") if path.exists() else LEGACY_TASK_RECORD)
    if split_plugin_name(record["name"]):
        record["name"] = str(directory.absolute() / record["name"])
    return record


def load_task(directory: Path) -> Task:
    """Return the task of the run or export in `directory`. This executes its task.py, if it has one."""
    record = read_task_record(directory)
    task = find_task(record["name"], record["polarities"], None if record["learnt"] else record["categories"])
    return task.with_learned_categories(record["categories"] or ()) if isinstance(task, TupleTask) else task
