"""Command-line options that select a task and configure how a file is read."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from eco_dist.errors import UserError

if TYPE_CHECKING:
    from eco_dist.tasks import Task

type Command = Callable[..., None]
type TaskFactory = Callable[[str], Task]  # takes the name to use without --task

DEFAULT_TASK = "pair"


def _build_mapping_option(flag: str, metavar: str, help_text: str) -> Callable[[Command], Command]:
    """Return a repeatable KEY=VALUE option, passed as a dict under the plural of `flag`."""

    def parse_pairs(_context: click.Context, _parameter: click.Parameter, entries: tuple[str, ...]) -> dict[str, str]:
        pairs = [entry.partition("=") for entry in entries]
        if not all(key and value for key, _, value in pairs):
            raise click.BadParameter(f"expected {metavar}")
        return {key: value for key, _, value in pairs}

    return click.option(f"--{flag}", f"{flag}s", metavar=metavar, multiple=True, callback=parse_pairs, help=help_text)


_READER_OPTIONS = {
    "format": click.option(
        "--format", metavar="NAME", help="Such as csv, jsonl, conll or text. Default: by the file's suffix."
    ),
    "columns": _build_mapping_option("column", "FIELD=COLUMN", "Read a field from a column, as in text=Body."),
    "encoding": click.option("--encoding", metavar="NAME", default="utf-8", help="Such as cp1252. Default: UTF-8."),
    "sheet": click.option("--sheet", metavar="NAME", help="The sheet of a workbook."),
    "spellings": _build_mapping_option(
        "spelling", "VALUE=POLARITY", 'Map a polarity, as in good=positive, or 0=none for "not mentioned".'
    ),
    "skip_bad_lines": click.option(
        "--skip-bad-lines", is_flag=True, help="Skip and count the lines that cannot be parsed."
    ),
    "allow_missing_terms": click.option(
        "--allow-missing-terms", is_flag=True, help="Accept a file in which many terms do not occur in their text."
    ),
    "blank_labels": click.option(
        "--blank-labels",
        type=click.Choice(["ask", "none", "skip"]),
        default="ask",
        help="What a blank label means: no aspects (none), or not labelled (skip).",
    ),
}


def add_reader_options(command: Command, names: tuple[str, ...] = tuple(_READER_OPTIONS)) -> Command:
    """Add the options in `names`, and pass `command` their values as `reader_config`."""

    @functools.wraps(command)
    def call_with_reader_config(*arguments: Any, **values: Any) -> None:
        from pydantic import ValidationError

        from eco_dist.config import ReaderConfig

        try:
            reader_config = ReaderConfig(**{name: values.pop(name) for name in names})
        except ValidationError as error:
            first_error = error.errors()[0]
            raise UserError(f"--{first_error['loc'][0]}: {first_error['msg'].removeprefix('Value error, ')}") from None
        command(*arguments, reader_config=reader_config, **values)

    decorated: Command = call_with_reader_config
    for name in reversed(names):
        decorated = _READER_OPTIONS[name](decorated)
    return decorated


def add_unlabelled_reader_options(command: Command) -> Command:
    """Add the reader options that apply to a file without labels."""
    return add_reader_options(command, ("format", "columns", "encoding", "sheet"))


def add_task_options(command: Command) -> Command:
    """Add the task options, and pass `command` a TaskFactory as `create_task`."""

    @click.option(
        "--task",
        "task_name",
        metavar="TASK",
        help="pair (the default), triplet, quad, target, category, translation, or file.py:Class.",
    )
    @click.option("--polarities", metavar="A,B,...", help="A custom scale, from the most negative.")
    @click.option("--categories", metavar="A,B,...", help="The only valid categories. Default: any.")
    @functools.wraps(command)
    def call_with_task_factory(
        task_name: str | None, polarities: str | None, categories: str | None, **values: Any
    ) -> None:
        from eco_dist.tasks import find_task

        polarity_names = polarities.split(",") if polarities else None
        category_names = categories.split(",") if categories else None

        def create_task(default_name: str) -> "Task":
            return find_task(task_name or default_name, polarity_names, category_names)

        command(create_task=create_task, **values)

    return call_with_task_factory
