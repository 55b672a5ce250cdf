"""Parsing a JSON or Python literal in a cell. No code is executed."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def parse_literal(text: str) -> Any:
    """Return the value that `text` spells. Raise ValueError if it is not a literal."""
    value = _parse_json_or_python(text)
    if error := find_lone_surrogate(value, text):
        raise ValueError(error)
    return value


def find_lone_surrogate(value: Any, source: str) -> str | None:
    """Return an error message if an escape in `source` gave `value` a lone surrogate, which UTF-8 cannot encode."""
    if "\\" in source and _SURROGATE.search(source):
        try:
            json.dumps(value, ensure_ascii=False, default=str, skipkeys=True).encode()
        except UnicodeEncodeError:
            return "the line holds half of a surrogate pair, as when an emoji is cut in two"
    return None


def _parse_json_or_python(text: str) -> Any:
    has_plain_quotes = '"' not in text and "\\" not in text  # then JSON's parser, which is far faster, reads Python too
    with suppress(ValueError, RecursionError):
        return json.loads(text.replace("'", '"') if has_plain_quotes else text)
    try:
        with warnings.catch_warnings(action="ignore"):  # of backslashes in a term
            return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise ValueError(f"the labels are not a valid JSON or Python list; check the quotes in {text[:200]}") from None
