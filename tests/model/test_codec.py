import pytest
from hypothesis import given
from hypothesis import strategies as st

from eco_dist import UserError
from eco_dist.model.codec import Codec
from eco_dist.tasks.prompt import read_template
from tests.support import tiny

TOKENIZER = tiny.build_tokenizer()
CODEC = Codec.of(TOKENIZER, "Review: {{ text }}")
BOS, EOS, TURN, END = range(4)


def test_prompt_matches_the_chat_template_and_has_one_bos():
    messages = [{"role": "user", "content": "Review: Good tea. Bad cake."}]
    ids = CODEC.prompt_ids("Good tea.  Bad\ncake.")
    assert ids == TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ids.count(BOS) == 1


def test_answer_ends_with_end_of_turn_or_with_eos_without_a_chat_template():
    assert CODEC.answer_ids("none")[-1] == END
    base_codec = Codec.of(tiny.build_tokenizer(chat_template=None), "{{ text }}")
    assert base_codec.answer_ids("none")[-1] == EOS
    assert TOKENIZER.decode(base_codec.prompt_ids("tea")) == "<s>tea\nAnswer:"


def test_no_token_spans_the_prompt_and_the_answer():
    codec = Codec.of(tiny.build_tokenizer("{{ messages[0].content }} "), "{{ text }}")
    prompt, answer = codec.prompt_ids("the cake was"), codec.answer_ids("tea | positive")
    assert TOKENIZER.decode(prompt) == "the cake was "
    joint_ids = TOKENIZER.encode("the cake was tea", add_special_tokens=False)
    assert joint_ids[: len(prompt)] != prompt, "joint tokenization must merge tokens across the boundary"
    assert codec.answer_text(answer) == "tea | positive" and answer[:-1] == CODEC.answer_ids("tea | positive")[:-1]


FRAGMENTS = ["<|end|>", "<s>", "</s>", "<|turn|>", "<", "|", "{{ x }}", "{0}", "{% if", "<script>", "=1+1", "é", "a b"]


@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=6).map("".join))
def test_special_tokens_and_jinja_in_a_review_are_encoded_as_text(text):
    prompt, answer = CODEC.prompt_ids(text), CODEC.answer_ids(text)
    assert [token for token in prompt if token <= END] == [BOS, TURN, END, TURN]
    assert f"Review: {text}<|end|>" in TOKENIZER.decode(prompt)
    assert [token for token in answer if token <= END] == [END]
    assert CODEC.answer_text(answer) == text


def test_prompt_format_has_a_fixed_date_and_a_closed_thinking_block():
    template = (
        "{{ strftime_now('%Y-%m-%d') }}" + tiny.CHAT_TEMPLATE + "{% if add_generation_prompt %}<think>"
        "{% if enable_thinking is false %}</think>{% endif %}{% endif %}"
    )
    prompt_format = Codec.of(tiny.build_tokenizer(template), "{{ text }}").prompt_format
    assert prompt_format.before.startswith("2025-01-01<s>")
    assert prompt_format.after.endswith("<think></think>")


@pytest.mark.parametrize(
    ("template", "message"),
    [("Hello\n{{ text", r"jinja:2: "), ("{{ review }}", "'review' is undefined"), ("{text}", "never shows the review")],
)
def test_invalid_template_is_rejected(tmp_path, template, message):
    (tmp_path / "prompt.jinja").write_text(template)
    with pytest.raises(UserError, match=message):
        read_template(tmp_path / "prompt.jinja")
