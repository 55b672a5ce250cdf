"""The line formats of the public corpora: `text####labels` (tagged, ASTE, DMASTE, ASQP, M-ABSA) and ACOS."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from eco_dist.config import ReaderConfig
from eco_dist.data.formats.literals import parse_literal
from eco_dist.data.formats.record import IMPLICIT_TERM, Record, iter_lines
from eco_dist.data.formats.token_tags import decode_tags

_SEPARATOR = "####"
_TAGGED_WORD = re.compile(r"(.*?)=(O|T-\w+)(?!\w)", re.IGNORECASE)
_ENDS_WITH_TAG = re.compile(r"=(O|T-\w+)\W*(?<!\])$", re.IGNORECASE)
_DOMAIN_SUFFIX = re.compile(r"(.*####\s*\[.*\])\s*####([^=\[\]#]*)")
_ACOS_QUAD = re.compile(r"(-1|\d+),(-1|\d+) +(\S+) +([012]) +(-1|\d+),(-1|\d+)")
_ACOS_POLARITIES = ("negative", "neutral", "positive")
_ASQP_FIELDS = ("aspect", "category", "polarity", "opinion")  # M-ABSA has the first three

INLINE_SIGNATURE = re.compile(r".####[ \t]*(\[\s*[\[(\]]|\S*=(O|T-\w+)(?!\w))", re.IGNORECASE)
ACOS_SIGNATURE = re.compile(rf"\t *{_ACOS_QUAD.pattern}")


def read_inline_labels(path: Path, reader_config: ReaderConfig) -> Iterator[Record]:
    """Yield a record for each `text####labels` line."""
    return _parse_lines(path, reader_config, _parse_inline_line)


def read_acos(path: Path, reader_config: ReaderConfig) -> Iterator[Record]:
    """Yield a record for each line of a text and its tab-separated quads."""
    return _parse_lines(path, reader_config, _parse_acos_line)


def _parse_lines(
    path: Path, reader_config: ReaderConfig, parse_line: Callable[[str], dict[str, Any]]
) -> Iterator[Record]:
    for line_number, line in enumerate(iter_lines(path, reader_config), 1):
        if line := line.lstrip("\ufeff").strip():  # concatenated files have a byte-order mark each
            try:
                yield Record(f"{path}:{line_number}", parse_line(line))
            except ValueError as error:
                yield Record(f"{path}:{line_number}", {}, str(error))


def _parse_inline_line(line: str) -> dict[str, Any]:
    other_cells = {}
    if line.count(_SEPARATOR) > 1 and (match := _DOMAIN_SUFFIX.fullmatch(line)):
        line, other_cells = match[1], {"domain": match[2].strip()}
    text, _, annotation = line.rpartition(_SEPARATOR)
    if not (text and annotation.lstrip().startswith("[")) or _ENDS_WITH_TAG.search(annotation):
        return {"text": text.strip(), "labels": _parse_tagged_words(text, annotation)}
    words = text.split()
    return {
        "text": text.strip(),
        "labels": [_parse_tuple(item, words) for item in parse_literal(annotation)],
    } | other_cells


def _parse_tuple(item: Any, words: list[str]) -> dict[str, Any]:
    match item:
        case [[*aspect_indices], [*opinion_indices], str(polarity)]:
            aspect, opinion = (_select_term(words, indices) for indices in (aspect_indices, opinion_indices))
            return {"aspect": aspect, "opinion": opinion, "polarity": polarity}
        case [str(), str(), str()] | [str(), str(), str(), str()]:
            values = (None if value == IMPLICIT_TERM else value for value in item)
            return dict(zip(_ASQP_FIELDS, values, strict=False))
    raise ValueError("a label should be ([1, 2], [4], 'POS'), or ['aspect', 'category', 'polarity', 'opinion']")


def _select_term(words: list[str], indices: Sequence[Any]) -> str:
    """Return the words at `indices`. Two indices are the first and last word, and -1 is an implicit term."""
    match indices:
        case [] | [-1] | [-1, -1]:
            return IMPLICIT_TERM
        case [int(first), int(last)]:
            if first > last:
                raise ValueError(f"the span from word {first} to word {last} ends before it starts")
            return _join_words(words, range(first, last + 1))
    return _join_words(words, indices)


def _join_words(words: list[str], indices: Iterable[Any]) -> str:
    selected_words = []
    for index in indices:
        if not isinstance(index, int) or not 0 <= index < len(words):
            raise ValueError(f"a label points at word {index}, but the text has words 0 to {len(words) - 1}")
        selected_words.append(words[index])
    return " ".join(selected_words)


def _parse_tagged_words(text: str, annotation: str) -> list[dict[str, str]]:
    tagged_words: list[tuple[str, str]] = []
    for token in annotation.split():
        matches = _TAGGED_WORD.findall(token)  # more than one if a space is missing
        if any(character.isalnum() for character in _TAGGED_WORD.sub("", token)) and text:
            raise ValueError(f"'{token}' should end in =O, =T-POS, =T-NEG or =T-NEU")
        tagged_words += [(word, tag.upper()) for word, tag in matches] or [(token, "O")]
    if not text or not tagged_words:
        raise ValueError("expected `text####word=O word=T-POS ...` or `text####[...]`")
    words, tags = zip(*tagged_words, strict=True)
    return [
        {"aspect": _restore_spacing(words[start:end], text), "polarity": name} for start, end, name in decode_tags(tags)
    ]


def _restore_spacing(words: Sequence[str], text: str) -> str:
    """Join `words` as `text` does (`chef's`, not `chef 's`), so that a model can copy the term."""
    term = " ".join(words)
    if term in text:
        return term
    match = re.search(r"\s*".join(map(re.escape, words)), text)
    return match[0] if match else term


def _parse_acos_line(line: str) -> dict[str, Any]:
    text, *quads = (cell.strip() for cell in line.split("\t"))
    words, labels = text.split(), []
    for quad in filter(None, quads) if quads else [""]:
        if not (match := _ACOS_QUAD.fullmatch(quad)):
            raise ValueError("expected the text, then quads like `1,2 FOOD#QUALITY 2 4,5`, with tabs between them")
        aspect, opinion = (
            _join_words(words, range(int(match[group]), int(match[group + 1]))) or None for group in (1, 5)
        )
        polarity = _ACOS_POLARITIES[int(match[4])]
        labels.append({"aspect": aspect, "opinion": opinion, "category": match[3], "polarity": polarity})
    return {"text": text, "labels": labels}
