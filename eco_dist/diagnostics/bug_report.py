"""A block to paste into a bug report, without credentials, the home directory or the host name."""

import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from eco_dist.diagnostics.results import CheckResult
from eco_dist.utils.environment_variables import SECRET_VALUE, is_secret

LOG_LINE_COUNT = 40  # from the end of each failed check's log
_REPORTED_PREFIXES = ("CUDA_", "NCCL_", "GLOO_", "PYTORCH_", "TORCH_", "TRITON_", "VLLM_", "DS_", "SLURM_MEM_")
_TERMINAL_COLOR = re.compile(r"\x1b\[[0-9;]*m")


def format_bug_report(results: Sequence[CheckResult], variables: Mapping[str, str]) -> str:
    """Return a Markdown code block with `results`, the relevant environment `variables` and the failures' logs."""
    lines = [result.format_line() for result in results]
    lines += [f"{name}={value}" for name, value in sorted(variables.items()) if name.startswith(_REPORTED_PREFIXES)]
    for result in results:
        if log_lines := result.log.strip().splitlines()[-LOG_LINE_COUNT:]:
            lines += ["", f"End of the log of {result.name}:", *log_lines]
    text = redact_secrets(_TERMINAL_COLOR.sub("", "\n".join(lines)), variables)
    if (home := str(Path.home())) != "/":
        text = re.sub(rf"(?<![\w.-]){re.escape(home)}(?![\w.-])", "~", text)
    text = re.sub(rf"(?<![\w.-]){re.escape(socket.gethostname())}(?![\w-])", "<host>", text)
    return f"````text\n{text}\n````"


def redact_secrets(text: str, variables: Mapping[str, str]) -> str:
    """Return `text` without the values of the credentials among `variables`, or anything shaped like a token."""
    for value in sorted((value for name, value in variables.items() if is_secret(name, value)), key=len, reverse=True):
        text = text.replace(value, "<redacted>")
    return SECRET_VALUE.sub("<redacted>", text)
