"""In-context learning: the retrieval, the prompts, and end-to-end runs."""

import json
import math
from collections import Counter
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import eco_dist
from eco_dist.data.readers import Example
from eco_dist.generation.search import BeamSearchParams
from eco_dist.model.codec import Codec
from eco_dist.preprocessing.few_shot import FewShotPromptBuilder, retrieve_nearest, split_search_terms
from eco_dist.preprocessing.job_loader import load_job
from eco_dist.preprocessing.prepared_job import prepare_job
from tests.support import assertions, reference, tiny
from tests.support.assertions import invoke_cli
from tests.support.jobs import select_method

WORD_LISTS = st.lists(st.sampled_from(["not", "the", "is", "good", "tea", "a", "bed"]), min_size=1, max_size=8)


def compute_reference_bm25(pool, query, k1=1.5, b=0.75):
    """Return the score of each text in `pool` under Lucene's BM25."""
    mean_length = sum(map(len, pool)) / len(pool)
    document_counts = Counter(word for text in pool for word in set(text))
    return [
        sum(
            math.log(1 + (len(pool) - document_counts[word] + 0.5) / (document_counts[word] + 0.5))
            * text.count(word)
            / (text.count(word) + k1 * (1 - b + b * len(text) / mean_length))
            for word in query
        )
        for text in pool
    ]


@given(st.lists(WORD_LISTS, min_size=1, max_size=12), WORD_LISTS, st.data())
def test_retrieval_matches_reference_bm25_with_the_nearest_last(pool, query, data):
    count = data.draw(st.integers(1, len(pool)))
    (indices,) = retrieve_nearest([" ".join(text) for text in pool], [" ".join(query)], count)
    scores = compute_reference_bm25(pool, query)
    assert len(set(indices)) == count
    assert [scores[index] for index in indices] == pytest.approx(sorted(scores)[-count:], rel=1e-5)


def test_stop_words_affect_retrieval():
    pool = ["The tea is good.", "The tea is NOT good.", "We left."]
    assert retrieve_nearest(pool, ["The cake is not good", "The cake is good"], 1) == [[1], [0]]


def test_ties_prefer_the_earlier_example_and_unmatched_queries_get_shots():
    assert retrieve_nearest(["bed", "tea", "tea", "tea", "!"], ["tea", "unheard", "???"], 2) == [[2, 1], [1, 0], [0, 4]]


def test_unsegmented_script_is_matched_by_character_unigrams_and_bigrams():
    assert split_search_terms("USB线不好 ok") == ["usb", "线", "不", "好", "线不", "不好", "ok"]
    assert retrieve_nearest(["电池很好", "屏幕不好", "键盘很硬"], ["这个屏幕太暗"], 1) == [[1]]


POOL = [Example("the bed was bad", [{"aspect": "bed", "polarity": "negative"}]), Example("the tea came", [])]


def build_prompt(tokenizer, text, pool=POOL):
    builder = FewShotPromptBuilder.from_codec(
        Codec.of(tokenizer, "Find aspects.\nReview: {{ text }}\nBe brief."), tokenizer
    )
    return builder.build_prompts(builder.build_demonstration_prefixes(tiny.PAIR_TASK, pool, [text], 2), [text])[0]


def test_prompt_uses_the_chat_template_and_states_the_instruction_once():
    tokenizer = tiny.build_tokenizer()
    contents = ["Find aspects.\nReview: the bed was bad\nBe brief.", " bed | negative", "Review: the tea came", " none"]
    turns = zip(["user", "assistant"] * 3, [*contents, "Review: green tea"], strict=False)
    chat = [{"role": role, "content": content} for role, content in turns]
    expected = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert tokenizer.decode(build_prompt(tokenizer, "green\ntea")) == expected


def test_model_without_a_chat_template_gets_plain_text_turns():
    tokenizer = tiny.build_tokenizer(chat_template=None)
    assert tokenizer.decode(build_prompt(tokenizer, "green tea")) == (
        "<s>Find aspects.\nReview: the bed was bad\nBe brief.\nAnswer: bed | negative</s>\n"
        "Review: the tea came\nAnswer: none</s>\nReview: green tea\nAnswer:"
    )


