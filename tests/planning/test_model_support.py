"""The planner refuses a model that cannot be trained, and uses vLLM only for models that vLLM can serve."""

import copy
import math
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from eco_dist import UserError
from eco_dist.config import EngineConfig
from eco_dist.generation import vllm_support
from eco_dist.model.dimensions import ModelDimensions
from eco_dist.model.targets import get_decoder_layers
from eco_dist.planning.advice import make_plan
from eco_dist.planning.hardware import GB, Hardware, TokenLengths
from eco_dist.planning.memory import MemoryEstimator
from eco_dist.planning.prediction import PredictionPlanner
from eco_dist.preprocessing.job_loader import load_job
from tests.support import tiny
from tests.support.assertions import invoke_cli

LENGTHS = TokenLengths(shared_prefix=60, mean_review=30, mean_label=20, longest_prompt=200, longest_answer=96)
A6000 = Hardware((1,), 48 * GB)
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def build_dimensions(family, **settings):
    return ModelDimensions.from_config(AutoConfig.for_model(family, **tiny.FAMILIES.get(family, {}) | settings))


def plan_prediction(job, dimensions, lengths, hardware):
    return PredictionPlanner(EngineConfig.from_job(job), dimensions, lengths, hardware).plan(row_count=100)


@pytest.mark.parametrize("plan", [make_plan, plan_prediction])
@pytest.mark.parametrize(
    ("family", "settings", "overrides", "reason"),
    [
        ("llama", {}, ["model.dtype=float32"], "need bfloat16 on a GPU"),
        ("llama", {"quantization_config": NF4}, [], "cannot load 4-bit"),
        pytest.param("bloom", {}, [], "does not support LoRA for BloomForCausalLM", marks=pytest.mark.exhaustive),
        pytest.param("mamba", {}, [], "does not support MambaForCausalLM", marks=pytest.mark.exhaustive),
    ],
)
def test_auto_plans_the_embedded_engine_where_vllm_is_refused(plan, family, settings, overrides, reason, request):
    if family != "llama":
        request.getfixturevalue("vllm_on_cpu")
    dimensions, overrides = build_dimensions(family, **settings), ["model.dtype=auto", *overrides]
    assert (
        plan(load_job("quickstart", [*overrides, "generate.engine=auto"]), dimensions, LENGTHS, A6000).placement
        == "embedded"
    )
    with pytest.raises(UserError, match=reason):
        plan(load_job("quickstart", [*overrides, "generate.engine=vllm"]), dimensions, LENGTHS, A6000)


@pytest.mark.exhaustive
def test_listed_architectures_support_lora_in_the_installed_vllm(vllm_on_cpu):
    code = (
        "from eco_dist.generation.vllm_support import *\n"
        "for name in KNOWN_LORA_ARCHITECTURES: assert query_registry(name) == VllmSupport.WITH_LORA, name"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert vllm_support.get_vllm_support("Phi3ForCausalLM") == vllm_support.VllmSupport.WITH_LORA


@pytest.mark.parametrize(
    ("quantization", "name"),
    [
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "awq", "bits": 4}, "awq"),
        (NF4 | {"bnb_4bit_quant_type": "fp4"}, "bitsandbytes fp4"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes int8"),
    ],
)
def test_plan_refuses_stored_quantization_other_than_nf4(quantization, name, tmp_path):
    AutoConfig.for_model("llama", **tiny.FAMILIES["llama"], quantization_config=quantization).save_pretrained(tmp_path)
    result = invoke_cli("plan", "quickstart", f"model.name={tmp_path}")
    assert result.exit_code == 2 and f"is stored quantized ({name})" in result.stderr


