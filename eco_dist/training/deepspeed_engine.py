"""Initialization of DeepSpeed: its communication, the replicated or sharded model, and the engine."""

import logging
import os
from collections.abc import Callable
from typing import Any

import deepspeed
import torch
import torch.distributed
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from eco_dist.config import Job, ModelConfig
from eco_dist.model.lora import FlatLoraAdapter
from eco_dist.model.norms import fuse_norms
from eco_dist.model.value_head import ValueHead
from eco_dist.training.process_group import init_process_group
from eco_dist.training.trainer_config import TrainerConfig, build_deepspeed_config

ModelLoader = Callable[[ModelConfig, torch.dtype, torch.device | None], Any]


def init_deepspeed_communication(rank: int, world_size: int, timeout_minutes: float) -> None:
    """Initialize DeepSpeed's communication, on the existing process group or on a new one (`init_process_group`)."""
    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # its JIT build needs a compiler and 30 seconds
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_RANK="0")  # each rank has one visible GPU
    init_process_group(rank, world_size, None, timeout_minutes)
    deepspeed.init_distributed(torch.distributed.get_backend(), verbose=False)


def build_deepspeed_engine(job: Job, trainer_config: TrainerConfig, load_model: ModelLoader) -> Any:
    """Load the base model of `job` with `load_model`, attach its adapter, and return the DeepSpeed engine."""
    dtype = getattr(torch, trainer_config.dtype)
    if trainer_config.zero_stage == 3:
        # transformers shards weights while loading only as long as this object is referenced.
        _sharding_config = HfDeepSpeedConfig(build_deepspeed_config(job, trainer_config))
        try:
            model = load_model(job.model, dtype, None)
        finally:
            unset_hf_deepspeed_config()
    else:
        model = load_model(job.model, dtype, torch.device("cuda:0" if torch.cuda.is_available() else "cpu"))
    if trainer_config.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    fuse_norms(model)
    value_head = ValueHead(model) if job.method_spec.needs_value_head else None
    adapter = FlatLoraAdapter(model, job.lora, job.model.revision, value_head)
    optimizer = torch.optim.AdamW(
        [adapter.weights], eps=job.train.adam_epsilon, weight_decay=job.train.weight_decay, fused=True
    )
    deepspeed_config = build_deepspeed_config(job, trainer_config, adapter_size=len(adapter.weights))
    return deepspeed.initialize(model=model, optimizer=optimizer, config=deepspeed_config)[0]
