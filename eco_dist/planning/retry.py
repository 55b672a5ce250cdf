"""The plan for a restart after a worker ran out of memory."""

from dataclasses import replace

from eco_dist.config import EngineConfig, Job
from eco_dist.errors import DecodingOutOfMemory, RunError, TrainingOutOfMemory
from eco_dist.model.dimensions import ModelDimensions
from eco_dist.planning.engine_memory import EngineMemoryEstimator
from eco_dist.planning.hardware import GB, TokenLengths
from eco_dist.planning.plan import Plan

_LOWER_GPU_MEMORY_HINT = "lower cluster.gpu_memory_gb to the free GPU memory, and run again"


def reduce_memory_use(
    plan: Plan, error: TrainingOutOfMemory, job: Job, dimensions: ModelDimensions, lengths: TokenLengths
) -> tuple[Plan, str]:
    """Halve the allocation of `plan` that caused `error`: the KV cache while decoding, or else the micro-batch.

    Returns the new plan and a description of the change. Raises RunError if that allocation is at its minimum.
    """
    is_decoding = isinstance(error, DecodingOutOfMemory)
    if is_decoding and plan.placement != "embedded":
        return _halve_vllm_cache(plan, error, EngineConfig.from_job(job), dimensions, lengths)
    micro_batch_tokens, cache_tokens = plan.trainer_config.micro_batch_tokens, plan.trainer_config.cache_tokens
    # The embedded engine caches at least a micro-batch. That is halved last, since its size decides the dropout masks.
    if is_decoding and cache_tokens > micro_batch_tokens:
        trainer_config = replace(plan.trainer_config, cache_tokens=max(cache_tokens // 2, micro_batch_tokens))
        change = f"a KV cache of {trainer_config.cache_tokens} tokens"
    elif micro_batch_tokens > lengths.shared_prefix + 1:
        trainer_config = replace(
            plan.trainer_config, micro_batch_tokens=micro_batch_tokens // 2, cache_tokens=cache_tokens // 2
        )
        change = f"micro-batches of {trainer_config.micro_batch_tokens} tokens"
    else:
        remedy = "Lower pairs.beams and predict.beams" if is_decoding else "Set cluster.gradient_checkpointing=true"
        raise RunError(
            f"out of memory with one example per micro-batch. {remedy}, or {_LOWER_GPU_MEMORY_HINT}. {error}"
        )
    return replace(plan, trainer_config=trainer_config), change


def _halve_vllm_cache(
    plan: Plan, error: TrainingOutOfMemory, config: EngineConfig, dimensions: ModelDimensions, lengths: TokenLengths
) -> tuple[Plan, str]:
    """Halve vLLM's KV cache and its concurrent sequences, whose logits are allocated outside that cache."""
    options = plan.vllm_options
    if "kv_cache_memory_bytes" in config.generate.vllm:
        raise RunError(f"vLLM ran out of memory. Lower generate.vllm.kv_cache_memory_bytes, and run again. {error}")
    cache_bytes = options.get("kv_cache_memory_bytes", 0) // 2
    memory = EngineMemoryEstimator(config, dimensions, plan.trainer_config.dtype)
    if cache_bytes < memory.estimate_kv_cache(2 * lengths.max_sequence, plan.tensor_parallel):
        raise RunError(f"vLLM ran out of memory with its smallest KV cache: {_LOWER_GPU_MEMORY_HINT}. {error}")
    options = options | {"kv_cache_memory_bytes": cache_bytes, "max_num_seqs": max(1, options["max_num_seqs"] // 2)}
    return replace(plan, vllm_options=options), f"a KV cache of {cache_bytes / GB:.2f} GB for vLLM"
