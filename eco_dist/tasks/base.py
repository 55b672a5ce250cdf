"""The interface of a task. A new task subclasses Task, or TupleTask if its labels are tuples."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import Any, Self

from eco_dist.errors import UserError
from eco_dist.tasks.grammar import Quoting
from eco_dist.tasks.terms import normalize_text
from eco_dist.utils.plugins import Plugin


class Task(ABC):
    """A task defines the prompt, the text form of its labels, the score of a prediction, and the metrics.

    A subclass must define `template`, `render`, `parse` and `score`, and its constructor must take no arguments.
    Throughout, `labels` are an example's gold labels and `answer` is a parsed prediction. Both have the same
    JSON-serializable type, which the task chooses.
    """

    name = ""
    key = "labels"  # the field of a data row or a prediction row that holds the labels
    metric = "score"  # the key in the result of `measure` that selects the best adapter; higher is better
    nothing: Any = None  # the empty prediction, for a completion that is truncated or does not parse
    plugin: Plugin | None = None  # the source code of a user-defined task

    @property
    @abstractmethod
    def template(self) -> str:
        """The default prompt: a Jinja template in which the review is `{{ text }}`."""

    @property
    def gold_key(self) -> str:
        """The field of a prediction row that holds the gold labels."""
        return "gold" if self.key != "gold" else "gold_labels"

    def read_labels(self, value: Any) -> Any:
        """Validate and normalize `value`, the labels in a data file. Raise ValueError with the reason if invalid."""
        return value

    @abstractmethod
    def render(self, labels: Any) -> str:
        """Return the text that the model is trained to generate for `labels`."""

    @abstractmethod
    def parse(self, answer: str) -> Any:
        """Invert `render` on the generated text `answer`. Return None unless all of it is well formed."""

    @abstractmethod
    def score(self, text: str, labels: Any, answer: Any) -> float:
        """Score the prediction `answer` against the `labels` of `text`. A less severe error scores higher."""

    def meaning(self, labels: Any) -> Hashable:
        """Return the canonical form of `labels`, which is equal for equivalent predictions."""
        return normalize_text(self.render(labels))

    def measure(self, texts: Sequence[str], labels: Sequence[Any], answers: Sequence[Any]) -> dict[str, Any]:
        """Compute the metrics of `answers`. The result includes `metric`, and each example's score under `scores`."""
        scores = [self.score(*example) for example in zip(texts, labels, answers, strict=True)]
        return {"score": fmean(scores), "scores": scores}

    def grammar(self, text: str, quoting: Quoting) -> str | None:
        """Return llguidance Lark that defines the terminal ANSWER for `text`, or None for unconstrained decoding."""
        return None

    def vote(self, ballots: Sequence[tuple[Any, float]]) -> Any:
        """Combine `ballots`, (answer, weight) pairs in descending order of weight, into one answer.

        The weights sum to 1. By default, the canonical form with the highest total weight wins.
        """
        total_weights: defaultdict[Hashable, float] = defaultdict(float)
        for answer, weight in ballots:
            total_weights[self.meaning(answer)] += weight
        return max((answer for answer, _ in ballots), key=lambda answer: total_weights[self.meaning(answer)])

    def confident(self, answer: Any, threshold: float) -> Any:
        """Return `answer`, a result of `vote`, without the items whose total weight is below `threshold`."""
        return answer

    def locate(self, text: str, answer: Any, start: int = 0) -> Any:
        """Return `answer` with character offsets for its quotes from `text`, a chunk that begins at offset `start`."""
        return answer

    def join(self, answers: Sequence[Any]) -> Any:
        """Merge the `answers` to the chunks of a long review: concatenate lists, or else take the most frequent."""
        nonempty_answers = [answer for answer in answers if answer != self.nothing]
        if nonempty_answers and all(isinstance(answer, list) for answer in nonempty_answers):
            seen_items: set[str] = set()
            merged_items = []
            for answer in nonempty_answers:  # an item that an earlier chunk has, with equal offsets, is dropped
                merged_items += [item for item in answer if repr(item) not in seen_items]
                seen_items.update(map(repr, answer))
            return merged_items
        return max(nonempty_answers, key=nonempty_answers.count, default=self.nothing)

    def with_labels(self, polarities: Sequence[str] | None, categories: Sequence[str] | None) -> Self:
        """Return the task with a job's `labels.polarities` and `labels.categories`. None keeps the task's own."""
        if polarities is not None or categories is not None:
            raise UserError(f"labels: the task {self.name} has neither polarities nor categories")
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle a user-defined task with its source code, since a Ray actor cannot import its class."""
        return (self.plugin.create_instance, (), vars(self)) if self.plugin else super().__reduce_ex__(protocol)
