"""The translation task: the label is the target text, and the score is BLEU."""

import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Any

import regex

from eco_dist.tasks.base import Task
from eco_dist.tasks.terms import collapse_whitespace

_MAX_NGRAM_ORDER = 4
_HAN_CHARACTER = regex.compile(r"\p{Han}")


class Translation(Task):
    name = "translation"
    key = "target"
    metric = "bleu"
    nothing = ""
    template = "Translate the text, and write nothing else.\nText: {{ text }}"

    def read_labels(self, value: Any) -> str:
        if not isinstance(value, str):
            raise ValueError('"target" should be text')
        return collapse_whitespace(value)

    def render(self, labels: str) -> str:
        return labels

    def parse(self, answer: str) -> str | None:
        return collapse_whitespace(answer) or None

    def meaning(self, labels: str) -> str:
        """Return `labels` in NFC. Case is preserved, since BLEU is case-sensitive."""
        return unicodedata.normalize("NFC", labels)

    def score(self, text: str, labels: str, answer: str) -> float:
        return _compute_sentence_scores([labels], [answer])[0].score

    def measure(self, texts: Sequence[str], labels: Sequence[str], answers: Sequence[str]) -> dict[str, Any]:
        """Compute corpus BLEU from the sentences' n-gram counts, so that each text is tokenized once."""
        sentence_scores = _compute_sentence_scores(labels, answers)
        total_counts = [sum(column) for column in zip(*map(_get_ngram_counts, sentence_scores), strict=True)]
        return {
            "bleu": self.compute_bleu(total_counts),
            "signature": str(_get_bleu_metric(_is_chinese(labels), sentence_level=False).get_signature()),
            "scores": [sentence_score.score for sentence_score in sentence_scores],
        }

    def compute_ngram_counts(self, labels: Sequence[str], answers: Sequence[str]) -> list[list[int]]:
        """Return BLEU's sufficient statistics for each of `answers`.

        They are the matching n-grams by order, all n-grams by order, the answer's length and the label's length.
        """
        return list(map(_get_ngram_counts, _compute_sentence_scores(labels, answers)))

    @staticmethod
    def compute_bleu(total_counts: Sequence[int]) -> float:
        """Return corpus BLEU from `total_counts`, the column sums of `compute_ngram_counts`."""
        *ngram_counts, answer_length, label_length = total_counts
        match_counts, answer_counts = ngram_counts[:_MAX_NGRAM_ORDER], ngram_counts[_MAX_NGRAM_ORDER:]
        metric = _get_bleu_metric(False, sentence_level=False)
        return metric.compute_bleu(match_counts, answer_counts, answer_length, label_length, smooth_method="exp").score

    def join(self, answers: Sequence[str]) -> str:
        separator = "" if _is_chinese(answers) else " "
        return separator.join(filter(None, answers))


def _compute_sentence_scores(labels: Sequence[str], answers: Sequence[str]) -> list[Any]:
    metric = _get_bleu_metric(_is_chinese(labels), sentence_level=True)
    return [metric.sentence_score(answer, [label]) for label, answer in zip(labels, answers, strict=True)]


def _get_ngram_counts(sentence_score: Any) -> list[int]:
    return [*sentence_score.counts, *sentence_score.totals, sentence_score.sys_len, sentence_score.ref_len]


def _is_chinese(texts: Sequence[str]) -> bool:
    """Return whether most of `texts` contain a Han character."""
    return 2 * sum(bool(_HAN_CHARACTER.search(text)) for text in texts) > len(texts)


@cache
def _get_bleu_metric(is_chinese: bool, sentence_level: bool) -> Any:
    from sacrebleu.metrics import BLEU

    # The dummy reference sets the reference count in the signature to 1.
    return BLEU(tokenize="zh" if is_chinese else "13a", effective_order=sentence_level, references=[[""]])
