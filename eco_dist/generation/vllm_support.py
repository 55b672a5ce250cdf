"""Whether vLLM can serve a model architecture, for the planner. Only a subprocess imports vLLM."""

import importlib.util
import subprocess
import sys
from enum import IntEnum
from functools import cache

# Importing vLLM takes seconds, so the common architectures are listed. A test checks them against vLLM's registry.
KNOWN_LORA_ARCHITECTURES = frozenset(
    {
        "Gemma3ForCausalLM",
        "Gemma3ForConditionalGeneration",
        "Gemma4ForCausalLM",
        "Gemma4ForConditionalGeneration",
        "GptOssForCausalLM",
        "Llama4ForCausalLM",
        "Llama4ForConditionalGeneration",
        "LlamaForCausalLM",
        "MistralForCausalLM",
        "MixtralForCausalLM",
        "Qwen2ForCausalLM",
        "Qwen3ForCausalLM",
        "Qwen3MoeForCausalLM",
        "Qwen3_5ForCausalLM",
        "Qwen3_5ForConditionalGeneration",
    }
)


class VllmSupport(IntEnum):
    """The values are the exit codes of the subprocess."""

    UNKNOWN = 1  # vLLM cannot be imported here, as on some login nodes
    WITH_LORA = 10
    WITHOUT_LORA = 11
    UNREGISTERED = 12  # vLLM then tries its Transformers backend, which supports LoRA
    REMOVED = 13


@cache
def get_vllm_support(architecture: str) -> VllmSupport:
    """Return the installed vLLM's support for the transformers class name `architecture`."""
    if architecture in KNOWN_LORA_ARCHITECTURES:
        return VllmSupport.WITH_LORA
    if not importlib.util.find_spec("vllm"):
        return VllmSupport.UNKNOWN
    # The import changes environment variables and logs to stdout. -P keeps this directory off the module path.
    exit_code = subprocess.run([sys.executable, "-P", __file__, architecture], capture_output=True).returncode
    return VllmSupport(exit_code) if exit_code in VllmSupport else VllmSupport.UNKNOWN


def query_registry(architecture: str) -> VllmSupport:
    """Import vLLM and look `architecture` up in its model registry."""
    from vllm.model_executor.models import registry, supports_lora

    if registered := registry.ModelRegistry.models.get(architecture):
        return VllmSupport.WITH_LORA if supports_lora(registered.load_model_cls()) else VllmSupport.WITHOUT_LORA
    was_removed = architecture in registry._PREVIOUSLY_SUPPORTED_MODELS | registry._OOT_SUPPORTED_MODELS
    return VllmSupport.REMOVED if was_removed else VllmSupport.UNREGISTERED


if __name__ == "__main__":
    sys.exit(query_registry(sys.argv[1]))
