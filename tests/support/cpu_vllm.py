"""The settings that run vLLM's CUDA wheel on a CPU. The worker class needs the repository root on PYTHONPATH."""

ENVIRONMENT = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_CI_ENV": "1", "TRITON_INTERPRET": "1"}
OPTIONS = {
    "worker_cls": "tests.support.vllm_cpu_worker.Worker",
    "enforce_eager": True,
    "block_size": 32,
    "compilation_config": {"custom_ops": ["none"]},
}
