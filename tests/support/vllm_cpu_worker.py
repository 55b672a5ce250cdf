"""Lets vLLM's CUDA wheel run on a CPU, by supplying its missing C++ operators in PyTorch.

The scheduler, prefix cache, model definitions, LoRA layers and sampler stay vLLM's own. The operators are causal
attention (with sliding windows, soft caps and sinks), fused experts and the gated delta rule.
"""

from itertools import pairwise

import torch
from torch.nn import functional
from vllm import _cpu_ops
from vllm.v1.attention.backends.cpu_attn import ops


def compute_slot_mapping(query_starts, positions, block_table, slots, block_size):
    request = torch.repeat_interleave(query_starts.diff().long())
    position = positions[: len(request)]
    slots[: len(request)] = block_table[request, position // block_size].long() * block_size + position % block_size


def write_kv_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    token_indices = (slots >= 0).nonzero().flatten()
    block_size = key_cache.shape[2]
    blocks, offsets = slots[token_indices] // block_size, slots[token_indices] % block_size
    for cache, states in ((key_cache, keys), (value_cache, values)):
        cache[blocks, :, offsets] = states[token_indices]


def compute_paged_attention(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **features
):
    assert features["causal"] is True and features["alibi_slopes"] is None
    window, softcap, sinks = features["sliding_window"], features["softcap"], features["s_aux"]
    starts = query_start_loc.tolist()
    for request, length in enumerate(seq_lens.tolist()):
        start, end = starts[request : request + 2]
        if start == end:
            continue
        blocks = block_table[request, : -(-length // key_cache.shape[2])].long()
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        if window > 0:
            mask = mask.triu(length - (end - start) - window + 1)
        # A position that no query attends to may lie in a block that was freed or never written.
        keys, values = (
            cache.float().where(mask.any(0)[:, None], 0).repeat_interleave(query.shape[1] // len(cache), 0)
            for cache in (keys, values)
        )
        scores = query[start:end].transpose(0, 1).float() @ keys.mT * scale
        scores = ((scores / softcap).tanh() * softcap if softcap else scores).masked_fill(~mask, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, end - start, 1)], -1)
        output[start:end] = (scores.softmax(-1)[..., :length] @ values).transpose(0, 1)


def run_experts(output, inputs, w13, w2, w13_bias, w2_bias, topk_weights, topk_ids, skip_weighted, activation, isa):
    output.zero_()
    for expert in topk_ids.unique().tolist():
        rows, choices = (topk_ids == expert).nonzero(as_tuple=True)
        hidden = functional.linear(inputs[rows], w13[expert], None if w13_bias is None else w13_bias[expert])
        if activation == "swigluoai":
            gate, up = hidden[:, ::2].clamp(max=7), hidden[:, 1::2].clamp(-7, 7)
            hidden = (up + 1) * gate * torch.sigmoid(1.702 * gate)
        else:
            gate, up = hidden.chunk(2, -1)
            hidden = up * (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh"))
        hidden = functional.linear(hidden, w2[expert], None if w2_bias is None else w2_bias[expert])
        output[rows] += hidden if skip_weighted else hidden * topk_weights[rows, choices, None].to(hidden.dtype)


def step_convolution(inputs, states, weight, bias, activation, state_indices, *_):
    """Append [requests, channels] inputs to [slots, channels, width - 1] states, and return the convolution."""
    assert activation == "silu" and bias is None
    window = torch.cat([states[state_indices], inputs[..., None]], -1)
    states[state_indices] = window[..., 1:]
    return functional.silu((window.float() * weight).sum(-1)).to(inputs.dtype)


def compute_delta_gates(A_log, a, b, dt_bias):
    return (-A_log.float().exp() * functional.softplus(a.float() + dt_bias))[None], b.float().sigmoid()[None]


def run_delta_rule(*, query, key, value, g, beta, initial_state, cu_seqlens, initial_state_indices, **options):
    """Take [1, tokens, heads, size] tensors, and update the [slots, heads, key size, value size] states in place."""
    repeats, output = value.shape[2] // key.shape[2], torch.empty_like(value)
    query, key = (functional.normalize(part[0].float(), dim=-1).repeat_interleave(repeats, 1) for part in (query, key))
    offsets = options.get("checkpoint_offsets")
    for request, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        state = initial_state[initial_state_indices[request]].float()
        for token in range(start, end):
            state = state * g[0, token].exp()[:, None, None]
            update = (value[0, token] - (key[token, :, None] @ state)[:, 0]) * beta[0, token, :, None]
            state = state + key[token, :, :, None] * update[:, None]
            output[0, token] = (query[token, :, None] @ state)[:, 0] * key.shape[-1] ** -0.5
            if offsets is not None and offsets[request] == token - start + 1:
                initial_state[options["checkpoint_slots"][request]] = state.to(initial_state.dtype)
        initial_state[initial_state_indices[request]] = state.to(initial_state.dtype)
    return output, initial_state


def step_delta_rule(*, A_log, dt_bias, q, k, v, a, b, initial_state_source, **options):
    g, beta = compute_delta_gates(A_log, a, b, dt_bias)
    output, _ = run_delta_rule(query=q, key=k, value=v, g=g, beta=beta, initial_state=initial_state_source, **options)
    return output.transpose(0, 1)


ops.cpu_attn_get_scheduler_metadata = lambda **_: None
ops.cpu_attn_reshape_and_cache = write_kv_cache
ops.cpu_attention_with_kv_cache = compute_paged_attention
_cpu_ops.fused_gdn_gating_cpu = compute_delta_gates
_cpu_ops.chunk_gated_delta_rule_cpu = run_delta_rule
_cpu_ops.fused_sigmoid_gating_delta_rule_update_cpu = step_delta_rule
torch.ops._C.prepack_moe_weight = lambda weight, packed, isa: packed.copy_(weight)
torch.ops._C.causal_conv1d_update_cpu_vec = step_convolution
torch.ops._C.cpu_fused_moe = run_experts
torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.compute_slot_mapping_kernel_impl = compute_slot_mapping
torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)

from vllm.v1.worker.cpu_worker import CPUWorker  # noqa: E402  (it looks the operators up at import)


class Worker(CPUWorker):
    pass
