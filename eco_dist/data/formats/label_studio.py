"""The envelope of Label Studio's JSON export. Its spans and relations are interpreted by `data/spans.py`."""

from typing import Any


def is_task(cells: dict[str, Any]) -> bool:
    """Return whether `cells` is one task of an export."""
    return isinstance(cells.get("data"), dict) and isinstance(cells.get("annotations"), list)


def flatten_task(cells: dict[str, Any]) -> dict[str, Any]:
    """Return the task's data columns, with its completed annotations under `labels`."""
    completed = [entry for entry in cells["annotations"] if isinstance(entry, dict) and not entry.get("was_cancelled")]
    selected = [entry for entry in completed if entry.get("ground_truth")] or completed
    labels = {"annotations": [entry.get("result") for entry in selected]} if selected else None
    return cells["data"] | {"labels": labels}


def has_annotations(value: Any) -> bool:
    """Return whether `value` is the `labels` cell of `flatten_task`."""
    return isinstance(value, dict) and bool(value.get("annotations"))


def has_spanless_results(value: dict[str, Any]) -> bool:
    """Return whether an annotation in `value`, the `labels` cell of `flatten_task`, describes the whole text."""
    results = (result for results in value["annotations"] for result in results)
    return any("value" in result and "start" not in result["value"] for result in results)


def split_annotations(value: dict[str, Any]) -> list[tuple[list[Any], list[Any]]]:
    """Return the spans and the relations of each annotation. Choices about the whole text are ignored."""
    try:
        return [
            (
                [
                    result["value"] | {"id": result.get("id")}
                    for result in results
                    if "start" in result.get("value", {})
                ],
                [result | {"type": None} for result in results if result.get("type") == "relation"],
            )
            for results in value["annotations"]
        ]
    except (TypeError, AttributeError):
        raise ValueError("the annotation does not have the structure of a Label Studio export for text") from None
