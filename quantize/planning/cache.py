"""The KV cache of a model, from its headers and config."""

from collections.abc import Sequence

from quantize.source.matrices import Matrix, family, is_latent, text_config
from quantize.source.weights import Weights

_BITS = {"none": 16.0, "fp8": 8.0, "nvfp4": 4.5}
_FULL_EVERY = {"gemma2": 2, "gemma3": 6, "gemma3_text": 6, "cohere2": 4}  # their configs need not list the layers


def head_size(weights: Weights) -> int | None:
    config = text_config(weights.config)
    heads, width = (
        config.get(a) or config.get(b) for a, b in (("num_attention_heads", "n_head"), ("hidden_size", "n_embd"))
    )
    return config.get("head_dim") or (width // heads if heads and width else None)


def nvfp4_fault(weights: Weights) -> str | None:
    if any(map(is_latent, weights.attention_blocks.values())):
        return "is not known for latent attention"
    size = head_size(weights)
    return f"needs heads in multiples of 16, and these are {size} wide" if size and size % 16 else None


def needs_b200(weights: Weights) -> bool:
    """For an NVFP4 cache. FlashInfer's kernels for other GPUs take neither of these."""
    return head_size(weights) == 64 or any(name.endswith(".sinks") for name in weights.tensors)


def cache_bytes(weights: Weights, kv_format: str, tokens: int, tp: int = 1) -> int:
    """Of one sequence, on all ranks together. The small, fixed state of linear attention is not counted."""
    config, values = text_config(weights.config), 0
    kinds, window = config.get("layer_types") or (), config.get("sliding_window")
    period = None if kinds else config.get("sliding_window_pattern") or _FULL_EVERY.get(family(weights.config))
    for block, matrices in weights.attention_blocks.items():
        layer = matrices[0].layer or 0
        is_listed = layer < len(kinds) and kinds[layer] == "sliding_attention"
        is_sliding = window and (is_listed or (isinstance(period, int) and (layer + 1) % period))
        if weights.kv_owners[block] == block:
            values += _values_a_token(weights, matrices, tp) * (min(tokens, window or 0) if is_sliding else tokens)
    return int(values * _BITS[kv_format] / 8)


def _values_a_token(weights: Weights, matrices: Sequence[Matrix], tp: int) -> int:
    """Every rank holds the whole of a latent, and at least one head."""
    if is_latent(matrices):
        return tp * sum(matrix.shape[0] for matrix in matrices if matrix.leaf.startswith("kv_a_proj"))
    config, rows = text_config(weights.config), {matrix.leaf: matrix.shape[0] for matrix in matrices}
    heads = config.get("num_key_value_heads") or config.get("num_attention_heads") or config.get("n_head") or 1
    keys = rows.get("k_proj") or heads * (head_size(weights) or 0)
    return (keys + rows.get("v_proj", keys)) * max(tp // heads, 1)
