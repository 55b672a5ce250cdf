"""TRL's SFT, DPO and CPO trainers on this project's token ids. Only their tokenization is replaced."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from trl.experimental.cpo import CPOConfig, CPOTrainer

from eco_dist.model.batching import Sample


def get_common_arguments(output_directory: Path, batch_size: int) -> dict[str, Any]:
    """Return the training arguments of every TRL peer, and clear the variables that would make it use DDP."""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # set by this project's trainer
        os.environ.pop(name, None)
    return {
        "output_dir": str(output_directory),
        "per_device_train_batch_size": batch_size,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 1,
        "gradient_checkpointing": False,
        "bf16": False,  # the weights already have their dtype, and autocast would only add work
        "use_cpu": not torch.cuda.is_available(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


class PretokenizedDpoTrainer(DPOTrainer):
    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        return dataset


class PretokenizedCpoTrainer(CPOTrainer):
    def tokenize_row(self, feature: dict[str, list[int]], model: Any = None) -> dict[str, list[int]]:
        prompt_ids, row = feature["prompt_input_ids"], {}
        for role in ("chosen", "rejected"):
            completion_ids = feature[f"{role}_completion_ids"]
            row[f"{role}_input_ids"] = prompt_ids + completion_ids
            row[f"{role}_labels"] = [-100] * len(prompt_ids) + completion_ids
            row[f"{role}_attention_mask"] = [1] * len(prompt_ids + completion_ids)
        return row


def build_sft_trainer(model: Any, tokenizer: Any, samples: Sequence[Sample], **arguments: Any) -> Any:
    """Return a trainer on the only completion of each of `samples`."""
    rows = [
        {"input_ids": prompt_ids + label_ids, "completion_mask": [0] * len(prompt_ids) + [1] * len(label_ids)}
        for prompt_ids, (label_ids,), *_ in samples
    ]
    config = SFTConfig(completion_only_loss=True, max_length=None, **arguments)
    return SFTTrainer(model, args=config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)


def build_dpo_trainer(model: Any, tokenizer: Any, samples: Sequence[Sample], **arguments: Any) -> Any:
    """Return a trainer that prefers each sample's slight error to its severe one, with `model` as the reference."""
    rows = [
        {"prompt_ids": prompt_ids, "chosen_ids": chain[1], "rejected_ids": chain[-1]}
        for prompt_ids, chain, *_ in samples
    ]
    config = DPOConfig(max_length=None, **arguments)
    return PretokenizedDpoTrainer(model, args=config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)


def build_cpo_trainer(model: Any, tokenizer: Any, samples: Sequence[Sample], **arguments: Any) -> Any:
    """Return a trainer that prefers each sample's label to its slight error."""
    rows = [
        {"prompt_input_ids": prompt_ids, "chosen_completion_ids": chain[0], "rejected_completion_ids": chain[1]}
        for prompt_ids, chain, *_ in samples
    ]
    config = CPOConfig(remove_unused_columns=False, **arguments)
    return PretokenizedCpoTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)


PREFERENCE_TRAINERS = {"dpo": build_dpo_trainer, "cpo": build_cpo_trainer}
