"""Decode with transformers' `generate`. This runs as a subprocess, since group beam search needs release 4.56.2.

It reads a JSON request from standard input, and writes the seconds of each set of prompts and all completions.
"""

import json
import sys
import time
from itertools import batched
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

PAD_TOKEN_ID = 0  # not the end token, which finished groups would penalize


def generate_batch(model: Any, prompts: list[list[int]], params: dict[str, Any]) -> list[list[list[int]]]:
    """Return the completions of each of `prompts`, one for each beam group."""
    width = max(map(len, prompts))
    rows = [[PAD_TOKEN_ID] * (width - len(prompt)) + prompt for prompt in prompts]
    input_ids = torch.tensor(rows, device=model.device)
    mask = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in prompts])
    group_count, end_id = params["num_beam_groups"], params["end_id"]
    beam_arguments = {}
    if group_count > 1:
        beam_arguments = dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences"], group_count)
        beam_arguments |= {"diversity_penalty": params["diversity_penalty"], "early_stopping": True}
    outputs = model.generate(
        input_ids=input_ids,
        attention_mask=mask.to(input_ids),
        do_sample=False,
        max_new_tokens=params["max_new_tokens"],
        eos_token_id=end_id,
        pad_token_id=PAD_TOKEN_ID,
        **beam_arguments,
    )[:, width:].tolist()
    completions = [row[: row.index(end_id) + 1] if end_id in row else row for row in outputs]
    return list(map(list, batched(completions, group_count)))


def main() -> None:
    request = json.load(sys.stdin)
    config = AutoConfig.from_pretrained(request["model"])
    if hasattr(config, "rope_theta"):  # release 4 would silently use its default, since 5 saves it elsewhere
        config.rope_theta = config.rope_parameters["rope_theta"]
    dtype = getattr(torch, request["dtype"])
    model = AutoModelForCausalLM.from_pretrained(request["model"], config=config, dtype=dtype).to(request["device"])
    params = request["params"]
    generate_batch(model, request["prompt_sets"][0][:1], params | {"max_new_tokens": 2})  # loads the kernels
    seconds, completions = [], []
    for prompts in request["prompt_sets"]:
        start = time.perf_counter()
        by_index = {}
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))  # minimizes padding
        for batch in batched(order, request["batch_size"]):
            by_index |= zip(batch, generate_batch(model, [prompts[index] for index in batch], params), strict=True)
        seconds.append(time.perf_counter() - start)
        completions += [by_index[index] for index in range(len(prompts))]
    json.dump({"seconds": seconds, "completions": completions}, sys.stdout)


if __name__ == "__main__":
    main()
