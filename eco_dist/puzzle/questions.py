"""Error-ranking puzzles: options derived from a label, each with one error of a known level. Imports no torch."""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from eco_dist.data.readers import Example
from eco_dist.tasks import TupleTask
from eco_dist.tasks.grading import LEVELS
from eco_dist.tasks.offsets import Span
from eco_dist.tasks.terms import collapse_whitespace, is_whole_words
from eco_dist.tasks.tuples import Labels
from eco_dist.utils.seeds import derive_seed

OPTION_COUNTS = (2, 3)
OPTION_LETTERS = "ABC"

_LEADING_LETTER = re.compile(r"\W*([A-Z])(?![\w'])")


@dataclass(frozen=True)
class Puzzle:
    """A review with several wrong predictions. `levels[i]` is the error level of `options[i]`."""

    text: str
    options: list[Labels]
    levels: list[int]

    @property
    def solution_index(self) -> int:
        """The index of the option with the least severe error."""
        return self.levels.index(min(self.levels))

    def format_question(self, task: TupleTask) -> str:
        """Return the multiple-choice question, with the options serialized by `task`."""
        tuple_format = " | ".join(task.fields)
        option_lines = [
            f"{letter}. {task.render(option)}" for letter, option in zip(OPTION_LETTERS, self.options, strict=False)
        ]
        instruction = (
            f"Below are a review and {len(self.options)} analyses of it. An analysis lists items as {tuple_format}, "
            f"or says {task.render([])}. Decide which one comes closest to the review, and reply with its letter."
        )
        return "\n".join([instruction, f"Review: {collapse_whitespace(self.text)}", *option_lines])

    def parse_choice(self, reply: str) -> int | None:
        """Return the index of the option whose letter begins `reply`, or None if there is none."""
        match = _LEADING_LETTER.match(reply)
        letters = OPTION_LETTERS[: len(self.options)]
        return letters.index(match[1]) if match and match[1] in letters else None


def build_puzzles(task: TupleTask, example: Example) -> list[Puzzle]:
    """Return one puzzle for each of OPTION_COUNTS for which the label of `example` allows enough error levels.

    The seed is derived from `example` alone, so all runs get the same puzzles.
    """
    rng = random.Random(derive_seed("puzzle", example.text, task.render(example.labels)))
    option_by_level: dict[int, Labels] = {}
    for level in LEVELS:
        edits = list(_generate_edits(task, example, level))
        rng.shuffle(edits)
        for index, replacement in edits:
            option = [*example.labels[:index], *replacement, *example.labels[index + 1 :]]
            # An edit can duplicate another tuple or match it better, and is then graded at another level.
            if task.grade(example.text, example.labels, option).errors == (level,):
                option_by_level[level] = option
                break
    level_samples = [
        rng.sample(list(option_by_level), count) for count in OPTION_COUNTS if count <= len(option_by_level)
    ]
    return [Puzzle(example.text, [option_by_level[level] for level in levels], levels) for levels in level_samples]


def _generate_edits(task: TupleTask, example: Example, level: int) -> Iterator[tuple[int, Labels]]:
    """Yield `(tuple index, replacement tuples)` for each edit that may produce an error of `level`."""
    text = example.text
    word_spans = _find_word_spans(text)
    located_labels = task.locate(text, example.labels)
    for index, (label, located) in enumerate(zip(example.labels, located_labels, strict=True)):
        if level in (3, 4):
            yield from ((index, [label | {"polarity": polarity}]) for polarity in task.polarities)
        if level == 5:
            yield index, []
        for field in task.terms:
            if (start := located[f"{field}_start"]) is None:
                continue
            for span in _perturb_span((start, located[f"{field}_end"]), word_spans, level):
                edited = label | {field: collapse_whitespace(text[slice(*span)])}
                yield index, [label, edited] if level == 5 else [edited]


def _perturb_span(term_span: Span, word_spans: list[Span], level: int) -> list[Span]:
    """Return `term_span` with one more word (level 1) or one fewer (level 2), or its adjacent words (level 5)."""
    start, end = term_span
    preceding = [span for span in word_spans if span[1] <= start][-1:]
    following = [span for span in word_spans if span[0] >= end][:1]
    inside = [span for span in word_spans if start <= span[0] and span[1] <= end]
    return {
        1: [(span[0], end) for span in preceding] + [(start, span[1]) for span in following],
        2: [(inside[1][0], end), (start, inside[-2][1])] if len(inside) > 1 else [],
        5: preceding + following,
    }.get(level, [])


def _find_word_spans(text: str) -> list[Span]:
    """Return the span of each word of `text`. In a script without spaces, each character is a word."""
    boundaries = [
        offset for offset in range(len(text) + 1) if offset in (0, len(text)) or is_whole_words(text, offset, offset)
    ]
    return [(start, end) for start, end in pairwise(boundaries) if text[start].isalnum()]
