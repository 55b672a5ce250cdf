"""Slow, direct reference implementations, built on unmodified transformers and PEFT."""

from itertools import pairwise

import regex
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM


def load_model(model_directory, adapter_directory, trainable=False):
    base_model = AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32, attn_implementation="eager")
    return PeftModel.from_pretrained(base_model, adapter_directory, is_trainable=trainable).eval()


def compute_log_probs(model, sequences):
    """Return the [sequence] log-probs of the (prompt_ids, completion_ids) `sequences`, from one padded batch."""
    max_length = max(len(prompt_ids) + len(completion_ids) for prompt_ids, completion_ids in sequences)
    input_ids, attention_mask = torch.zeros(2, len(sequences), max_length, dtype=torch.long)
    for row, (prompt_ids, completion_ids) in enumerate(sequences):
        length = len(prompt_ids) + len(completion_ids)
        input_ids[row, :length] = torch.tensor(prompt_ids + completion_ids)
        attention_mask[row, :length] = 1
    log_probs = model(input_ids=input_ids, attention_mask=attention_mask).logits.log_softmax(-1)
    totals = [
        sum(log_probs[row, len(prompt_ids) + index - 1, token_id] for index, token_id in enumerate(completion_ids))
        for row, (prompt_ids, completion_ids) in enumerate(sequences)
    ]
    return torch.stack(totals)


def compute_eco_loss(model, samples, loss_config):
    """Return the mean ECO loss of `samples`. The first completion of each is its label."""
    total = 0
    for prompt_ids, completions, grades, *_ in samples:
        log_probs = list(compute_log_probs(model, [(prompt_ids, completion) for completion in completions]))
        if loss_config.comparison == "softmax":
            odds = [
                (log_prob - log_probs[0] + grades[0] - grade).exp()
                for log_prob, grade in zip(log_probs, grades, strict=True)
            ]
            token_count = len(completions[0]) if loss_config.log_prob == "mean" else 1
            total = total + (loss_config.weight * sum(odds).log() - log_probs[0]) / token_count
            continue
        if loss_config.log_prob == "mean":
            log_probs = [
                log_prob / len(completion) for log_prob, completion in zip(log_probs, completions, strict=True)
            ]
        total = total - log_probs[0]
        for chosen, rejected in pairwise(log_probs):
            total = total + loss_config.weight * torch.clamp(loss_config.margin - (chosen - rejected), min=0)
    return total / len(samples)


def compute_token_log_probs_and_values(model, value_head, prompt_ids, completion_ids):
    """Return the log-prob of each completion token, and the value of the state before it. Both are [token]."""
    output = model(input_ids=torch.tensor([prompt_ids + completion_ids]), output_hidden_states=True)
    positions = slice(len(prompt_ids) - 1, -1)
    hidden_states = output.hidden_states[-1][0, positions]
    log_probs = output.logits[0, positions].log_softmax(-1)[range(len(completion_ids)), completion_ids]
    return log_probs, hidden_states @ value_head / hidden_states.norm(dim=1)


@torch.no_grad()
def compute_ppo_rollout(model, reference_model, value_head, sequences, rewards, beta, gae_lambda):
    """Return (old log-probs, whitened advantages, returns), each [token], for each of `sequences`."""
    results = []
    for sequence, reward in zip(sequences, rewards, strict=True):
        old_log_probs, values = compute_token_log_probs_and_values(model, value_head, *sequence)
        ref_log_probs, _ = compute_token_log_probs_and_values(reference_model, value_head, *sequence)
        token_rewards = -beta * (old_log_probs - ref_log_probs)
        token_rewards[-1] += reward
        td_errors = token_rewards + torch.cat([values[1:], torch.zeros(1)]) - values
        length = len(td_errors)
        decay = gae_lambda ** torch.arange(length)
        advantages = torch.stack([td_errors[index:] @ decay[: length - index] for index in range(length)])
        results.append((old_log_probs, advantages, advantages + values))
    all_advantages = torch.cat([advantages for _, advantages, _ in results])
    mean, std = all_advantages.mean(), all_advantages.std(correction=0)
    return [(old_log_probs, (advantages - mean) / std, returns) for old_log_probs, advantages, returns in results]


def compute_ppo_losses(model, value_head, sequences, rollout, clip):
    """Return the clipped policy loss and the value loss for the `rollout` of `compute_ppo_rollout`."""
    outputs = [compute_token_log_probs_and_values(model, value_head, *sequence) for sequence in sequences]
    log_probs, values = map(torch.cat, zip(*outputs, strict=True))
    old_log_probs, advantages, returns = map(torch.cat, zip(*rollout, strict=True))
    ratios = torch.exp(log_probs - old_log_probs)
    policy_losses = torch.max(-advantages * ratios, -advantages * ratios.clamp(1 - clip, 1 + clip))
    return policy_losses.mean(), torch.nn.functional.mse_loss(values, returns)


@torch.no_grad()
def run_diverse_beam_search(model, prompt_ids, params, is_valid_prefix=None):
    """Return (token_ids, cum_logprob) for each beam group.

    Every token takes a full forward pass, and the diversity penalty is applied over the whole vocabulary.
    `is_valid_prefix` constrains the token ids of a beam.
    """
    beams = []
    for _ in range(params.num_beam_groups):
        token_ids, cum_logprob = [], 0.0
        while len(token_ids) < params.max_new_tokens and params.end_id not in token_ids:
            position = len(token_ids)
            log_probs = model(input_ids=torch.tensor([prompt_ids + token_ids])).logits[0, -1].log_softmax(-1)
            scores = log_probs.clone()
            for earlier_ids, _ in beams:
                if position < len(earlier_ids) and earlier_ids[position] != params.end_id:
                    scores[earlier_ids[position]] -= params.diversity_penalty
            next_id = next(
                token_id
                for token_id in scores.argsort(descending=True).tolist()
                if is_valid_prefix is None or is_valid_prefix([*token_ids, token_id])
            )
            token_ids.append(next_id)
            cum_logprob += float(log_probs[next_id])
        beams.append((token_ids, cum_logprob))
    return beams


def build_pair_grammar(text, codec):
    """Return a predicate on token ids: whether they are a prefix of a valid answer. `text` must have only words."""
    words = text.split()
    terms = "|".join(" ".join(words[start:end]) for end in range(len(words) + 1) for start in range(end))
    pair = rf"({terms}) \| (positive|neutral|negative)"
    pattern = regex.compile(rf" (none|{pair}(; {pair})*){regex.escape(codec.prompt_format.end)}")
    return lambda token_ids: pattern.fullmatch(
        codec.tokenizer.decode(token_ids, skip_special_tokens=False), partial=True
    )


def get_lora_weights(model):
    return {name.replace(".default", ""): weight for name, weight in model.named_parameters() if "lora_" in name}


def compute_relative_distance(actual, expected, initial=None):
    """Return the L2 distance of two dicts of tensors, over the norm of `expected` or of its change from the third."""
    assert actual.keys() == expected.keys()

    def flatten_tensors(tensors):
        return torch.cat([tensors[name].detach().flatten().double() for name in sorted(tensors)])

    norm = (flatten_tensors(expected) - (flatten_tensors(initial) if initial else 0)).norm()
    assert norm > 0
    return float((flatten_tensors(actual) - flatten_tensors(expected)).norm() / norm)
