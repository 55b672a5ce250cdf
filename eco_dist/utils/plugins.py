"""Loading of a user's class or function, specified as `file.py:name`."""

import hashlib
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from eco_dist.errors import UserError, format_suggestion
from eco_dist.utils.files import read_text


def split_plugin_name(name: str) -> tuple[Path, str] | None:
    """Split `file.py:member` into its path and member name. Return None for a built-in `name`."""
    path, _, member = name.rpartition(":")
    return (Path(path), member) if path.endswith(".py") else None


@dataclass(frozen=True)
class Plugin:
    """A user's class or function. It holds the source code, so a worker on another node does not need the file."""

    path: str
    member: str  # the name of the class or function
    source: str
    key: str = "task"  # the job key that names the plug-in, for error messages

    @classmethod
    def read(cls, path: Path, member: str, key: str = "task") -> Self:
        """Read the source file at `path` without executing it."""
        if not path.is_file():
            raise UserError(f"{key}: there is no file {path}")
        return cls(str(path), member, read_text(path), key)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()[:16]

    def create_instance(self) -> Any:
        """Execute the source, and return an instance of the class `member`."""
        plugin_class = self.load_member("class", lambda member: isinstance(member, type))
        plugin_class.name = self.member
        plugin_class.plugin = self
        with self.wrap_user_errors():
            return plugin_class()

    def load_member(self, kind: str, is_of_kind: Callable[[Any], bool]) -> Any:
        """Execute the source, and return `member` if it satisfies `is_of_kind`. `kind` names that type in errors."""
        module = ModuleType(f"eco_plugin_{self.digest}")
        sys.modules[module.__name__] = module  # where dataclasses and pickle look for it
        with self.wrap_user_errors():
            exec(compile(self.source, self.path, "exec"), vars(module))
        members = {
            name: value
            for name, value in vars(module).items()
            if is_of_kind(value) and value.__module__ == module.__name__
        }
        if self.member not in members:
            hint = f"; {format_suggestion(self.member, members)}" if members else ""
            raise UserError(f"{self.key}: {self.path} defines no {kind} {self.member}{hint}")
        return members[self.member]

    @contextmanager
    def wrap_user_errors(self, passthrough_type: type[Exception] = UserError) -> Iterator[None]:
        """Convert each exception in the block, except one of type `but`, to a UserError with the plug-in's line."""
        try:
            yield
        except (UserError, passthrough_type):
            raise
        except Exception as error:
            line_numbers = [
                frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self.path
            ]
            if isinstance(error, SyntaxError) and error.filename == self.path:
                line_numbers.append(error.lineno)
            location = f"{self.path}:{line_numbers[-1]}" if line_numbers else self.path
            raise UserError(f"{self.key}: {location}: {type(error).__name__}: {error}") from None
