"""Token tags (IO, BIO, BIOES, BMES and BILOU), in CoNLL-style files or in lists beside a `tokens` column."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

from eco_dist.config import ReaderConfig
from eco_dist.data.formats.record import Record, iter_lines

_TAG = re.compile(r"O|([BIMESLUT])(?:[-_](.+))?", re.IGNORECASE)
_COMMENT = re.compile(r"# [\w.]+ =( |$)")  # `# sent_id = 1`
_NO_POLARITY = ("-100", "-999", "O", "-", "_")
_TAG_COLUMNS = ("tags", "ner_tags", "bio_tags", "labels")
# Every sampled line ends in a tag, and one tag is O or starts a span, unlike the `T-shirt` of a short review.
SIGNATURE = re.compile(
    r"\A(?=(?s:.*)[ \t](O\b|B-))(\S+([ \t]+\S+){0,2}[ \t]+(O|[BIESLUT]-\S+)([ \t]+\S+)?(\n|\Z)){2,}\Z"
)


class TokenSpan(NamedTuple):
    start: int
    end: int  # exclusive
    name: str  # the tag without its prefix


def decode_tags(tags: Sequence[str]) -> list[TokenSpan]:
    """Return the token spans that `tags` mark. Raise ValueError for a tag of no known scheme."""
    spans: list[TokenSpan] = []
    is_open = False
    for index, tag in enumerate(tags):
        if not (match := _TAG.fullmatch(tag)):
            raise ValueError(f"'{tag}' is not a tag like O, B-POS or I-POS")
        prefix, name = (match[1] or "O").upper(), match[2] or ""
        if prefix in "IMELT" and is_open and name.casefold() in ("", spans[-1].name.casefold()):
            spans[-1] = spans[-1]._replace(end=index + 1)
        elif prefix != "O":
            spans.append(TokenSpan(index, index + 1, name))
        is_open = prefix in "BIMT"
    return spans


def convert_tokens(tokens: Sequence[str], tags: Sequence[str], polarities: Sequence[str] = ()) -> dict[str, Any]:
    """Return the cells `text` (the tokens joined by spaces) and `labels` (character spans)."""
    if len(tokens) != len(tags):
        raise ValueError(f"there are {len(tokens)} tokens, but {len(tags)} tags")
    offsets = [0, *accumulate(len(token) + 1 for token in tokens)]
    labels = [
        [offsets[start], offsets[end] - 1, name, *sorted(set(polarities[start:end]).difference(_NO_POLARITY))]
        for start, end, name in decode_tags(tags)
    ]
    return {"text": " ".join(tokens), "labels": labels}


def flatten_tokens(cells: dict[str, Any]) -> dict[str, Any]:
    """Replace the lists of tokens and tags in `cells`, if it has both, with `text` and `labels`."""
    tokens = cells.get("tokens")
    if isinstance(tokens, list):
        for name in _TAG_COLUMNS:
            if isinstance(tags := cells.get(name), list) and all(isinstance(tag, str) for tag in tags):
                other_cells = {key: value for key, value in cells.items() if key not in ("tokens", name)}
                return other_cells | convert_tokens(list(map(str, tokens)), tags)
    return cells


def read_conll(path: Path, reader_config: ReaderConfig) -> Iterator[Record]:
    """Yield a record for each sentence: one token per line, then its tag and perhaps a polarity.

    PyABSA repeats a sentence for each aspect, and gives only that aspect's polarity. Such repeats are merged.
    """
    pending: Record | None = None
    for record in _read_sentences(path, reader_config):
        if pending and _is_repeat_for_another_aspect(pending.cells, record.cells):
            for label, repeated_label in zip(pending.cells["labels"], record.cells["labels"], strict=True):
                label.extend(repeated_label[3:])
            continue
        if pending:
            yield pending
        pending = record
    if pending:
        yield pending


def _is_repeat_for_another_aspect(cells: dict[str, Any], next_cells: dict[str, Any]) -> bool:
    if not cells or cells["text"] != next_cells.get("text") or len(cells["labels"]) != len(next_cells["labels"]):
        return False
    new_pairs = [pair for pair in zip(cells["labels"], next_cells["labels"], strict=True) if pair[1][3:]]
    return bool(new_pairs) and all(label == repeated_label[:3] for label, repeated_label in new_pairs)


def _read_sentences(path: Path, reader_config: ReaderConfig) -> Iterator[Record]:
    numbered_lines = (
        (line_number, _split_line(line))
        for line_number, line in enumerate(iter_lines(path, reader_config), 1)
        if not _COMMENT.match(line)
    )
    for has_tokens, group in groupby(numbered_lines, key=lambda entry: bool(entry[1]) and entry[1][0] != "-DOCSTART-"):
        if not has_tokens:
            continue
        lines = list(group)
        line_number = lines[0][0]
        if _has_index_column([cells for _, cells in lines]):
            lines = [(number, cells[1:]) for number, cells in lines]
        try:
            parsed_lines = []
            for line_number, cells in lines:  # noqa: B007
                parsed_lines.append(_parse_token_line(cells))
            line_number = lines[0][0]
            yield Record(f"{path}:{line_number}", convert_tokens(*zip(*parsed_lines, strict=True)))
        except ValueError as error:
            yield Record(f"{path}:{line_number}", {}, str(error))


def _split_line(line: str) -> list[str]:
    """Return the cells of `line`. Before a tab, a space is part of the token."""
    token, tab, remainder = line.strip().partition("\t")
    has_tag = any(map(_TAG.fullmatch, token.split()[1:]))  # the line mixes spaces and tabs
    return [token.strip(), *remainder.split()] if tab and not has_tag else line.split()


def _has_index_column(rows: list[list[str]]) -> bool:
    """Return whether a sentence's `rows` start with consecutive token indices, as in CoNLL-U."""
    first_index = 0 if rows[0][0] == "0" else 1
    return all(
        len(cells) > 2 and cells[0] == str(index) and (len(rows) > 1 or not _TAG.fullmatch(cells[1]))
        for index, cells in enumerate(rows, first_index)
    )


def _parse_token_line(cells: list[str]) -> tuple[str, str, str]:
    """Return the token, tag and polarity. Columns before the tag, such as a part of speech, are ignored."""
    if len(cells) == 3 and _TAG.fullmatch(cells[1]) and not (_TAG.fullmatch(cells[2]) and cells[2] != "O"):
        return cells[0], cells[1], cells[2]
    if len(cells) > 1 and _TAG.fullmatch(cells[-1]):
        return cells[0], cells[-1], _NO_POLARITY[0]
    raise ValueError("expected a token and a tag like O, B-POS or I-POS, and a blank line after each sentence")
