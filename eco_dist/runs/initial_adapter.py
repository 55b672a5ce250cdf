"""`model.adapter`: the run, export or PEFT directory whose LoRA weights initialize a job."""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import safe_open

from eco_dist.config import Job
from eco_dist.errors import UserError
from eco_dist.model.adapter_files import find_adapter_directory
from eco_dist.model.fingerprint import ModelFingerprint, fingerprint_model
from eco_dist.runs import layout
from eco_dist.runs.record import RunRecord
from eco_dist.runs.task_files import load_task, read_task_record
from eco_dist.runs.validation import (
    find_safetensors_error,
    read_validated_prompt,
    validate_adapter,
    validate_task_files,
)
from eco_dist.tasks import Task
from eco_dist.utils.files import atomic_write, read_json, read_json_object

# PEFT options that change how the weights are applied.
_UNSUPPORTED_OPTIONS = (
    "use_rslora",
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "alora_invocation_tokens",
    "layer_replication",
)
# The files of the source run or export that a job reads.
_SOURCE_FILES = (
    layout.PROMPT,
    layout.TASK_RECORD,
    layout.TASK_CODE,
    layout.LENGTHS,
    layout.TRAIN_HASHES,
    layout.RUN_RECORD,
    layout.EXPORT_RECORD,
)


@dataclass(frozen=True)
class InitialAdapter:
    adapter_directory: Path  # the PEFT directory
    peft_config: dict[str, Any]  # the content of adapter_config.json
    source_directory: Path | None  # the run or export that contains the adapter

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Open the adapter in `directory`. Raise UserError unless it is a complete, plain LoRA adapter."""
        if not directory.is_dir():
            raise UserError(f"model.adapter: there is no directory {directory}")
        adapter = find_adapter_directory(directory)
        config_path, weights_path = adapter / layout.ADAPTER_CONFIG, adapter / layout.ADAPTER_WEIGHTS
        if not config_path.exists() or not weights_path.exists():
            raise UserError(
                f"model.adapter: {directory} holds no {config_path.name} with {weights_path.name}. "
                "Pass a finished run, an export or a PEFT directory; a merged model goes in model.name"
            )
        peft_config = read_json(config_path)
        if not isinstance(peft_config, dict) or peft_config.get("peft_type") != "LORA":
            raise UserError(f"model.adapter: {adapter} is not a LoRA adapter")
        if option := next(filter(peft_config.get, _UNSUPPORTED_OPTIONS), None):
            raise UserError(f"model.adapter: {adapter} sets {option}, but only plain LoRA is supported")
        if error := find_safetensors_error(weights_path):
            raise UserError(f"model.adapter: {weights_path} is damaged ({error})")
        initial_adapter = cls(adapter, peft_config, _find_source_directory(adapter))
        if record := initial_adapter._read_source_record():
            validate_task_files(record)
            read_validated_prompt(record)
            validate_adapter(record, adapter)
        return initial_adapter

    def apply_defaults(self, job: Job) -> Job:
        """Return `job` with its unset LoRA size, model revision, task and label sets taken from the adapter."""
        lora_settings = self._get_lora_settings()
        job = job.with_updates(
            lora={key: lora_settings[key] for key in lora_settings.keys() - job.lora.model_fields_set}
        )
        if job.model.name == self.peft_config.get("base_model_name_or_path") and not job.model.revision:
            job = job.with_updates(model={"revision": self.peft_config.get("revision")})
        if not self.source_directory:
            return job
        task_record = read_task_record(self.source_directory)
        if "task" not in job.model_fields_set:
            job = job.with_updates(task=task_record["name"])
        if not _is_same_task(self.source_directory, job.task):
            return job
        labels = {
            "polarities": task_record["polarities"],
            "categories": None if task_record["learnt"] else task_record["categories"],
        }
        return job.with_updates(labels=labels | job.labels.model_dump(exclude_none=True))

    def get_categories(self, task: Task) -> list[str]:
        """Return the categories that the adapter was trained on, or [] unless it was trained on `task`."""
        if not self.source_directory or not _is_same_task(self.source_directory, task.name):
            return []
        return read_task_record(self.source_directory)["categories"] or []

    def get_custom_template(self, task: Task) -> str | None:
        """Return the adapter's prompt template for `task`. A default template gives None: it must list new labels."""
        if not self.source_directory or not _is_same_task(self.source_directory, task.name):
            return None
        template = read_json_object(self.source_directory / layout.PROMPT, "template")["template"]
        return None if template == load_task(self.source_directory).template else template

    def check_compatibility(self, job: Job, model_fingerprint: ModelFingerprint, model_config: Any) -> None:
        """Raise UserError if the adapter was trained on another base model, or does not fit the LoRA layers of `job`.

        `model_fingerprint` and the transformers `model_config` describe `job.model`.
        """
        if not self._matches_base_model(job, model_fingerprint):
            base_model = self.peft_config.get("base_model_name_or_path")
            if revision := self.peft_config.get("revision"):
                base_model = f"{base_model} (revision {revision})"
            raise UserError(
                f"model.adapter: {self.adapter_directory} was trained on {base_model}, "
                f"and {job.model.name} ({model_fingerprint}) is another base model"
            )
        for key, adapter_value in self._get_lora_settings().items():
            if (job_value := getattr(job.lora, key)) != adapter_value:
                raise UserError(f"lora.{key}: model.adapter has {adapter_value:g}, not {job_value:g}; remove the key")
        with safe_open(self.adapter_directory / layout.ADAPTER_WEIGHTS, "numpy") as weights:
            names = weights.keys()
            actual_shapes = {name: weights.get_slice(name).get_shape() for name in names}
        expected_shapes = _compute_lora_shapes(job, model_config)
        for name in sorted(expected_shapes.keys() | actual_shapes.keys()):
            actual, expected = actual_shapes.get(name, "absent"), expected_shapes.get(name, "absent")
            if actual != expected:
                raise UserError(
                    f"model.adapter: {self.adapter_directory} has another LoRA shape: {name} is {actual} "
                    f"in the adapter and {expected} in this job, whose lora.target_modules is {job.lora.target_modules}"
                )

    def compute_digest(self) -> str:
        """Return a hash of the weights file."""
        with (self.adapter_directory / layout.ADAPTER_WEIGHTS).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()[:16]

    def copy_adapter(self, target_directory: Path) -> None:
        """Write the adapter to `target_directory` in float32, the dtype in which it is trained."""
        from safetensors.torch import load_file, save

        with atomic_write(target_directory) as temporary_path:
            temporary_path.mkdir()
            shutil.copyfile(self.adapter_directory / layout.ADAPTER_CONFIG, temporary_path / layout.ADAPTER_CONFIG)
            stored_weights = load_file(self.adapter_directory / layout.ADAPTER_WEIGHTS)
            weights = {name: weight.float() for name, weight in stored_weights.items()}
            (temporary_path / layout.ADAPTER_WEIGHTS).write_bytes(save(weights, metadata={"format": "pt"}))

    def copy_inputs(self, target_directory: Path) -> None:
        """Replace `target_directory` with a copy of every file that a job reads. `from_directory` opens the copy."""
        if self.adapter_directory.resolve() == target_directory.resolve():
            return
        shutil.rmtree(target_directory, ignore_errors=True)
        target_directory.mkdir()
        paths = [self.adapter_directory / layout.ADAPTER_CONFIG, self.adapter_directory / layout.ADAPTER_WEIGHTS]
        if self.source_directory:
            paths += filter(Path.exists, (self.source_directory / name for name in _SOURCE_FILES))
        for path in paths:
            shutil.copyfile(path, target_directory / path.name)

    def _read_source_record(self) -> RunRecord | None:
        return RunRecord.find(self.source_directory) if self.source_directory else None

    def _get_lora_settings(self) -> dict[str, Any]:
        """Return the adapter's `lora.rank` and `lora.alpha`. PEFT's default for both is 8."""
        return {"rank": self.peft_config.get("r", 8), "alpha": float(self.peft_config.get("lora_alpha", 8))}

    def _matches_base_model(self, job: Job, model_fingerprint: ModelFingerprint) -> bool:
        """Compare the adapter's base model with `job.model`: by fingerprint if they are comparable, else by name."""
        base_model = str(self.peft_config.get("base_model_name_or_path") or job.model.name)
        is_match = None
        if record := self._read_source_record():
            is_match = record.base_model_fingerprint.matches(model_fingerprint)
        elif Path(base_model, "config.json").exists():
            is_match = fingerprint_model(job.model.with_updates(name=base_model)).matches(model_fingerprint)
        elif self.peft_config.get("revision") and base_model == job.model.name:
            is_match = self.peft_config["revision"] in (job.model.revision, "main")
        if is_match is None:
            return _normalize_model_name(base_model) == _normalize_model_name(job.model.name)
        return is_match


