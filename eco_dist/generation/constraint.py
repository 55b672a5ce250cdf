"""Selection of the strictest task grammar that accepts the training labels. Importing this module imports no torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from eco_dist.config import ModelConfig
from eco_dist.generation.grammar import Grammar, GrammarMatcher, UnsupportedTokenizerError, decode_token_bytes
from eco_dist.model.codec import Codec, TokenIds
from eco_dist.tasks import Task
from eco_dist.tasks.grammar import QUOTINGS, Quoting
from eco_dist.utils.logs import get_logger

logger = get_logger(__name__)

MAX_CHECKED_LABELS = 500
MAX_REJECTED_LABEL_FRACTION = 0.02  # public datasets have a few labels whose terms are not in their review


@dataclass(frozen=True)
class GrammarConstraint:
    """Builds the grammar of each review, for one task, quoting mode and tokenizer."""

    task: Task
    quoting: Quoting
    model: ModelConfig
    codec: Codec

    @classmethod
    def select(
        cls, task: Task, model: ModelConfig, codec: Codec, texts: Sequence[str], label_ids: Sequence[TokenIds]
    ) -> Self | None:
        """Return the strictest constraint that accepts `label_ids`, the tokenized training labels of `texts`.

        A grammar that rejects the labels would reject correct predictions too. Return None if every quoting mode
        rejects them, if `task` has no grammar, or if llguidance does not support the tokenizer.
        """
        if not task.grammar("", "free"):
            return None
        try:
            decode_token_bytes([], model, codec.end_id)
        except UnsupportedTokenizerError as error:
            logger.warning(f"{error}, so answers are not constrained")
            return None
        stride = math.ceil(len(texts) / MAX_CHECKED_LABELS)
        examples = list(zip(texts, label_ids, strict=True))[::stride]
        for quoting in QUOTINGS:
            constraint = cls(task, quoting, model, codec)
            rejected_count = sum(
                not GrammarMatcher(constraint.build_grammar(text)).accepts(token_ids) for text, token_ids in examples
            )
            if rejected_count <= MAX_REJECTED_LABEL_FRACTION * len(examples):
                if quoting == "free":
                    logger.info(
                        "Many training labels have terms that are not in their review, so answers may have them too"
                    )
                return constraint
        logger.warning("The task's grammar rejects the tokenized training labels, so answers are not constrained")
        return None

    def build_grammar(self, text: str) -> Grammar:
        """Return the grammar of the well-formed answers to the review `text`."""
        # The whole answer is one terminal, since a greedy lexer cannot tell where a term ends.
        start_rule = f'start: SPACED\nSPACED: "{self._leading_spaces}" ANSWER\n'
        return Grammar(f"{start_rule}{self.task.grammar(text, self.quoting)}", self.model, self.codec.end_id)

    @cached_property
    def _leading_spaces(self) -> str:
        """The spaces before a tokenized answer. The codec adds one, and a tokenizer may add another or drop it."""
        return " " * decode_token_bytes(self.codec.answer_ids("a")[:-1], self.model, self.codec.end_id).count(b" ")
