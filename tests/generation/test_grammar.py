"""The grammar of an answer, and the selection of its quoting mode."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from eco_dist.config import ModelConfig
from eco_dist.generation.constraint import GrammarConstraint
from eco_dist.generation.grammar import GrammarMatcher
from eco_dist.model.codec import Codec
from eco_dist.tasks import TASKS
from eco_dist.tasks.terms import collapse_whitespace, normalize_text
from tests.support import tiny

PAIR = TASKS["pair"]
QUAD = TASKS["quad"].with_learned_categories(["food | drink", "staff", "null"])
CODEC = Codec.of(tiny.build_tokenizer(), "{{ text }}")
ASCII_FRAGMENTS = ["tea", "Cake", " ", " ", "\n", "|", ";", "\\", '"', "/", "null", "none", "<|end|>"]
TEXT_FRAGMENTS = [*ASCII_FRAGMENTS, "é", "e\u0301", "茶", "😀", "\0"]
reviews = st.lists(st.sampled_from(TEXT_FRAGMENTS), min_size=1, max_size=12).map("".join).filter(collapse_whitespace)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ModelConfig(name=str(tiny.save_random_model("llama", tmp_path_factory.mktemp("model"))))


def render_positive_pairs(*aspects):
    return PAIR.render([{"aspect": aspect, "polarity": "positive"} for aspect in aspects])


def is_accepted(model, text, answer, quoting="words", task=PAIR):
    grammar = GrammarConstraint(task, quoting, model, CODEC).build_grammar(text)
    return GrammarMatcher(grammar).accepts(CODEC.answer_ids(answer))


def save_tokenizer(backend, directory):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.save_pretrained(directory)
    return tokenizer


@given(
    text=reviews, rng=st.randoms(), task=st.sampled_from([PAIR, QUAD]), quoting=st.sampled_from(["words", "characters"])
)
def test_every_generated_answer_parses_and_quotes_the_review(model, text, rng, task, quoting):
    grammar = GrammarConstraint(task, quoting, model, CODEC).build_grammar(text)
    matcher = GrammarMatcher(grammar)
    empty_answer_ids = CODEC.answer_ids("none")[:-1]
    token_ids = []
    while CODEC.end_id not in token_ids:
        bitmask = int.from_bytes(matcher.compute_token_bitmask(token_ids), "little")
        allowed_ids = [token for token in range(tiny.VOCABULARY_SIZE) if bitmask >> token & 1]
        assert bitmask == int.from_bytes(GrammarMatcher(grammar).compute_token_bitmask(token_ids), "little")
        # Other beams use the same matcher between two steps.
        other_beam_ids = rng.choice([token_ids[: len(token_ids) // 2], empty_answer_ids]) + allowed_ids[:1]
        matcher.compute_token_bitmask(other_beam_ids)
        matcher.compute_token_bitmask(empty_answer_ids)
        should_end = CODEC.end_id in allowed_ids and len(token_ids) > 60
        token_ids.append(CODEC.end_id if should_end else rng.choice(allowed_ids))
    labels = task.parse(CODEC.answer_text(token_ids))
    assert labels is not None and not any(matcher.compute_token_bitmask(token_ids))
    for label in labels:
        assert all(label[field] is None or normalize_text(label[field]) in normalize_text(text) for field in task.terms)
        assert task is PAIR or label["category"] in task.categories


@given(text=reviews, rng=st.randoms(), quoting=st.sampled_from(["words", "characters", "free"]))
def test_every_label_that_quotes_whole_words_is_accepted(model, text, rng, quoting):
    words = text.split()

    def draw_term():
        start = rng.randrange(len(words))
        return rng.choice([None, " ".join(words[start : start + rng.randint(1, 3)])])

    labels = [
        {"aspect": draw_term(), "opinion": draw_term(), "category": rng.choice(QUAD.categories), "polarity": "neutral"}
        for _ in range(rng.randrange(3))
    ]
    assert is_accepted(model, text, QUAD.render(labels), quoting, QUAD)


@pytest.mark.parametrize(
    ("answer", "strictest_quoting"),
    [
        ("Green tea | positive; green tea | neutral", "words"),
        ("绿 | positive", "words"),
        ("een te | positive", "characters"),
        ("Green cold | positive", "free"),
        ("tea | great", None),
        ("tea | positive;", None),
        ("tea", None),
        ("tea  | positive", None),
    ],
)
def test_quoting_modes_are_ordered_by_strictness(model, answer, strictest_quoting):
    text = "(Green tea), cold 绿茶"
    accepting = (quoting for quoting in ("words", "characters", "free") if is_accepted(model, text, answer, quoting))
    assert next(accepting, None) == strictest_quoting


@pytest.mark.parametrize(("aspect", "quoting"), [("teapot", "words"), ("tea", "characters"), ("price", "free")])
def test_training_labels_select_the_quoting_mode(model, aspect, quoting):
    label_ids = CODEC.encode_answers([render_positive_pairs(aspect)] * 99 + [render_positive_pairs("misquoted")])
    assert GrammarConstraint.select(PAIR, model, CODEC, ["a dear teapot"] * 100, label_ids).quoting == quoting


@pytest.mark.parametrize("prepends_space", [False, True])
def test_grammar_accepts_labels_from_a_sentencepiece_style_tokenizer(tmp_path, prepends_space):
    tokens = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "t", "e", "a", "▁t", "▁te"]
    merges = [("▁", "t"), ("▁t", "e")]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges, byte_fallback=True))
    prepend_steps = [normalizers.Prepend("▁")] if prepends_space else []
    backend.normalizer = normalizers.Sequence([*prepend_steps, normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    codec = Codec.of(save_tokenizer(backend, tmp_path), "{{ text }}")
    label_ids = codec.encode_answers([render_positive_pairs("tea", "茶")])
    constraint = GrammarConstraint.select(PAIR, ModelConfig(name=str(tmp_path)), codec, ["茶, tea"], label_ids)
    assert constraint.quoting == "words"


def test_tokenizer_unsupported_by_llguidance_disables_the_grammar(tmp_path):
    backend = tiny.build_tokenizer().backend_tokenizer
    backend.decoder = decoders.WordPiece()
    codec = Codec.of(save_tokenizer(backend, tmp_path), "")
    assert not GrammarConstraint.select(PAIR, ModelConfig(name=str(tmp_path)), codec, ["tea"], [[0]])


@pytest.mark.parametrize("quoting", ["words", "characters"])
def test_grammar_compiles_for_thousands_of_distinct_words(model, quoting):
    assert is_accepted(model, " ".join(f"w{index * 7919 % 10007}" for index in range(4000)), "w0 | positive", quoting)


@pytest.mark.parametrize("task_name", ["pair", "translation"])
def test_translation_and_custom_serializations_are_unconstrained(model, task_name):
    label_ids = CODEC.encode_answers(["(tea, positive)"])
    assert not GrammarConstraint.select(TASKS[task_name], model, CODEC, ["tea"], label_ids)