def _find_source_directory(adapter: Path) -> Path | None:
    """Return the export that is `adapter`, or the run that holds it as `adapter/` or `adapters/NAME/`."""
    candidates = [adapter]
    if adapter.parent.name == layout.ADAPTERS:
        candidates.append(adapter.parent.parent)
    elif adapter.name == layout.ADAPTER:
        candidates.append(adapter.parent)
    return next((directory for directory in candidates if (directory / layout.PROMPT).exists()), None)


def _is_same_task(source_directory: Path, task_name: str) -> bool:
    """Compare only the class name of a user's task, since its file may have moved."""
    source_task_name: str = read_task_record(source_directory)["name"]
    return source_task_name.rpartition(":")[2].lower() == task_name.rpartition(":")[2].lower()


def _normalize_model_name(model_name: str) -> str:
    """Return `llama` for `meta/Llama`, `/models/llama` and the hub cache's `models--meta--Llama/snapshots/...`."""
    return Path(model_name.partition("/snapshots/")[0]).name.rpartition("--")[2].lower()


def _compute_lora_shapes(job: Job, model_config: Any) -> dict[str, list[int]]:
    import torch
    from transformers import AutoModelForCausalLM

    from eco_dist.model.lora import FlatLoraAdapter

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(model_config, trust_remote_code=job.model.trust_remote_code)
        return {name: list(shape) for name, shape in FlatLoraAdapter(model, job.lora, None).shapes.items()}
