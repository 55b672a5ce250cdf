"""Detection of a chat template whose end-of-turn token the model was never trained to generate."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eco_dist.config import ModelConfig
from eco_dist.model.source import fetch_weights
from eco_dist.utils.files import read_json

# Rows of the output embedding that were never a training target get equal gradients and end up nearly parallel.
# For <|im_end|> in the base SmolLM2-135M, the cosine is 0.9996.
MIN_UNTRAINED_COSINE = 0.9
MAX_COMPARED_ROWS = 256
_OUTPUT_EMBEDDINGS = ("lm_head.weight", "embed_out.weight")
_INPUT_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight", "embeddings.weight")


def select_end_token(model: ModelConfig, config: Any, tokenizer: Any, end_of_turn: str) -> str:
    """Return `end_of_turn`, or the model's EOS token if the output embedding of `end_of_turn` is untrained.

    LoRA does not adapt the output embedding, so it cannot separate an untrained row from the other untrained rows.
    The weights are read only if `config` does not list `end_of_turn` as an EOS token.
    """
    declared_eos = getattr(config, "eos_token_id", None) or getattr(config.get_text_config(), "eos_token_id", None)
    declared_eos = tokenizer.eos_token_id if declared_eos is None else declared_eos
    eos_ids = declared_eos if isinstance(declared_eos, list) else [declared_eos]
    end_id = tokenizer.convert_tokens_to_ids(end_of_turn)
    if end_id in eos_ids or not eos_ids or eos_ids[0] not in tokenizer.added_tokens_decoder:
        return end_of_turn
    control_ids = [index for index in tokenizer.added_tokens_decoder if index != end_id and index not in eos_ids]
    directory = fetch_weights(model)
    if (generation_path := directory / "generation_config.json").exists():
        stop_ids = read_json(generation_path).get("eos_token_id")
        if end_id in (stop_ids if isinstance(stop_ids, list) else [stop_ids]):
            return end_of_turn
    embedding = _find_output_embedding(directory)
    if embedding is None or not _is_untrained_row(embedding, end_id, control_ids, len(tokenizer)):
        return end_of_turn
    return tokenizer.convert_ids_to_tokens(eos_ids[0])


def _is_untrained_row(embedding: Any, token_id: int, control_ids: list[int], token_count: int) -> bool:
    """Compare a row of `embedding` [vocabulary, hidden] with the rows of other control tokens and of padding."""
    import torch

    row_count = len(embedding)
    compared_ids = [index for index in [*range(token_count, row_count), *control_ids] if index < row_count]
    if token_id >= row_count:
        return True
    sample = embedding[:: max(1, row_count // 1024)].float()
    row, mean = embedding[token_id].float(), sample.mean(0)
    # A row that was initialized to zero, to the mean or to noise around either is nearly that value.
    if min(row.norm(), (row - mean).norm()) < 0.05 * (sample - mean).norm(dim=1).median():
        return True
    compared = embedding[compared_ids[:MAX_COMPARED_ROWS]].float()
    return bool((torch.cosine_similarity(compared - mean, (row - mean)[None]) > MIN_UNTRAINED_COSINE).any())


def _find_output_embedding(directory: Path) -> Any:
    """Return the output embedding, or the input embedding that is tied to it, or None if neither name is known."""
    for suffixes in (_OUTPUT_EMBEDDINGS, _INPUT_EMBEDDINGS):
        if (embedding := next(_read_tensors(directory, suffixes), None)) is not None:
            return embedding
    return None


def _read_tensors(directory: Path, suffixes: tuple[str, ...]) -> Iterator[Any]:
    """Yield the memory-mapped tensors of a checkpoint whose names end with one of `suffixes`."""
    import torch
    from safetensors import safe_open

    paths = sorted(directory.glob("*.safetensors"))
    for path in paths:
        with safe_open(path, "pt") as weights:
            names = weights.keys()
            yield from (weights.get_tensor(name) for name in names if name.endswith(suffixes))
    for path in [] if paths else sorted(directory.glob("pytorch_model*.bin")):
        tensors = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        yield from (tensor for name, tensor in tensors.items() if name.endswith(suffixes))
