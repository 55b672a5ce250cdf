"""The start-up check that the vLLM engines and the trainer compute the same log-probabilities under an adapter.

vLLM ignores adapter weights that match none of its modules without an error. The check therefore builds one probe
adapter for each group of modules, nonzero in that group alone, and requires vLLM to reproduce the probe's effect.
Importing this module imports no torch.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path

from eco_dist.distributed.worker_groups import WorkerGroups
from eco_dist.errors import UserError
from eco_dist.generation.interface import Engine, VllmWorker
from eco_dist.model.codec import TokenIds
from eco_dist.preprocessing.tokenization import TokenizedData
from eco_dist.runs import layout
from eco_dist.training.interface import Probe, Trainer
from eco_dist.training.metrics import compute_difference
from eco_dist.utils.logs import get_logger

logger = get_logger(__name__)

SEQUENCE_COUNT = 2
MAX_SEQUENCE_TOKENS = 128
# Differences are the mean absolute difference of a token's log-probability, in nats.
MAX_BASE_DIFFERENCE = {"float32": 0.02, "bfloat16": 0.4}
# A probe's tolerance is this fraction of its effect, plus a multiple of the difference under a zero adapter.
EFFECT_TOLERANCE = {"float32": 0.02, "bfloat16": 0.15}
ROUNDING_MULTIPLE = 3
_ADVICE = "Set generate.engine=embedded, which decodes with the trainer's own model"


def check_engine_parity(workers: WorkerGroups, tokens: TokenizedData, run_directory: Path) -> None:
    """Raise UserError unless every engine of `workers` matches its ranks on the first training examples in `tokens`.

    The probe adapters are written below `run_directory`, which all nodes see, and removed again. The trainer's
    weights, optimizer state and random state are not changed.
    """
    examples = zip(tokens.prompts["train"][:SEQUENCE_COUNT], tokens.labels, strict=False)
    # The last token is dropped, since vLLM must be able to generate one more.
    sequences: list[TokenIds] = [(prompt + label[:-1])[:MAX_SEQUENCE_TOKENS] for prompt, label in examples]
    probe_directory = run_directory / layout.ENGINE_PARITY
    shutil.rmtree(probe_directory, ignore_errors=True)  # left by a process that was killed during the check
    try:
        trainers = workers.activate_trainers()
        probes = trainers.execute_all(Trainer.write_probes, sequences, probe_directory)[0]
        engines = workers.activate_engines()
        differences = []
        for probe in probes:
            engines.execute_all(Engine.load_adapter, probe.adapter_path)
            results = engines.execute_all(VllmWorker.compute_token_log_probs, sequences)
            differences.append(max(compute_difference(probe.log_probs, result) for result in results))
    finally:
        shutil.rmtree(probe_directory, ignore_errors=True)
    validate_differences(probes, differences, workers.plan.trainer_config.dtype)
    logger.info(
        f"vLLM matches the trainer under {len(probes) - 1} probe adapters, within {max(differences):.2g} nats per token"
    )


def validate_differences(probes: Sequence[Probe], differences: Sequence[float], dtype: str) -> None:
    """Raise UserError if an engine's difference from a probe exceeds rounding in `dtype`. `probes[0]` is all zeros."""
    base_difference = differences[0]
    if not base_difference <= MAX_BASE_DIFFERENCE[dtype]:  # also true for NaN
        raise UserError(
            f"generate.engine: vLLM and the trainer disagree on the base model: log-probabilities differ by "
            f"{base_difference:.3g} nats per token, and the limit in {dtype} is {MAX_BASE_DIFFERENCE[dtype]}. {_ADVICE}"
        )
    failures = []
    for probe, difference in zip(probes[1:], differences[1:], strict=True):
        effect = compute_difference(probe.log_probs, probes[0].log_probs)
        if not difference <= EFFECT_TOLERANCE[dtype] * effect + ROUNDING_MULTIPLE * base_difference + 1e-4:
            failures.append(f"{probe.module_group} (difference {difference:.3g}, adapter effect {effect:.3g})")
    if failures:
        raise UserError(
            "generate.engine: vLLM ignores or misapplies LoRA weights. Its log-probabilities, in nats per token, "
            f"disagree with the trainer's for {', '.join(failures)}. "
            f"{_ADVICE}, or leave these modules out of lora.target_modules"
        )
