"""Qwen3.5's gated delta rule, a token at a time, with its state in vLLM's cache. vLLM's own takes only bfloat16."""

from itertools import pairwise
from unittest import mock

import torch
from torch.nn.functional import conv1d, silu, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.ops.cpu.gdn_attention import register_cpu_gdn_attention_ops
from vllm.utils.torch_utils import _resolve_layer_name


def gated_delta_net(qkv, b, a, output, name):
    context = get_forward_context()
    layer = context.no_compile_layers[_resolve_layer_name(name)]
    batch = context.attn_metadata[layer.prefix]
    decays, strengths = (-layer.A_log.exp() * softplus(a + layer.dt_bias)).exp(), b.sigmoid()
    for index, (start, end) in enumerate(pairwise(batch.non_spec_query_start_loc.tolist())):
        slot = int(batch.non_spec_state_indices_tensor[index])
        recent, state = (cache[slot] for cache in layer.kv_cache)
        if index >= batch.num_decodes and not batch.has_initial_state[index]:
            recent.zero_()
            state.zero_()
        heads = layer.rearrange_mixed_qkv(_convolve(layer.conv1d, qkv[start:end], recent.view(-1, qkv.shape[1])))
        output[start:end] = _recur(*(part[0] for part in heads), decays[start:end], strengths[start:end], state)


def _convolve(convolution, x, recent):
    """`x` is [tokens, channels]. `recent` holds the tokens before it, and is brought up to date."""
    window = torch.cat([recent, x])
    recent.copy_(window[-len(recent) :])
    return silu(conv1d(window.T, convolution.weight, convolution.bias, groups=x.shape[1]).T)


def _recur(queries, keys, values, decays, strengths, state):
    """The first three are [tokens, heads, width]. `state` is [value heads, value width, key width]."""
    queries, keys = (
        (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(len(state) // x.shape[1], dim=1)
        for x in (queries, keys)
    )
    outputs = []
    for query, key, value, decay, strength in zip(queries, keys, values, decays, strengths, strict=True):
        state *= decay[:, None, None]
        surprise = value - (state * key[:, None]).sum(-1)
        state += (strength[:, None] * surprise)[:, :, None] * key[:, None]
        outputs.append((state * query[:, None]).sum(-1))
    return torch.stack(outputs) * queries.shape[-1] ** -0.5


def patches():
    register_cpu_gdn_attention_ops()
    yield mock.patch.object(torch.ops.vllm, "cpu_gdn_attention_core", gated_delta_net)
