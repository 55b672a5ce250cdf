"""Logging to standard error, through the console that also draws the progress bars."""

import logging
from typing import Any

from rich.console import Console, ConsoleRenderable
from rich.logging import RichHandler

CONSOLE = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
ROOT_LOGGER_NAME = "eco_dist"


class _MessageHandler(RichHandler):
    """Prints the message alone. RichHandler's table would wrap long paths in log files."""

    def render(self, *, message_renderable: ConsoleRenderable, **_: Any) -> ConsoleRenderable:
        return message_renderable


_root_logger = logging.getLogger(ROOT_LOGGER_NAME)
_root_logger.addHandler(_MessageHandler(console=CONSOLE))
_root_logger.setLevel(_root_logger.level or logging.INFO)
_root_logger.propagate = False  # Ray and vLLM add root handlers, which would repeat each line


def get_logger(module_name: str) -> logging.Logger:
    """Return the logger of `module_name`, a child of the `eco_dist` logger."""
    return _root_logger.getChild(module_name.removeprefix(f"{ROOT_LOGGER_NAME}."))
