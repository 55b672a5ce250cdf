"""The part of planning that training and prediction share: the layouts of vLLM engines and their arguments."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from eco_dist.config import EngineConfig
from eco_dist.errors import UserError
from eco_dist.generation.vllm_support import VllmSupport, get_vllm_support
from eco_dist.model.dimensions import ModelDimensions
from eco_dist.planning.engine_memory import EngineMemoryEstimator
from eco_dist.planning.hardware import GB, Hardware, TokenLengths
from eco_dist.planning.plan import MAX_SHARD_PROMPTS, Placement

USABLE_GPU_FRACTION = 0.92  # the rest is lost to fragmentation, and to ECC where it is enabled
CUDA_CONTEXT_BYTES = 1 * GB  # for each process on a GPU, including NCCL's buffers
VLLM_WORKSPACE_BYTES = 2.5 * GB  # activations, CUDA graphs and the sampler
PROCESS_HOST_BYTES = 3 * GB  # host memory for Python, torch and CUDA's libraries
MIN_KV_CACHE_TOKENS = 4096
MIN_SEQUENCES, MAX_SEQUENCES = 16, 256  # that a vLLM engine runs concurrently


@dataclass(frozen=True)
class Layout:
    """The numbers of ranks and engines of a candidate plan, and their placement on the GPUs."""

    placement: Placement
    world_size: int
    engine_count: int = 0
    tensor_parallel: int = 1

    @property
    def gpu_count(self) -> int:
        engine_gpu_count = self.engine_count * self.tensor_parallel
        if self.placement == "separate":
            return self.world_size + engine_gpu_count
        return max(self.world_size, engine_gpu_count)


class EnginePlanner:
    """The base class of the planners of a model of `dimensions`, for sequences of `lengths`, on `hardware`."""

    def __init__(
        self, config: EngineConfig, dimensions: ModelDimensions, lengths: TokenLengths, hardware: Hardware
    ) -> None:
        self.config = config
        self.cluster = config.cluster
        self.dimensions = dimensions
        self.lengths = lengths
        self.hardware = hardware
        self.gpu_count = sum(hardware.gpus_by_node)
        self.gpu_memory_bytes = hardware.gpu_memory or 0
        self.usable_gpu_bytes = USABLE_GPU_FRACTION * self.gpu_memory_bytes
        native_dtype = "bfloat16" if hardware.native_bfloat16 else "float32"
        self.dtype = native_dtype if config.model.dtype == "auto" else config.model.dtype
        self.memory = EngineMemoryEstimator(config, dimensions, self.dtype)

    @cached_property
    def vllm_incompatibility(self) -> str | None:
        """The reason why vLLM cannot serve this model on this hardware, or None if it can."""
        dimensions, architecture = self.dimensions, self.dimensions.architecture
        if not self.hardware.has_vllm:
            return "vLLM is not installed (it is in the `gpu` extra)"
        if self.memory.is_quantized:
            return "vLLM cannot load 4-bit bitsandbytes weights"
        if self.gpu_count and self.dtype == "float32":
            return "vLLM's LoRA kernels need bfloat16 on a GPU, and model.dtype gives float32"
        if dimensions.linears.includes_non_selectable(self.config.lora.target_modules):
            return "vLLM cannot load an all-linear adapter, which includes vision towers, routers or experts"
        if permuted := sorted({module.suffix for module in self.memory.lora_targets if module.is_permuted_by_vllm}):
            return f"vLLM misapplies LoRA on {', '.join(permuted)} (lora.target_modules) of {architecture}"
        support = get_vllm_support(architecture)
        if support == VllmSupport.WITHOUT_LORA:
            return f"vLLM does not support LoRA for {architecture}"
        if support == VllmSupport.REMOVED or (
            support == VllmSupport.UNREGISTERED and not dimensions.has_attention_interface
        ):
            return f"vLLM does not support {architecture}"
        return None

    def _can_use_vllm(self) -> bool:
        """Return whether a layout may have vLLM engines. Raise UserError if `engine: vllm` cannot work."""
        engine = self.config.generate.engine
        if engine == "vllm" and self.vllm_incompatibility:
            raise UserError(f"generate.engine: {self.vllm_incompatibility}. Set generate.engine to auto or embedded")
        return engine == "vllm" or (engine == "auto" and self.gpu_count > 0 and not self.vllm_incompatibility)

    def _iter_vllm_layouts(self, world_size: int) -> Iterator[Layout]:
        """Yield the colocated layouts, then those with separate GPUs, each by increasing tensor parallelism."""
        cluster = self.cluster
        max_engines_by_size = {
            size: sum(node_gpu_count // size for node_gpu_count in self.hardware.gpus_by_node)
            for size in list_choices(cluster.tensor_parallel, [1, 2, 4, 8])
            if self._supports_tensor_parallel(size)
        }
        if cluster.placement != "separate":
            for size, max_engines in max_engines_by_size.items():
                engine_count = resolve_auto(cluster.engines, max_engines)
                if 0 < engine_count <= max_engines:
                    yield Layout("shared", world_size, engine_count, size)
                    yield Layout("turns", world_size, engine_count, size)
        if cluster.placement != "shared":
            for size, max_engines in max_engines_by_size.items():
                # Training takes most of the time, so it gets three quarters of the GPUs.
                engine_count = resolve_auto(cluster.engines, max(1, self.gpu_count // 4 // size))
                rank_count = resolve_auto(cluster.workers, min(world_size, self.gpu_count - engine_count * size))
                if rank_count > 0 and engine_count <= max_engines:
                    yield Layout("separate", rank_count, engine_count, size)

    def _supports_tensor_parallel(self, size: int) -> bool:
        """Return whether `size` GPUs can split the query heads, and split or replicate each layer's KV heads."""
        return self.dimensions.head_count % size == 0 and all(
            kv_head_count % size == 0 or size % kv_head_count == 0 for kv_head_count, _ in self.dimensions.kv_shapes
        )

    def _get_model_options(self) -> dict[str, Any]:
        """Return the arguments to `vllm.LLM` that do not depend on the device."""
        options: dict[str, Any] = {"max_model_len": self.lengths.max_sequence}
        if self.dimensions.linears.has_experts:  # by default vLLM reserves LoRA weights and kernels for every expert
            options["lora_target_modules"] = sorted({module.suffix for module in self.memory.lora_targets})
        return options

    def _size_vllm_engine(self, layout: Layout, available_bytes: float) -> tuple[float, dict[str, Any]]:
        """Return the bytes of an engine on each of its GPUs, and the arguments that limit `vllm.LLM` to them.

        The result exceeds `available_bytes` if the minimum KV cache does not fit.
        """
        tensor_parallel, lengths, memory = layout.tensor_parallel, self.lengths, self.memory
        fixed_bytes = memory.weight_bytes / tensor_parallel + VLLM_WORKSPACE_BYTES
        state_bytes = memory.compute_sequence_state_bytes(tensor_parallel)
        min_tokens = max(MIN_KV_CACHE_TOKENS, 2 * lengths.max_sequence)
        min_cache_bytes = memory.estimate_kv_cache(min_tokens, tensor_parallel) + MIN_SEQUENCES * state_bytes
        # A whole shard, so that later beam groups hit the prefix cache. The 32 tokens pad two of vLLM's blocks of 16.
        shard_tokens = lengths.shared_prefix + MAX_SHARD_PROMPTS * (lengths.mean_review + lengths.mean_label + 32)
        max_cache_bytes = memory.estimate_kv_cache(shard_tokens, tensor_parallel) + MAX_SEQUENCES * state_bytes
        cache_bytes = math.floor(max(min_cache_bytes, min(max_cache_bytes, available_bytes - fixed_bytes - 1)))
        engine_bytes = fixed_bytes + cache_bytes
        return engine_bytes, {
            "tensor_parallel_size": tensor_parallel,
            "distributed_executor_backend": "mp" if tensor_parallel > 1 else "uni",  # in an actor, the default is Ray
            "kv_cache_memory_bytes": cache_bytes,
            # A fraction of the physical GPU memory. vLLM refuses to start if less is free.
            "gpu_memory_utilization": round(
                engine_bytes / max(self.gpu_memory_bytes, self.hardware.physical_gpu_memory), 3
            ),
            # For a hybrid model, vLLM refuses more sequences than cache blocks, and a batch smaller than a block.
            "max_num_seqs": min(MAX_SEQUENCES, int(cache_bytes // state_bytes)) if state_bytes else MAX_SEQUENCES,
            "max_num_batched_tokens": max(2048, memory.compute_hybrid_block_tokens(tensor_parallel)),
            "enable_sleep_mode": layout.placement == "turns",
        }

    def _compute_thread_count(self, layout: Layout) -> int:
        """Divide the cores among the workers, since more threads than cores make a step several times slower."""
        cpus_by_node = self.hardware.cpus_by_node
        if self.gpu_count:
            return max(1, min(4, min(cpus_by_node) // max(self.hardware.gpus_by_node)))
        feasible_counts = (
            thread_count
            for thread_count in range(1, max(cpus_by_node) + 1)
            if sum(cpu_count // thread_count for cpu_count in cpus_by_node) >= layout.gpu_count
        )
        return max(feasible_counts, default=1)


def list_choices[T](setting: Any, auto_choices: list[T]) -> list[T]:
    """Return the values to try for a job key: `auto_choices` if its `setting` is `auto`, or else only `setting`."""
    return auto_choices if setting == "auto" else [setting]


def resolve_auto(setting: int | str, auto_value: int) -> int:
    """Return the `setting` of an integer job key, or `auto_value` if it is `auto`."""
    return auto_value if isinstance(setting, str) else setting
