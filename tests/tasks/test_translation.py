"""The translation task."""

import pytest
import sacrebleu

from eco_dist.tasks import TASKS

TRANSLATION = TASKS["translation"]


@pytest.mark.parametrize(
    ("labels", "answers", "tokenizer"),
    [
        (["The tea was very good today.", "Bad cake."], ["The tea was very good.", ""], "13a"),
        (["今天的茶很好喝。", "蛋糕不好吃。"], ["今天的茶很好。", "蛋糕好吃。"], "zh"),
    ],
)
def test_bleu_matches_sacrebleu(labels, answers, tokenizer):
    metrics = TRANSLATION.measure(["", ""], labels, answers)
    assert metrics["bleu"] == sacrebleu.corpus_bleu(answers, [labels], tokenize=tokenizer).score > 0
    assert metrics["scores"][0] == sacrebleu.sentence_bleu(answers[0], labels[:1], tokenize=tokenizer).score
    assert f"eff:no|tok:{tokenizer}|" in metrics["signature"]


def test_chunks_are_joined_with_a_space_except_in_chinese():
    assert TRANSLATION.join(["One.", "", "Two."]) == "One. Two." and TRANSLATION.join(["好。", "坏。"]) == "好。坏。"
