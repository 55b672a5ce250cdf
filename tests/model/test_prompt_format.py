"""The text before an answer, the token that ends it, and the chat template of an export."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from eco_dist.model.codec import Codec, build_chat_template
from eco_dist.preprocessing.job_loader import load_job
from eco_dist.preprocessing.prepared_job import prepare_job
from tests.support import tiny

TOKENIZER = tiny.build_tokenizer()
END_OF_TURN_ID, TURN_ID = 3, 2


def build_template(answer_prefix, generation_prompt):
    return (
        "{% for m in messages %}{% if m.role == 'user' %}<|turn|>{{ m.content }}<|end|>"
        f"{{% else %}}{answer_prefix}{{{{ m.content }}}}<|end|>{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{generation_prompt}{{% endif %}}\n"
    )


@pytest.mark.parametrize(
    ("answer_prefix", "generation_prompt", "expected"),
    [
        pytest.param("A<|channel|>final<|message|>", "A", "A<|channel|>final<|message|>", id="open header"),
        pytest.param("A:", "A:<think>\n", "A:", id="open reasoning block"),
        pytest.param("A<think>\n</think>\n", "A<think>\n", "A<think>\n</think>\n", id="always reasons"),
        pytest.param("A:", "A:<think></think>\n", "A:<think></think>\n", id="closed reasoning block"),
        pytest.param("A", "A{% if not enable_thinking %}<off|>{% endif %}", "A<off|>", id="thinking switch"),
        pytest.param("[/INST] ", "[/INST]", "[/INST]", id="space before the answer"),
    ],
)
def test_answer_starts_outside_headers_and_reasoning(answer_prefix, generation_prompt, expected, monkeypatch):
    monkeypatch.setattr(TOKENIZER, "chat_template", build_template(answer_prefix, generation_prompt))
    assert Codec.of(TOKENIZER, "{{ text }}").prompt_format.after == "<|end|>" + expected


BASE_TEMPLATE = "{{ strftime_now('%Y') }}\"é\\" + build_template("A:", "A:<think>\n")
PROMPT_FORMAT = Codec.of(tiny.build_tokenizer(BASE_TEMPLATE), "{{ text }}").prompt_format


@given(st.text(alphabet="a {}%\"'\\\né"), st.booleans())
def test_export_template_renders_one_message_as_trained_and_others_as_the_base(text, has_content_parts):
    def render_chat(template, messages):
        return TOKENIZER.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, tokenize=False, enable_thinking=True
        )

    template = build_chat_template(BASE_TEMPLATE, PROMPT_FORMAT)
    content = [{"type": "text", "text": text}] if has_content_parts else text
    assert (
        render_chat(template, [{"role": "user", "content": content}])
        == PROMPT_FORMAT.before + text + PROMPT_FORMAT.after
    )
    conversation = [{"role": role, "content": text} for role in ("user", "assistant", "user")]
    assert render_chat(template, conversation) == render_chat(BASE_TEMPLATE, conversation)


@pytest.mark.parametrize(("row_kind", "expected"), [("trained", "<|end|>"), ("zero", "</s>"), ("duplicate", "</s>")])
def test_untrained_end_of_turn_token_is_replaced_by_eos(row_kind, expected, job, tmp_path):
    directory = tiny.save_random_model("llama", tmp_path / "model")
    weights = load_file(directory / "model.safetensors")
    embedding = weights["lm_head.weight"]
    if row_kind != "trained":
        noise = 1e-4 * torch.randn(embedding.shape[1])
        embedding[END_OF_TURN_ID] = noise + (embedding[TURN_ID] if row_kind == "duplicate" else 0)
    save_file(weights, directory / "model.safetensors", metadata={"format": "pt"})
    assert prepare_job(load_job(job, [f"model.name={directory}"])).codec.prompt_format.end == expected
