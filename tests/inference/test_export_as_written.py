"""An export's weights, chat template, check and card all describe the export as it is written."""

import json
import os
import re
import stat
from pathlib import Path

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file
from transformers import AutoTokenizer

import eco_dist
from eco_dist.config import ModelConfig
from eco_dist.model.loading import load_base_model
from eco_dist.runs.layout import ADAPTER_WEIGHTS
from eco_dist.use.saved import Saved
from tests.support import tiny
from tests.support.assertions import invoke_cli


def export_run(run_directory, export_directory, *arguments):
    result = invoke_cli("export", run_directory, "-o", export_directory, *arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_card_has_the_score_and_decoding_of_the_overrides(base_job, finished_run_directory, tmp_path):
    output = export_run(finished_run_directory, tmp_path / "export", "predict.beams=4", "predict.threshold=0.99")
    result = invoke_cli("evaluate", tmp_path / "export", "--data", base_job["data"]["test"], "--json")
    (metrics,) = json.loads(result.stdout).values()
    assert metrics["f1"] != json.loads((finished_run_directory / "metrics.json").read_text())["test"]["f1"]
    card = (tmp_path / "export" / "README.md").read_text()
    assert f"| Test F1 | {metrics['f1']:.2f} |" in card and "a vote of 4 beams at 0.99" in card
    assert f"test F1 is {metrics['f1']:.2f}" in output


@pytest.mark.parametrize("is_stored_in_4bit", [False, True])
def test_4bit_run_merges_into_dequantized_weights(is_stored_in_4bit, job, tmp_path):
    base_directory, overrides = Path(job["model"]["name"]), ["model.quantization=4bit"]
    if is_stored_in_4bit:
        quantized = load_base_model(
            ModelConfig(name=str(base_directory), quantization="4bit"), torch.float32, torch.device("cpu")
        )
        quantized.save_pretrained(tmp_path / "nf4")
        tiny.build_tokenizer().save_pretrained(tmp_path / "nf4")
        overrides = [f"model.name={tmp_path / 'nf4'}"]
    eco_dist.run(job, [*overrides, "method=sft", "train.epochs=0"])
    previous_umask = os.umask(0o027)
    try:
        assert "10 predictions of the export equal" in export_run(job["output"], tmp_path / "export", "--merge")
    finally:
        os.umask(previous_umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "export").iterdir()} == {0o640}
    assert "quantization_config" not in (tmp_path / "export" / "config.json").read_text()

    expected = load_file(base_directory / "model.safetensors")
    adapter = load_file(Path(job["output"], "adapter", ADAPTER_WEIGHTS))
    for key in (key for key in adapter if ".lora_A." in key):
        name = re.sub(r"^base_model\.model\.|\.lora_A", "", key)
        rounded = dequantize_4bit(*quantize_4bit(expected[name], quant_type="nf4", compress_statistics=True))
        expected[name] = rounded + 32 / 8 * adapter[key.replace("lora_A", "lora_B")] @ adapter[key]
    torch.testing.assert_close(load_file(tmp_path / "export" / "model.safetensors"), expected, rtol=0, atol=1e-5)


def test_exported_chat_template_gives_the_trained_prompt(job, tmp_path):
    model_directory = tiny.save_random_model("llama", tmp_path / "model")
    switch = "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
    tiny.build_tokenizer(tiny.CHAT_TEMPLATE + switch).save_pretrained(model_directory)
    eco_dist.run(job, [f"model.name={model_directory}", "method=sft", "train.epochs=0"])
    export_run(job["output"], tmp_path / "export")
    messages = [{"role": "user", "content": "Review: good tea"}]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "export")
    token_ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert token_ids == Saved(tmp_path / "export").codec.prompt_ids("good tea")
    assert tokenizer.decode(token_ids).endswith("<think></think>")
