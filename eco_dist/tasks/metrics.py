"""Conversion of a task's metrics to values that JSON can hold."""

from typing import Any

from pydantic_core import to_jsonable_python

from eco_dist.utils.files import encode_array


def convert_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Return the result of a task's `measure` with its NumPy or torch scalars and arrays as built-in types."""
    return to_jsonable_python(metrics, fallback=encode_array)
