"""The self-test's job: the sample reviews, and a random Llama with its own tokenizer. Nothing is downloaded."""

from collections.abc import Sequence
from pathlib import Path

from eco_dist.config import Job
from eco_dist.errors import UserError
from eco_dist.preprocessing.job_loader import load_job
from eco_dist.tasks import TASKS
from eco_dist.utils.files import PACKAGE_DATA_DIRECTORY

MAX_TENSOR_PARALLEL = 8
VOCABULARY_SIZE = 1024
_SAMPLE_DIRECTORY = PACKAGE_DATA_DIRECTORY / "jobs" / "sample"
_OVERRIDABLE_SECTIONS = ("cluster", "slurm", "generate", "output")
# vLLM's attention kernels take a head size of 64, and every dimension divides over MAX_TENSOR_PARALLEL GPUs.
_DIMENSIONS = {
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "max_position_embeddings": 1024,
}


def load_tiny_job(model_directory: Path, overrides: Sequence[str]) -> Job:
    """Return the job that trains the model in `model_directory`, with the user's KEY=VALUE `overrides`."""
    for override in overrides:
        if (key := override.partition("=")[0]).partition(".")[0] not in _OVERRIDABLE_SECTIONS:
            raise UserError(f"{key}: `eco doctor` takes only these keys: {', '.join(_OVERRIDABLE_SECTIONS)}")
    values = {
        "model": {"name": str(model_directory)},
        "data": {split: str(_SAMPLE_DIRECTORY / f"{split}.jsonl") for split in ("train", "test")},
        "train": {"warmup_epochs": 3, "epochs": 1, "batch_size": 16, "learning_rate": 5e-3, "keep": "last"},
        "pairs": {"beams": 3},
        "predict": {"beams": 1},
        "cluster": {"restarts": 0, "timeout_minutes": 5},
        "slurm": {"time": "30"},
        "output": "runs/self-test",
    }
    job = load_job(values, ["data.limit=48", *overrides])
    if job.cluster.address:
        raise UserError("cluster.address: `eco doctor` checks this node. Run it on the node, or send it with --slurm")
    return job


def save_tiny_model(directory: Path) -> None:
    """Write a seeded random Llama, and a tokenizer that is trained on the sample reviews, to `directory`."""
    import torch
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    transformers.utils.logging.disable_progress_bar()
    texts = [TASKS["pair"].template, *(_SAMPLE_DIRECTORY / "train.jsonl").read_text(encoding="utf-8").splitlines()]
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(texts, VOCABULARY_SIZE, min_frequency=1, show_progress=False, special_tokens=["</s>"])
    directory.mkdir(parents=True, exist_ok=True)
    backend.save(tokenizer_file := str(directory / "tokenizer.json"))
    transformers.PreTrainedTokenizerFast(tokenizer_file=tokenizer_file, eos_token="</s>").save_pretrained(directory)

    # LoRA leaves the output layer frozen, so its rows must be long enough for confident predictions.
    config = transformers.LlamaConfig(
        **_DIMENSIONS, vocab_size=VOCABULARY_SIZE, initializer_range=0.05, bos_token_id=None, eos_token_id=0
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(directory)
