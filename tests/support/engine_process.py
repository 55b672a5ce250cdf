"""A real vLLM engine in a child process. vLLM cannot share a process with a trainer or with an earlier engine."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

_engines = []  # holds the engine in the child process


def _create_engine(*arguments):
    from eco_dist.generation.vllm_engine import VllmEngine

    # With these instruction sets, vLLM would call bfloat16 operators that vllm_cpu_worker does not supply.
    torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False
    _engines.append(VllmEngine(*arguments))


def _call_engine(method_name, *arguments):
    return getattr(_engines[0], method_name)(*arguments)


class EngineProcess:
    """Takes the arguments of VllmEngine, and forwards its method_name calls."""

    def __init__(self, *arguments):
        context = multiprocessing.get_context("forkserver")  # so that vLLM is imported once for all engines
        context.set_forkserver_preload(["eco_dist.generation.vllm_engine", "vllm.v1.worker.gpu.model_runner"])
        self._executor = ProcessPoolExecutor(1, context)
        self._executor.submit(_create_engine, *arguments).result()

    def __getattr__(self, method_name):
        return lambda *arguments: self._executor.submit(_call_engine, method_name, *arguments).result()

    def close(self):
        self._executor.shutdown()
