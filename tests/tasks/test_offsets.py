"""Character offsets of predicted terms."""

import pytest

from eco_dist.tasks import TASKS

QUAD = TASKS["quad"]


@pytest.mark.parametrize(
    ("name", "text", "answer", "expected"),
    [
        ("pair", "Good tea.  Bad  cake.", "bad cake | negative", ["Good tea.  [Bad  cake]."]),
        ("pair", "The app's keypad sticks.", "keypad | negative", ["The app's [keypad] sticks."]),
        ("pair", "Decor/music was fine", "Decor | positive", ["[Decor]/music was fine"]),
        ("pair", "Hot tea, iced tea", "tea | positive; tea | negative", ["Hot [tea], iced tea", "Hot tea, iced [tea]"]),
        ("pair", "It costs, the OS", "OS | neutral; bed | neutral", ["It costs, the [OS]", "It costs, the OS"]),
        ("pair", "wine list, wine", "wine|neutral; wine list|neutral", ["wine list, [wine]", "[wine list], wine"]),
        ("pair", "Straße, CAFE\u0301!", "café | neutral", ["Straße, [CAFE\u0301]!"]),
        ("pair", "电池续航很好", "续航 | positive", ["电池[续航]很好"]),
        ("triplet", "tea is hot, and tea bad", "tea | bad | negative", ["tea is hot, and [tea] bad"]),
        ("quad", "null is tasty", "null | tasty | food | positive", ["null is tasty"]),
    ],
)
def test_offsets_index_the_original_text(name, text, answer, expected):
    marked_texts = []
    for label in TASKS[name].locate(text, TASKS[name].parse(answer)):
        start, end = label["aspect_start"], label["aspect_end"]
        assert start is None or text[start:end] == label["aspect"]
        marked_texts.append(text if start is None else f"{text[:start]}[{text[start:end]}]{text[end:]}")
    assert marked_texts == expected


def test_joined_chunks_have_offsets_into_the_whole_review():
    answers = [QUAD.locate("tea", QUAD.parse("tea|null|a|neutral; null|null|b|neutral"), start) for start in (0, 9)]
    assert [label["aspect_start"] for label in QUAD.join(answers)] == [0, None, 9]
