"""The layouts that the self-test runs, and which of them a node supports."""

from dataclasses import dataclass

from eco_dist.diagnostics.tiny_job import MAX_TENSOR_PARALLEL


@dataclass(frozen=True)
class Node:
    """The capabilities of this node that decide which scenarios can run."""

    gpu_count: int
    has_ray: bool
    has_vllm: bool
    has_bfloat16: bool
    all_reduce_works: bool
    requests_vllm: bool = False  # generate.engine is vllm, so the user has a build of it that runs without a GPU

    @property
    def rank_count(self) -> int:
        """One rank for each GPU, or two on a CPU. Several need Ray and a working all-reduce."""
        return (self.gpu_count or 2) if self.has_ray and self.all_reduce_works else 1


@dataclass(frozen=True)
class Scenario:
    """One layout of trainers and engines."""

    name: str
    zero_stage: int = 2
    offload: bool = False
    uses_vllm: bool = False
    uses_sleep_mode: bool = False  # the engines and the ranks use the same GPUs alternately
    tensor_parallel: bool = False

    def find_skip_reason(self, node: Node) -> str | None:
        """Return why `node` cannot run this scenario, or None if it can."""
        needs_gpu = self.offload or self.uses_sleep_mode or (self.uses_vllm and not node.requests_vllm)
        has_several_gpu_ranks = min(node.gpu_count, node.rank_count) >= 2
        reasons = {
            "vLLM is not installed": self.uses_vllm and not node.has_vllm,
            "Ray is not installed": self.uses_vllm and not node.has_ray,
            "there is no GPU": needs_gpu and not node.gpu_count,
            "vLLM's LoRA needs a GPU with bfloat16": self.uses_vllm and node.gpu_count and not node.has_bfloat16,
            "it needs two GPUs and a working all-reduce": self.tensor_parallel and not has_several_gpu_ranks,
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def build_overrides(self, node: Node) -> list[str]:
        """Return the KEY=VALUE overrides that select this layout on `node`."""
        cluster: dict[str, object] = {
            "gpus": min(node.gpu_count, node.rank_count),
            "workers": node.rank_count,
            "zero": self.zero_stage,
            "offload": str(self.offload).lower(),
            "gradient_checkpointing": str(self.zero_stage == 3).lower(),
        }
        if self.uses_vllm:
            sizes = [size for size in (2, 4, MAX_TENSOR_PARALLEL) if size <= node.rank_count and self.tensor_parallel]
            cluster |= {"placement": "shared", "tensor_parallel": max(sizes, default=1)}
        engine = "vllm" if self.uses_vllm else "embedded"
        return [*(f"cluster.{key}={value}" for key, value in cluster.items()), f"generate.engine={engine}"]


SCENARIOS = (
    Scenario("ZeRO-2"),
    Scenario("ZeRO-3", zero_stage=3),
    Scenario("ZeRO-3 offload", zero_stage=3, offload=True),
    Scenario("vLLM with LoRA", uses_vllm=True),
    Scenario("vLLM sleep mode", uses_vllm=True, uses_sleep_mode=True),
    Scenario("vLLM tensor parallel", zero_stage=3, uses_vllm=True, uses_sleep_mode=True, tensor_parallel=True),
)
