"""Few-shot prompts, whose demonstrations BM25 retrieves from the training set. Imports no torch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
import regex

from eco_dist.data.readers import Example
from eco_dist.errors import UserError
from eco_dist.model.codec import Codec, TokenCountEstimator, TokenIds
from eco_dist.tasks import Task
from eco_dist.tasks.prompt import render_template
from eco_dist.tasks.terms import UNSPACED_SCRIPT, normalize_text

_WORD = regex.compile(rf"(?V1)(?<unspaced>{UNSPACED_SCRIPT.pattern}+)|[\w--{UNSPACED_SCRIPT.pattern}]+")
# Unicode noncharacters, which no template contains.
_ANSWER_SENTINEL = "\ufdd0"
_QUESTION_SENTINEL = "\ufdd1"


def split_search_terms(text: str) -> list[str]:
    """Return the BM25 terms of `text`: its words or, in a script without spaces, its characters and bigrams.

    Stop words are kept, since `not` determines a polarity.
    """
    terms: list[str] = []
    for match in _WORD.finditer(normalize_text(text)):
        word = match[0]
        terms += [*word, *map("".join, pairwise(word))] if match["unspaced"] else [word]
    return terms


def retrieve_nearest(corpus: Sequence[str], queries: Sequence[str], count: int) -> list[list[int]]:
    """Return for each of `queries` the indices of the `count` best BM25 matches in `corpus`, with the best last.

    In a tie, the lower index ranks higher.
    """
    if not count or not queries:
        return [[] for _ in queries]
    import bm25s

    retriever = bm25s.BM25()
    retriever.index([split_search_terms(text) or [""] for text in corpus], show_progress=False)
    results = []
    for query in queries:
        scores = retriever.get_scores(split_search_terms(query) or [""])
        # The library's own top-k breaks ties differently on different machines.
        candidate_indices = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
        top_indices = candidate_indices[np.argsort(-scores[candidate_indices], kind="stable")[:count]]
        results.append(top_indices[::-1].tolist())
    return results


@dataclass(frozen=True)
class FewShotPromptBuilder:
    """Builds multi-turn prompts in which each demonstration is a user turn and an assistant turn."""

    template: str
    first_turn_codec: Codec | TokenCountEstimator  # encodes the first user turn
    follow_up_codec: Codec | TokenCountEstimator  # its prompt format begins with the end of the previous answer

    @classmethod
    def from_codec(cls, codec: Codec | TokenCountEstimator, tokenizer: Any) -> Self:
        """Return the builder for `codec`. The transformers `tokenizer` supplies the chat template."""
        if isinstance(codec, TokenCountEstimator):
            return cls(codec.template, codec, codec)
        separator = _find_turn_separator(tokenizer) or f"{codec.prompt_format.end}\n"
        follow_up_format = replace(codec.prompt_format, before=separator)
        return cls(codec.prompt_format.template, codec, Codec(codec.tokenizer, follow_up_format))

    def build_demonstration_prefixes(
        self, task: Task, train_examples: Sequence[Example], texts: Sequence[str], shot_count: int
    ) -> list[TokenIds]:
        """Return for each of `texts` the token ids of its `shot_count` nearest `train_examples`, as a conversation.

        A prefix stops before the end token of its last answer.
        """
        if shot_count > len(train_examples):
            raise UserError(
                f"icl.shots: {shot_count} shots need as many training examples, and there are {len(train_examples)}"
            )
        shot_indices = retrieve_nearest([example.text for example in train_examples], texts, shot_count)
        shots = {index: train_examples[index] for index in chain(*shot_indices)}
        shot_texts = [example.text for example in shots.values()]
        first_turns = dict(zip(shots, self.first_turn_codec.encode_prompts(shot_texts), strict=True))
        follow_up_ids = self.follow_up_codec.encode_messages(self._format_follow_up_turns(shot_texts))
        follow_up_turns = dict(zip(shots, follow_up_ids, strict=True))
        answer_ids = self.first_turn_codec.encode_answers(task.render(example.labels) for example in shots.values())
        answers = dict(zip(shots, answer_ids, strict=True))
        prefixes = []
        for indices in shot_indices:
            prefix: TokenIds = []
            for position, index in enumerate(indices):
                prefix += follow_up_turns[index] if position else first_turns[index]
                prefix += answers[index][:-1]
            prefixes.append(prefix)
        return prefixes

    def append_messages(self, prefixes: Sequence[TokenIds], messages: Iterable[str]) -> list[TokenIds]:
        """Return each of the demonstration `prefixes`, followed by the corresponding message as a user turn."""
        codec = self.follow_up_codec if any(prefixes) else self.first_turn_codec
        return [prefix + turn for prefix, turn in zip(prefixes, codec.encode_messages(messages), strict=True)]

    def build_prompts(self, prefixes: Sequence[TokenIds], texts: Iterable[str]) -> list[TokenIds]:
        """Return the prompt of each of `texts` after its prefix. With empty `prefixes`, it is the zero-shot prompt."""
        if not any(prefixes):
            return self.first_turn_codec.encode_prompts(texts)
        return self.append_messages(prefixes, self._format_follow_up_turns(texts))

    def _format_follow_up_turns(self, texts: Iterable[str]) -> Iterator[str]:
        """Yield only the template lines that contain the review, since the first turn holds the instruction."""
        instruction_lines = set(render_template(self.template, _QUESTION_SENTINEL).split("\n"))
        for text in texts:
            lines = render_template(self.template, text).split("\n")
            yield "\n".join(line for line in lines if line not in instruction_lines)


def _find_turn_separator(tokenizer: Any) -> str | None:
    """Return the text that the chat template puts between an answer and the next user message."""
    if not tokenizer.chat_template:
        return None
    turns = [("user", "?"), ("assistant", _ANSWER_SENTINEL), ("user", _QUESTION_SENTINEL)]
    messages = [{"role": role, "content": content} for role, content in turns]
    conversation = tokenizer.apply_chat_template(messages, tokenize=False)
    return conversation.partition(_ANSWER_SENTINEL)[2].partition(_QUESTION_SENTINEL)[0]
