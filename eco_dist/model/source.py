"""Locating a model on disk or on the Hugging Face Hub, and reading its config and tokenizer without its weights."""

import socket
from pathlib import Path
from typing import Any

from eco_dist.config import ModelConfig
from eco_dist.errors import UserError
from eco_dist.model.fingerprint import list_weight_files
from eco_dist.model.quantization import check_stored_quantization


def resolve_revision(model: ModelConfig) -> ModelConfig:
    """Return `model` with its Hub revision pinned_model to a commit hash. A local directory is only validated."""
    if Path(model.name).is_dir():
        if not Path(model.name, "config.json").is_file():
            raise UserError(f"model.name: {model.name} is not a model directory: it has no config.json")
        return model
    if model.name.startswith(("/", ".", "~")):
        raise UserError(f"model.name: there is no directory {model.name}")
    from huggingface_hub import errors, hf_hub_download

    try:
        commit = Path(hf_hub_download(model.name, "config.json", revision=model.revision)).parent.name
    except errors.GatedRepoError:
        raise UserError(
            f"model.name: {model.name} is gated. Accept its licence on huggingface.co, then run `hf auth login` "
            f"on {socket.gethostname()}, or name a token file in cluster.environment.HF_TOKEN_PATH"
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(f"model.revision: {model.name} has no revision '{model.revision}'") from None
    except (OSError, errors.HFValidationError) as error:
        raise UserError(
            f"model.name: '{model.name}' is not a directory, is not in the cache, "
            f"and could not be fetched from the Hugging Face hub ({type(error).__name__})"
        ) from None
    return model.with_updates(revision=commit)


def fetch_weights(pinned_model: ModelConfig) -> Path:
    """Return the local directory of `pinned_model`, downloading a Hub model's weights in one format only."""
    if Path(pinned_model.name).is_dir():
        return Path(pinned_model.name)
    from huggingface_hub import snapshot_download

    try:
        for weights_pattern in ("*.safetensors", "pytorch_model*.bin"):
            directory = snapshot_download(
                pinned_model.name,
                revision=pinned_model.revision,
                allow_patterns=[weights_pattern, "*.json", "*.model", "*.txt", "*.jinja", "*.py"],
                ignore_patterns=["*/*", "consolidated*"],
            )
            if any(Path(directory).glob(weights_pattern)):
                break
    except OSError as error:
        raise UserError(f"model.name: cannot fetch the weights of {pinned_model.name}: {error}") from None
    list_weight_files(Path(directory))  # raises if the weights are missing or truncated
    return Path(directory)


def get_hub_options(model: ModelConfig) -> dict[str, Any]:
    """Return the keyword arguments that every `from_pretrained` call for `model` needs."""
    return {"revision": model.revision, "trust_remote_code": model.trust_remote_code}


def read_config(model: ModelConfig, must_be_causal: bool = True) -> Any:
    """Return the transformers config of `model`. Raise UserError if its type or quantization is unsupported."""
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    config = _load_pretrained(AutoConfig, model)
    if must_be_causal and config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not model.trust_remote_code:
        raise UserError(f"model.name: {model.name} is a {config.model_type} model, not a causal language model")
    check_stored_quantization(config, model.name)
    return config


def read_tokenizer(model: ModelConfig) -> Any:
    """Return the transformers tokenizer of `model`. Raise UserError unless it has a usable fast tokenizer."""
    from transformers import AutoTokenizer

    tokenizer = _load_pretrained(AutoTokenizer, model)
    # Without its files, transformers may build an empty tokenizer instead of failing.
    if not hasattr(tokenizer, "backend_tokenizer") or len(set(tokenizer.encode("a long review of tea"))) < 4:
        raise UserError(f"model.name: {model.name} has no tokenizer.json")
    return tokenizer


def _load_pretrained(auto_class: Any, model: ModelConfig) -> Any:
    try:
        return auto_class.from_pretrained(model.name, **get_hub_options(model))
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"model.name: cannot use {model.name}: {str(error).strip().splitlines()[0]}") from None
