"""Mapping a file's column names to roles: `data.columns` first, then the role's own name, then its aliases."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

# Each string is one priority level. Two columns at the highest matching level are ambiguous.
_ALIASES = {
    "text": (
        "review reviews reviewtext reviewbody sentence sentences rawtext texts customerreview",
        "comment comments feedback content body message tweet sourcetext",
    ),
    "labels": ("aspectterms tuples triplets quads quadruples annotations", "label aspects opinions entities spans"),
    "aspect": ("aspectterm aspects aspectterms", "term target span opiniontarget"),
    "opinion": ("opinionterm opinionterms opinionword opinionwords opinions",),
    "category": ("aspectcategory categories aspectcategories", "topic"),
    "polarity": ("sentiment sentimentpolarity aspectsentiment aspectpolarity polarities", "label"),
    "target": ("translation targettext tgt reference", "output"),
    "id": ("reviewid sentenceid textid",),
}
# These name the text only in a translation table: the source of a review is often a website.
_SOURCE_ALIASES = "source src input original"
_KNOWN_NAMES = {*_ALIASES, *_SOURCE_ALIASES.split(), *" ".join(map(" ".join, _ALIASES.values())).split()}


@lru_cache(maxsize=4096)
def normalize_column_name(name: str) -> str:
    """Return one key for `Review Text`, `review_text` and `reviewText`."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name


def is_known_column(name: str, mapping: Mapping[str, str]) -> bool:
    """Return whether `name` is a role, an alias, or a value of `mapping` (`data.columns`)."""
    key = normalize_column_name(name)
    return key in _KNOWN_NAMES or key in map(normalize_column_name, mapping.values())


def match_columns(role: str, names: Iterable[str], mapping: Mapping[str, str]) -> list[str]:
    """Return the `names` at the highest priority level for `role`.

    An entry of `mapping` applies only where its column exists, because one job may read files with different layouts.
    """
    reserved = {normalize_column_name(name) for other, name in mapping.items() if other not in (role, "id")}
    available = [name for name in names if normalize_column_name(name) not in reserved]
    aliases = () if role in mapping else _ALIASES.get(role, ())
    if role == "text" and aliases and _is_translation_table(available, mapping):
        aliases = (*aliases, _SOURCE_ALIASES)
    for level in (normalize_column_name(mapping.get(role, role)), normalize_column_name(role), *aliases):
        if matches := [name for name in available if normalize_column_name(name) in level.split()]:
            return [role] if level == role and role in matches else matches
    return []


def _is_translation_table(names: list[str], mapping: Mapping[str, str]) -> bool:
    has_target = "target" in mapping or match_columns("target", names, mapping)
    return len(names) == 1 or (bool(has_target) and not match_columns("polarity", names, mapping))


def find_column(role: str, names: Iterable[str], mapping: Mapping[str, str]) -> str | None:
    """Return the column for `role`, or None. Raise ValueError if several match."""
    matches = match_columns(role, names, mapping)
    if len(matches) > 1:
        raise ValueError(f"both '{matches[0]}' and '{matches[1]}' could be the {role}; {_format_hint(role)}")
    return matches[0] if matches else None


def require_column(role: str, names: Iterable[str], mapping: Mapping[str, str]) -> str:
    """Return the column for `role`. Raise ValueError unless exactly one matches."""
    if name := find_column(role, names, mapping):
        return name
    raise ValueError(format_missing_column(role, names, mapping))


def format_missing_column(role: str, names: Iterable[str], mapping: Mapping[str, str]) -> str:
    """Return the error message for a file whose columns, `names`, have none for `role`."""
    listed_names = ", ".join(name[:40] for name in list(names)[:20])
    return f'found no "{mapping.get(role, role)}" among the columns ({listed_names}); {_format_hint(role)}'


def _format_hint(role: str) -> str:
    return f"name the column with --column {role}=NAME (data.columns in a job)"
