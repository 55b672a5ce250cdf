"""The grammar of a review's well-formed answers, in llguidance's Lark dialect. It mirrors `serialization`."""

import json
from collections.abc import Iterable, Sequence
from typing import Literal

import regex

from eco_dist.tasks.serialization import EMPTY_ANSWER, IMPLICIT_TERM, serialize_field
from eco_dist.tasks.terms import collapse_whitespace, split_at_word_boundaries, split_graphemes

# What a term may be, strictest first: a span of whole words of the review, any substring of it, or any text.
Quoting = Literal["words", "characters", "free"]
QUOTINGS: tuple[Quoting, ...] = ("words", "characters", "free")

_ANY_ESCAPED_TEXT = r"/([^|;\\]|\\[|;\\])+/"
_NO_OUTER_WHITESPACE = r"/\S((?s:.)*\S)?/"
_IMPLICIT_TERM_PATTERN = regex.compile(IMPLICIT_TERM, regex.IGNORECASE)


def build_term_terminal(text: str, quoting: Quoting, has_implicit: bool) -> str:
    """Return the definition of a terminal that matches a term of the review `text`.

    The lowercased review is allowed too, since terms compare case-insensitively and some datasets lowercase them.
    """
    if quoting == "free":
        alternatives = [_ANY_ESCAPED_TEXT]
    else:
        split_text = split_at_word_boundaries if quoting == "words" else split_graphemes
        alternatives = []
        for variant in dict.fromkeys([collapse_whitespace(text), collapse_whitespace(text).lower()]):
            chunks = [serialize_field(chunk, has_implicit=False) for chunk in split_text(variant)]
            alternatives.append(f"%regex {json.dumps({'substring_chunks': chunks}, ensure_ascii=False)}")
    if has_implicit:
        # The implicit marker, and the escaped form of that word wherever the review has it.
        values = dict.fromkeys([None, *_IMPLICIT_TERM_PATTERN.findall(text)])
        alternatives += [_quote_literal(serialize_field(value, has_implicit=True)) for value in values]
    return f"({' | '.join(alternatives)}) & {_NO_OUTER_WHITESPACE}"


def build_choice_terminal(names: Iterable[str], has_implicit: bool) -> str:
    """Return the definition of a terminal that matches one of `names`, or any text if there are none."""
    alternatives = [_quote_literal(serialize_field(name, has_implicit)) for name in names]
    return " | ".join(alternatives) or f"{_ANY_ESCAPED_TEXT} & {_NO_OUTER_WHITESPACE}"


def build_answer_grammar(field_terminals: Sequence[str], **definitions: str) -> str:
    """Return Lark that defines ANSWER as a list of tuples of `field_terminals`, whose `definitions` it includes."""
    answer_definitions = {
        "ANSWER": f'{_quote_literal(EMPTY_ANSWER)} | ROW ("; " ROW)*',
        "ROW": ' " | " '.join(field_terminals),
    }
    return "".join(f"{name}: {definition}\n" for name, definition in (answer_definitions | definitions).items())


def _quote_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
