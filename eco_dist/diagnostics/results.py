"""The result of a check, and its line in the output."""

from dataclasses import dataclass
from typing import Literal, Self


@dataclass(frozen=True)
class CheckResult:
    """One line of the output of `eco doctor`."""

    status: Literal["ok", "FAILED", "skipped"]
    name: str
    detail: str  # what was measured, the cause of the failure, or the reason for skipping
    log: str = ""  # the output of a failed check's processes

    @classmethod
    def from_outcome(cls, passed: bool, name: str, detail: str) -> Self:
        """Return a result whose status is `ok` if `passed`, and `FAILED` otherwise."""
        return cls("ok" if passed else "FAILED", name, detail)

    @property
    def failed(self) -> bool:
        return self.status == "FAILED"

    def format_line(self) -> str:
        """Return the status, name and detail in columns, on one line."""
        return f"{self.status:<9}{self.name:<24}{' '.join(self.detail.split())}"
