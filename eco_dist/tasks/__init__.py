"""Tasks: the prompt, the text form of labels, grading and metrics. Importing this package imports no torch."""

from eco_dist.tasks.base import Task
from eco_dist.tasks.registry import TASKS, find_task
from eco_dist.tasks.tuples import TupleTask

__all__ = ["TASKS", "Task", "TupleTask", "find_task"]
