"""Messages for a job that fails schema validation."""

import re

from pydantic_core import ErrorDetails

from eco_dist.config.schema import Job
from eco_dist.config.section import Section
from eco_dist.errors import format_suggestion


def describe_validation_errors(errors: list[ErrorDetails], origins: dict[str, str]) -> str:
    """Return one message for pydantic's `errors`. `origins` maps dotted keys to locations, and "" to the job's."""
    # A misspelt key also makes the right one "missing": report the cause.
    error = min(errors, key=lambda error: error["type"] != "extra_forbidden")
    key_parts = [str(part) for part in error["loc"][:2]]
    key = ".".join(key_parts)
    if error["type"] == "extra_forbidden":
        problem = f"unknown key; {_suggest_key(key_parts)}"
    elif error["type"] == "missing":
        problem = "this key is required"
    elif error["type"] == "model_type":
        problem = f"should hold keys, such as {key}: {{{next(iter(_list_sections()[key].model_fields))}: ...}}"
    else:
        messages = [other["msg"] for other in errors if other["loc"][:2] == error["loc"][:2]]
        problem = ", or ".join(message.removeprefix("Value error, ").removeprefix("Input ") for message in messages)
        if not isinstance(error["input"], dict) and key != "cluster.environment":  # it may hold a credential
            problem += f" (got {error['input']!r})"
    child_location = next((location for name, location in origins.items() if name.startswith(f"{key}.")), None)
    location = origins.get(key) or child_location or origins.get(key.partition(".")[0]) or origins[""]
    return f"{location}: {key}: {problem}" if key else f"{location}: {problem}"


def _list_sections() -> dict[str, type[Section]]:
    return {
        name: field.annotation
        for name, field in Job.model_fields.items()
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
    }


def _suggest_key(key_parts: list[str]) -> str:
    if re.search("warm.?up", key_parts[-1], re.IGNORECASE) and "epoch" not in key_parts[-1].lower():
        return "for learning-rate warm-up, set train.warmup_ratio to a fraction of the steps"
    for name, section in _list_sections().items():
        if key_parts[-1] in _list_keys(section):
            return f"did you mean '{name}.{key_parts[-1]}'?"
    return format_suggestion(key_parts[-1], _list_keys(_list_sections()[key_parts[0]] if len(key_parts) > 1 else Job))


def _list_keys(section: type[Section]) -> list[str]:
    return [field.alias or name for name, field in section.model_fields.items()]
