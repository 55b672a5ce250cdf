"""Worker classes that tests load into Ray actors, to inspect an actor's arguments, environment and memory."""

import json
import os
import time
from pathlib import Path

import ray
import torch

from eco_dist.model.loading import load_base_model
from eco_dist.training.offload import get_frozen_tensors
from eco_dist.training.worker import TrainingWorker
from tests.support.tensor_memory import measure_live_bytes


class RecordingWorker:
    """Replaces a trainer or an engine, and logs the start and the end of each call."""

    def __init__(self, config, *arguments):
        self.log_path = Path(config.cluster.environment["CALL_LOG_PATH"])
        self.role = "engine" if isinstance(arguments[0], str) else "rank"
        self.argument = arguments[1]  # an engine's options, or a trainer's rank
        self._log_call("start")

    def _log_call(self, method_name):
        for boundary in ("start", "end"):
            with self.log_path.open("a") as stream:
                stream.write(json.dumps([self.role, method_name, boundary]) + "\n")
            time.sleep(0.05)

    def __getattr__(self, method_name):
        return lambda *_: self._log_call(method_name)

    def get_placement(self):
        return {"node": ray.get_runtime_context().get_node_id(), "argument": self.argument, **os.environ}


class MemoryProbeWorker(TrainingWorker):
    def __init__(self, *arguments):
        super().__init__(*arguments, load_model=self._load_and_measure)

    def _load_and_measure(self, *arguments):
        base = load_base_model(*arguments)
        self.bytes_after_loading = measure_live_bytes()
        return base

    def measure_memory(self):
        """Return the bytes of all tensors just after loading, of all tensors now, and of the offloadable ones."""
        assert torch.distributed.get_world_size() == int(os.environ["WORLD_SIZE"]) and os.environ["LOCAL_RANK"] == "0"
        frozen_bytes = sum(tensor.nbytes for tensor in get_frozen_tensors(self.model))
        return self.bytes_after_loading, measure_live_bytes(), frozen_bytes


class ReusableWorker(TrainingWorker):
    def reinitialize(self, job, trainer_config):
        """Load another job in the same process and process group."""
        self.close()
        self.__init__(job, trainer_config, self.rank)


def create_cpu_engine(*arguments):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM would look for the logical GPU's driver
    from eco_dist.generation.vllm_engine import VllmEngine

    return VllmEngine(*arguments)