def test_stored_nf4_weights_are_sized_like_weights_quantized_on_load():
    def compute_weight_bytes(dimensions, *overrides):
        return MemoryEstimator(
            load_job("quickstart", overrides), dimensions, LENGTHS, "bfloat16", on_gpu=True
        ).weight_bytes

    stored = compute_weight_bytes(build_dimensions("llama", quantization_config=NF4))
    assert stored == compute_weight_bytes(build_dimensions("llama"), "model.quantization=4bit")
    partly_quantized = build_dimensions(
        "llama", quantization_config=NF4 | {"llm_int8_skip_modules": ["model.layers.0.mlp"]}
    )
    assert stored < compute_weight_bytes(partly_quantized) < compute_weight_bytes(build_dimensions("llama"))


def test_kv_cache_follows_per_layer_head_sizes():
    dimensions = build_dimensions("gemma4_text")  # 25 layers with heads of size 256, and 5 with 512
    memory = MemoryEstimator(load_job("quickstart"), dimensions, LENGTHS, "bfloat16", on_gpu=True)
    assert memory.estimate_kv_cache(1) == 2 * 4 * (25 * 256 + 5 * 512) * 2


@pytest.mark.parametrize("gpu_memory_gb", [32, 48, 80])
def test_hybrid_model_gets_cache_blocks_for_all_its_sequences(gpu_memory_gb):
    """Qwen3.5-9B has 24 recurrent layers and 8 with attention, which vLLM puts in 4 cache groups of 8 layers."""
    job = load_job("quickstart", ["model.dtype=auto", "generate.engine=vllm"])
    options = make_plan(job, build_dimensions("qwen3_5_text"), LENGTHS, Hardware((1,), gpu_memory_gb * GB)).vllm_options
    state_bytes, kv_bytes_per_token = 32 * 128 * 128 * 4 + 8192 * 3 * 2, 2 * 4 * 256 * 2
    block_tokens = 16 * math.ceil(state_bytes / kv_bytes_per_token / 16)
    block_count = options["kv_cache_memory_bytes"] // (8 * block_tokens * kv_bytes_per_token)
    assert 16 <= options["max_num_seqs"] <= block_count // 4
    assert options["max_num_batched_tokens"] >= block_tokens


@pytest.mark.parametrize(
    ("family", "module_names"),
    [
        ("llama", []),
        ("mixtral", ["mlp"]),
        ("gpt_oss", ["mlp"]),
        ("qwen3_5", ["linear_attn", "input_layernorm", "post_attention_layernorm"]),
    ],
)
def test_traced_activations_match_those_of_a_real_forward_pass(family, module_names):
    config = AutoConfig.for_model(family, **copy.deepcopy(tiny.RELEASED_FAMILIES[family]))
    dimensions = ModelDimensions.from_config(config)
    layer = get_decoder_layers(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))[0].requires_grad_(False)
    token_count, saved_tensors = 64, []
    with torch.autograd.graph.saved_tensors_hooks(saved_tensors.append, lambda _: None):
        for name in module_names:
            layer.get_submodule(name)(torch.randn(1, token_count, 64, dtype=torch.bfloat16, requires_grad=True))
    bytes_by_address = {
        tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in saved_tensors
    }
    for weight in layer.parameters():
        bytes_by_address.pop(weight.data_ptr(), None)
    expected = sum(bytes_by_address.values()) / token_count
    assert dimensions.extra_activation_bytes[0] == pytest.approx(expected, rel=0.1)
    assert dimensions.needs_padded_batches == (family == "qwen3_5")


def test_zero_3_plan_for_experts_uses_gradient_checkpointing():
    """Without it, autograd keeps the gathered experts of all layers on each GPU: 84 GB for Mixtral 8x7B."""
    dimensions, hardware = ModelDimensions.from_config(AutoConfig.for_model("mixtral")), Hardware((8,), 48 * GB)
    job = load_job("quickstart", ["model.dtype=auto"])
    trainer_config = make_plan(job, dimensions, LENGTHS, hardware).trainer_config
    assert (trainer_config.zero_stage, trainer_config.gradient_checkpointing) == (3, True)
    with pytest.raises(UserError, match=r"would fit with auto for cluster\.gradient_checkpointing"):
        make_plan(job.with_updates(cluster={"gradient_checkpointing": False}), dimensions, LENGTHS, hardware)
