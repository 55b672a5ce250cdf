"""Alternative objectives for `dev.yaml`. Each reads the whole chain, with summed log-probabilities."""

import torch


def graded(chains, loss):
    """Compute the mean hinge between the label and each error, with the error's cost as the margin."""
    errors = chains.present[:, 1:]
    hinges = (_compute_costs(chains) + chains.log_probs - chains.log_probs[:, :1]).relu()[:, 1:] * errors
    return _add_sft_term(chains, 0.5 * hinges.sum(1) / errors.sum(1).clamp(min=1))


def risk(chains, loss):
    """Compute the expected cost of a completion that is sampled from the chain (minimum risk training)."""
    probabilities = chains.log_probs.masked_fill(~chains.present, -torch.inf).softmax(1)
    return _add_sft_term(chains, (probabilities * _compute_costs(chains)).sum(1))


def whole(chains, loss):
    """Compute the softmax-margin loss over all possible completions. Those outside the chain have no cost."""
    extra = chains.log_probs.exp() * _compute_costs(chains).clamp(max=5).expm1() * chains.present
    return _add_sft_term(chains, extra.sum(1).log1p())


def _compute_costs(chains):
    return chains.grades[:, :1] - chains.grades


def _add_sft_term(chains, comparison):
    return {"sft": -chains.log_probs[:, 0], "comparison": comparison}
