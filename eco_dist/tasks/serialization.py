"""The text form of a list of tuples: `battery life | positive; screen | negative`.

A backslash escapes a separator, a backslash, or the word `null` where it is not an implicit term.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cache

EMPTY_ANSWER = "none"
IMPLICIT_TERM = "null"

_RESERVED_CHARACTER = re.compile(r"[|;\\]")
_ESCAPE_SEQUENCE = re.compile(r"\\(.)")


def serialize_field(value: str | None, has_implicit: bool) -> str:
    """Return `value` escaped, or IMPLICIT_TERM for None. With `has_implicit`, that word itself is escaped too."""
    if value is None:
        return IMPLICIT_TERM
    if has_implicit and value.lower() == IMPLICIT_TERM:
        return f"\\{value}"
    return _RESERVED_CHARACTER.sub(r"\\\g<0>", value)


def serialize_tuples(tuples: Iterable[Iterable[str | None]], has_implicit: bool) -> str:
    """Return the text form of `tuples`, or EMPTY_ANSWER if there are none."""
    texts = (" | ".join(serialize_field(value, has_implicit) for value in values) for values in tuples)
    return "; ".join(texts) or EMPTY_ANSWER


def parse_tuples(answer: str, field_count: int, has_implicit: bool) -> list[Sequence[str | None]] | None:
    """Return the tuples of `field_count` unstripped fields in `answer`, or None unless all of it is well formed."""
    answer = answer.strip()
    if answer.casefold() == EMPTY_ANSWER:
        return []
    tuples: list[Sequence[str | None]] = []
    position = 0
    while position < len(answer) or not tuples:
        if not (match := _compile_tuple_pattern(field_count, has_implicit).match(answer, position)):
            return None
        tuples.append([_parse_field(text, has_implicit) for text in match.groups()])
        position = match.end()
    return tuples


def _parse_field(text: str, has_implicit: bool) -> str | None:
    return None if has_implicit and text.strip().lower() == IMPLICIT_TERM else _ESCAPE_SEQUENCE.sub(r"\1", text)


@cache
def _compile_tuple_pattern(field_count: int, has_implicit: bool) -> re.Pattern[str]:
    escapable = rf"[|;\\]|(?i:{IMPLICIT_TERM})" if has_implicit else r"[|;\\]"
    field_pattern = rf"((?:[^|;\\]|\\(?:{escapable}))+)"
    return re.compile(r"\|".join([field_pattern] * field_count) + r"(?:;|\Z)")
