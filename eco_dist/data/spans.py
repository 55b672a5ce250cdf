"""Converting character spans and their relations to labels, as doccano, Label Studio and similar tools export them."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from eco_dist.data.columns import match_columns, normalize_column_name
from eco_dist.data.formats.record import IMPLICIT_TERM
from eco_dist.tasks.terms import is_whole_words

IsPolarity = Callable[[str], bool]

# Normalized keys of a span object or a relation object.
_START_KEYS = ("start", "startoffset", "startchar", "begin", "from")
_END_KEYS = ("end", "endoffset", "endchar", "to")
_TAG_KEYS = ("label", "labels", "type", "tag", "choices", "taxonomy", "category", "polarity", "sentiment")
_ROLE_TAGS = {"asp": "aspect", "opi": "opinion", "opn": "opinion", "op": "opinion"}
_TAG_SEPARATOR = re.compile(r"\s*[-_#:|/,;+.]\s*|\s+")
_TAG_IN_BRACKETS = re.compile(r"(.+?)\s*[(\[]([^()\[\]]+)[)\]]")  # `DRINKS (positive)`
_QUALIFIERS = ("very", "not", "non", "slightly", "somewhat", "strongly")


class _Span(NamedTuple):
    start: int
    term: str
    tags: list[str]


def is_span(item: Any) -> bool:
    """Return whether `item` is `[start, end, tag, ...]`, or an object with offsets or a term under `text`."""
    if isinstance(item, dict):
        fields = _normalize_keys(item)
        return "text" in fields or None not in (_get_first(fields, _START_KEYS), _get_first(fields, _END_KEYS))
    return isinstance(item, list | tuple) and len(item) > 2 and type(item[0]) is int and type(item[1]) is int


def convert_spans(
    items: Sequence[Any], relations: Sequence[Any], text: str, is_polarity: IsPolarity
) -> list[dict[str, Any]]:
    """Return one label for each relation and for each span without one, in text order.

    Items with the same `id` are one span. Raise ValueError if a span or a relation is invalid.
    """
    spans: dict[Any, _Span] = {}
    for index, item in enumerate(items):
        span_id, span = _parse_span(item, text)
        first_span = spans.setdefault((index,) if span_id is None else str(span_id), span._replace(tags=[]))
        if first_span.start != span.start:
            raise ValueError(f"the spans '{first_span.term}' and '{span.term}' have the same id, {span_id}")
        first_span.tags.extend(span.tags)
    ordered_spans = sorted(spans.items(), key=lambda entry: entry[1].start)
    fields_by_id = {span_id: _interpret_span(span, is_polarity) for span_id, span in ordered_spans}

    links_by_id: dict[Any, list[tuple[str, list[str]]]] = {span_id: [] for span_id in spans}
    for relation in relations:
        fields = _normalize_keys(relation) if isinstance(relation, dict) else {}
        source_id, target_id = str(fields.get("fromid")), str(fields.get("toid"))
        if source_id not in spans or target_id not in spans:
            raise ValueError("a relation needs from_id and to_id, each the id of a span")
        links_by_id[source_id].append((target_id, _collect_tags(fields)))
        links_by_id[target_id].append((source_id, _collect_tags(fields)))

    labels = []
    for span_id, fields in fields_by_id.items():
        if not links_by_id[span_id]:
            labels.append({"aspect": IMPLICIT_TERM, "opinion": IMPLICIT_TERM} | fields)
        for other_id, tags in links_by_id[span_id]:
            other_fields = fields_by_id[other_id]
            if ("aspect" in fields) == ("aspect" in other_fields):
                raise ValueError(
                    f"a relation joins two aspects or two opinions at '{spans[span_id].term}'; "
                    "label exactly one of its spans as Opinion"
                )
            if "aspect" in fields:
                labels.append(_merge_relation(fields, other_fields, _interpret_tags(tags, is_polarity)))
    return labels


def _merge_relation(aspect: dict[str, str], opinion: dict[str, str], relation: dict[str, str]) -> dict[str, str]:
    """Return one label. The relation's polarity takes precedence, but a type such as `describes` does not."""
    label = relation | opinion | aspect
    if "polarity" in relation:
        label["polarity"] = relation["polarity"]
    return label


def _parse_span(item: Any, text: str) -> tuple[Any, _Span]:
    if not is_span(item):
        raise ValueError("the labels mix character spans with other values")
    if isinstance(item, dict):
        fields = _normalize_keys(item)
    else:
        fields = {"start": item[0], "end": item[1], "labels": list(item[2:])}
    start, end, term = _get_first(fields, _START_KEYS), _get_first(fields, _END_KEYS), fields.get("text")
    if not isinstance(term, str):
        if not (type(start) is type(end) is int and 0 <= start < end <= len(text)):
            raise ValueError(f"the offsets {start!r} to {end!r} are not a span of the text's {len(text)} characters")
        term = text[start:end]
        if not is_whole_words(text, start, end):
            raise ValueError(
                f"the offsets {start} to {end} select '{term}', which splits a word; "
                "offsets count characters from 0, and the end is exclusive"
            )
    return fields.get("id"), _Span(start if type(start) is int else 0, term, _collect_tags(fields))


def _normalize_keys(item: dict[Any, Any]) -> dict[str, Any]:
    return {normalize_column_name(str(key)): value for key, value in item.items()}


def _get_first(fields: dict[str, Any], keys: Iterable[str]) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def _collect_tags(fields: dict[str, Any]) -> list[str]:
    """Return the object's tags. A nested list is a path in a taxonomy."""
    values = [fields.get(key) for key in _TAG_KEYS]
    tags = [tag for value in values for tag in (value if isinstance(value, list) else [value]) if tag not in (None, "")]
    return ["#".join(map(str, tag)) if isinstance(tag, list) else str(tag) for tag in tags]


def _interpret_span(span: _Span, is_polarity: IsPolarity) -> dict[str, str]:
    tags = [part for tag in span.tags for part in _split_tag(tag, is_polarity)]
    roles = [_find_role(tag) for tag in tags]
    other_tags = [tag for tag, role in zip(tags, roles, strict=True) if not role]
    return {"opinion" if "opinion" in roles else "aspect": span.term} | _interpret_tags(other_tags, is_polarity)


def _find_role(tag: str) -> str | None:
    roles = (role for role in ("opinion", "aspect") if match_columns(role, [tag], {}))
    return next(roles, _ROLE_TAGS.get(tag.lower()))


def _interpret_tags(tags: list[str], is_polarity: IsPolarity) -> dict[str, str]:
    parts = [part for tag in tags for part in _split_tag(tag, is_polarity)]
    fields = {"polarity" if is_polarity(part) else "category": part for part in parts}
    if len(fields) < len({normalize_column_name(part) for part in parts}):
        raise ValueError(f"a span has more than one polarity or category: {', '.join(tags)}")
    return fields


def _split_tag(tag: str, is_polarity: IsPolarity) -> Iterator[str]:
    """Yield both parts of a tag that joins a polarity to another name, as `DRINKS-POSITIVE` does, or else the tag."""
    if not is_polarity(tag):
        splits = [(tag[: separator.start()], tag[separator.end() :]) for separator in _TAG_SEPARATOR.finditer(tag)]
        if match := _TAG_IN_BRACKETS.fullmatch(tag):
            splits.insert(0, (match[1], match[2]))
        for left, right in splits:
            is_qualifier = _TAG_SEPARATOR.split(left)[-1].lower() in _QUALIFIERS
            if left and right and not is_qualifier and is_polarity(left) != is_polarity(right):
                yield from (left, right)
                return
    yield tag
