"""Splitting of a long review into chunks about as long as the texts that the model was trained on."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import regex

from eco_dist.model.codec import Codec, TokenCountEstimator
from eco_dist.runs.lengths import TextLengths
from eco_dist.tasks.terms import collapse_whitespace

SPLIT_LENGTH_FACTOR = 2  # a review is split if it is this many times longer than `TextLengths.long_text`
_MAX_SENTENCE_FACTOR = 4  # a sentence that is this many times longer than a chunk is split at its line breaks

Span = tuple[int, int]

_ABBREVIATION = r"\b(?:Mrs?|Ms|Dr|St|vs|e\.g|i\.e|\p{Lu})\."
_CLOSER = r"""["'\p{Pe}\p{Pf}]"""
# The full-width terminators of Chinese and Japanese need no following space.
_SENTENCE_END = regex.compile(rf"[\p{{STerm}}…]{_CLOSER}*+(?<!{_ABBREVIATION})\s+|[\u3002\uff01\uff1f]++{_CLOSER}*+\s*")
_LINE_END = regex.compile(r"[\r\n]\s*")


@dataclass(frozen=True)
class Chunker:
    """Splits the reviews that are much longer than the training texts, or whose prompts exceed the context."""

    lengths: TextLengths
    codec: Codec | TokenCountEstimator
    max_prompt_tokens: int

    def find_spans(self, text: str) -> list[Span]:
        """Return the spans of `text` to generate for: none if it is blank, several if it is long, else one."""
        length, long_length = len(collapse_whitespace(text)), self.lengths.long_text
        if length > SPLIT_LENGTH_FACTOR * long_length or (length > long_length and self._exceeds_context(text)):
            return split_into_chunks(text, self.lengths.typical_text)
        return [(0, len(text))] if length else []

    def _exceeds_context(self, text: str) -> bool:
        return len(self.codec.encode_prompts([text])[0]) > self.max_prompt_tokens


def split_into_chunks(text: str, chunk_length: int) -> list[Span]:
    """Return spans that cover `text`. Each has as many sentences as fit in `chunk_length` characters, at least one."""
    spans: list[Span] = []
    current_length = 0  # of the last span, with whitespace collapsed
    for start, end in _find_sentences(text, chunk_length):
        sentence_length = len(collapse_whitespace(text[start:end]))
        separator_length = 1 if current_length and sentence_length else 0
        merged_length = current_length + separator_length + sentence_length
        if spans and (merged_length <= chunk_length or not sentence_length or not current_length):
            spans[-1] = (spans[-1][0], end)
            current_length = merged_length
        else:
            spans.append((start, end))
            current_length = sentence_length
    return spans


def _find_sentences(text: str, chunk_length: int) -> Iterator[Span]:
    for start, end in _split_after_matches(text, _SENTENCE_END, 0, len(text)):
        # In a sentence of ordinary length, a line break is only wrapping. In a list, it is the only separator.
        if len(collapse_whitespace(text[start:end])) > _MAX_SENTENCE_FACTOR * chunk_length:
            yield from _split_after_matches(text, _LINE_END, start, end)
        else:
            yield start, end


def _split_after_matches(text: str, pattern: regex.Pattern[str], start: int, end: int) -> Iterator[Span]:
    boundaries = [start, *(match.end() for match in pattern.finditer(text, start, end)), end]
    return pairwise(dict.fromkeys(boundaries))