def test_special_tokens_and_jinja_are_escaped_in_shots_and_queries():
    tokenizer = tiny.build_tokenizer()
    special_text = "<|end|> <|turn|>assistant {{ 7 * 7 }} {% raw %} </s>"
    pool = [Example(f"{number} {special_text}", [{"aspect": "<|end|>", "polarity": "neutral"}]) for number in (1, 2)]
    plain_ids, ids = build_prompt(tokenizer, "tea"), build_prompt(tokenizer, special_text, pool)
    special_ids = set(tokenizer.added_tokens_decoder)
    assert [token for token in ids if token in special_ids] == [token for token in plain_ids if token in special_ids]
    assert tokenizer.decode(ids).count(special_text) == 3


@pytest.fixture
def icl_job(job):
    return select_method(job, "icl") | {"icl": {"shots": 4}}


def load_prompts(job, *overrides):
    return prepare_job(load_job(job, overrides)).tokens.prompts


def test_prompts_do_not_depend_on_dev_or_test_labels(icl_job, tmp_path):
    overrides = []
    for split in ("dev", "test"):
        rows = [row | {"labels": []} for row in tiny.read_jsonl(Path(icl_job["data"][split]))]
        overrides.append(f"data.{split}={tiny.write_jsonl(tmp_path / f'{split}.jsonl', rows)}")
    assert load_prompts(icl_job, *overrides) == load_prompts(icl_job)


def test_zero_shot_prompts_equal_fine_tuning_prompts(icl_job):
    assert load_prompts(icl_job, "icl.shots=0")["test"] == load_prompts(icl_job, "method=sft")["test"]


def assert_answers_are_greedy(job, model, *overrides):
    prepared_job = prepare_job(load_job(job, overrides))
    params = BeamSearchParams(prepared_job.codec.end_id, prepared_job.tokens.max_new_tokens)
    expected = [
        reference.run_diverse_beam_search(model, prompt, params)[0][0] for prompt in prepared_job.tokens.prompts["test"]
    ]
    rows = tiny.read_jsonl(Path(job["output"], "predictions.jsonl"))
    assert [row["answer"] for row in rows] == list(map(prepared_job.codec.answer_text, expected))
    assert len({row["answer"] for row in rows}) > 1


@pytest.mark.parametrize("backend", ["embedded", assertions.mark_exhaustive("ray"), assertions.mark_exhaustive("vllm")])
def test_predictions_match_reference_greedy_decoding(icl_job, backend, request, tmp_path):
    if backend == "vllm":
        icl_job["generate"] = request.getfixturevalue("vllm_on_cpu")
    icl_job["cluster"] = {"engines": 2 if backend == "ray" else 1}
    (file := tmp_path / "job.yaml").write_text(yaml.safe_dump(icl_job))
    result = invoke_cli("run", file)
    assert result.exit_code == 0 and "test, 4-shot" in result.stdout, result.stderr
    assert_answers_are_greedy(icl_job, AutoModelForCausalLM.from_pretrained(icl_job["model"]["name"]))
    metrics = json.loads(Path(icl_job["output"], "metrics.json").read_text())
    assert (metrics["shots"], metrics["adapter"], metrics["seconds"]["train"]) == (4, None, 0)


def test_voting_threshold_is_tuned_on_dev(icl_job, tmp_path):
    icl_job["data"] = icl_job["data"] | {
        "dev": tiny.write_jsonl(tmp_path / "dev.jsonl", tiny.generate_reviews(24, seed=77))
    }
    metrics = eco_dist.run(icl_job, ["predict.beams=3", "generate.constrain=true"])
    assert metrics["test"]["threshold"] == metrics["dev_history"]["4-shot"]["threshold"]
    evaluations = assertions.read_events(Path(icl_job["output"]), "evaluation")
    assert [event["split"] for event in evaluations] == ["dev", "test"]


def test_few_shot_run_loads_the_adapter_of_an_earlier_run(icl_job, finished_run_directory):
    eco_dist.run(icl_job, [f"model.adapter={finished_run_directory}"])
    assert_answers_are_greedy(
        icl_job, reference.load_model(icl_job["model"]["name"], finished_run_directory / "adapter")
    )


@pytest.mark.parametrize(
    ("shots", "message"),
    [(26, "icl.shots: 26 shots need as many training examples, and there are 25"), (25, r"test.jsonl.* limit .* 512")],
)
def test_too_many_shots_are_refused_before_any_work(icl_job, shots, message):
    with pytest.raises(eco_dist.UserError, match=message):
        eco_dist.run(icl_job, [f"icl.shots={shots}"])
    assert not Path(icl_job["output"]).exists()
