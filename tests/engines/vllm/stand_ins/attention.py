"""Attention over vLLM's paged caches. An FP8 cache holds value / scale, as bytes."""

from itertools import pairwise
from unittest import mock

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm import _cpu_ops
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend, MLACommonBackend

from tests.engines.vllm.stand_ins import formats

_forward = CPUAttentionBackendImpl.forward


def store(keys, values, key_cache, value_cache, slots, isa, k_scale, v_scale, kv_cache_dtype):
    """Keys and values are [tokens, heads, width], and the caches [blocks, heads, positions, width]."""
    (tokens,) = (slots >= 0).nonzero(as_tuple=True)
    slots, size = slots[tokens], key_cache.shape[2]
    for new, cache, scale in ((keys[tokens], key_cache, k_scale), (values[tokens], value_cache, v_scale)):
        if kv_cache_dtype.startswith("fp8"):
            new = formats.to_e4m3(new / scale).view(cache.dtype)
        cache[slots // size, :, slots % size] = new


def _stored(cache, blocks, length, scale):
    """Return one sequence's cached keys or values, as [1, heads, length, width]."""
    held = cache[blocks[: -(-length // cache.shape[2])]].transpose(0, 1).flatten(1, 2)[None, :, :length]
    return formats.from_e4m3(held) * scale if held.itemsize == 1 else held


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **options):
    """Write causal attention into `output`. Each sequence's queries are its last positions."""
    assert options["causal"] and not options["softcap"] and options["alibi_slopes"] is options["s_aux"] is None
    sequences = zip(pairwise(query_start_loc.tolist()), seq_lens.tolist(), block_table, strict=True)
    for (start, end), length, blocks in sequences:
        keys = _stored(key_cache, blocks, length, options["k_scale"])
        values = _stored(value_cache, blocks, length, options["v_scale"])
        ago = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        seen = (ago >= 0) & (ago < (options["sliding_window"] if options["sliding_window"] > 0 else length))
        queries = query[start:end].transpose(0, 1)[None]
        attended = scaled_dot_product_attention(queries, keys, values, seen, scale=scale, enable_gqa=True)
        output[start:end] = attended[0].transpose(0, 1)


def forward(self, layer, query, *args, **kwargs):
    """As the CUDA backends do, it takes queries that vLLM has rounded to FP8, and applies their scale."""
    if query.itemsize == 1:
        query = formats.from_e4m3(query) * layer._q_scale
    return _forward(self, layer, query, *args, **kwargs)


def decode_latent(output, queries, cache, scale, block_table, lengths):
    """The cache is [blocks, positions, width]. A key is a whole row, and its value the row's first columns."""
    for index, length in enumerate(lengths.tolist()):
        rows = cache[block_table[index]].flatten(0, 1)[:length]
        output[index] = (queries[index] @ rows.T * scale).softmax(-1) @ rows[:, : output.shape[-1]]


def patches():
    yield mock.patch.multiple(
        _cpu_ops,
        cpu_attn_get_scheduler_metadata=lambda **_: None,
        cpu_attn_reshape_and_cache=store,
        cpu_attention_with_kv_cache=attend,
        mla_decode_kvcache_cpu=decode_latent,
    )
    yield mock.patch.multiple(CPUAttentionBackendImpl, forward=forward, supports_quant_query_input=True)
    # The compiled kernel has one width. The stand-in has any, which is what an empty list says.
    for backend in (CPUMLABackend, MLACommonBackend):
        yield mock.patch.object(backend, "get_supported_head_sizes", lambda *_: [])
