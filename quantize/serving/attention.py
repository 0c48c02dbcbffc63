"""What kind of attention a model has, from its headers and config."""

from collections.abc import Sequence
from typing import Literal

from quantize.jsonfile import Json
from quantize.source.matrices import Matrix, decoder_family, is_latent, text_config
from quantize.source.weights import Weights

# `compressed` is DeepSeek V4's: a short window of latents, and one pooled latent for every few older tokens.
Kind = Literal["heads", "latent", "sparse latent", "compressed"]


def count_in(config: Json, *keys: str) -> int | None:
    """Return the value of the first of these keys that holds a positive whole number."""
    return next((config[key] for key in keys if isinstance(config.get(key), int) and config[key] > 0), None)


def head_size(weights: Weights) -> int | None:
    config = text_config(weights.config)
    heads = config.get("num_attention_heads") or config.get("n_head")
    width = config.get("hidden_size") or config.get("n_embd")
    return config.get("head_dim") or (width // heads if heads and width else None)


def head_size_in(weights: Weights, layer: int) -> int | None:
    """Return the head size of one layer. Gemma 4 has wider heads in the layers that have no window."""
    config = text_config(weights.config)
    overrides = {int(key): value for key, value in (config.get("per_layer_config") or {}).items()}
    wider = None if window_of(weights, layer) else count_in(config, "global_head_dim")
    return count_in(overrides.get(layer, {}), "head_dim") or wider or head_size(weights)


def has_sinks(weights: Weights) -> bool:
    """Say whether each head has a learned score that takes attention away from the tokens."""
    return any(
        f"{block}.{leaf}" in weights.tensors
        for block in weights.attention_blocks
        for leaf in ("sinks", "attention_sink_bias", "learnable_sink_param", "softmax_offset")
    )


def kind_of(weights: Weights, matrices: Sequence[Matrix]) -> Kind:
    """Return what vLLM caches for the attention block that has these matrices."""
    if any(matrix.leaf == "wkv" for matrix in matrices):
        return "compressed"
    vllm = decoder_family(weights.config).vllm
    if not is_latent(matrices) or vllm.expands_latent:
        return "heads"
    config = text_config(weights.config)
    is_sparse = (config.get("index_topk") or config.get("dsa_config")) and not vllm.ignores_indexer
    return "sparse latent" if is_sparse else "latent"


def kinds_in(weights: Weights) -> set[Kind]:
    return {kind_of(weights, matrices) for matrices in weights.attention_blocks.values()}


def window_of(weights: Weights, layer: int) -> int | None:
    """Return how many of the latest tokens the layer attends to, or None if it attends to all."""
    config = text_config(weights.config)
    window, chunk = count_in(config, "sliding_window", "sliding_window_size"), count_in(config, "attention_chunk_size")
    if layer_types := config.get("layer_types"):
        layer_type = str(layer_types[layer]) if layer < len(layer_types) else ""
        return window if "sliding" in layer_type else chunk if "chunked" in layer_type else None
    if chunk and layer < len(has_rope := config.get("no_rope_layers") or ()):
        return chunk if has_rope[layer] else None
    vllm = decoder_family(weights.config).vllm
    if period := count_in(config, "sliding_window_pattern") or vllm.window_period:
        return window if (layer + 1) % period else None
    return window if vllm.windows_every_layer else None


def reuses_an_index(weights: Weights, layer: int) -> bool:
    """Say whether a sparse layer takes an earlier layer's choice of tokens, and so caches no keys for an indexer."""
    config = text_config(weights.config)
    if pattern := config.get("indexer_types") or config.get("index_topk_pattern"):
        return layer < len(pattern) and pattern[layer] in ("shared", "S")
    period = count_in(config, "index_topk_freq") or 1
    return period > 1 and max(layer - config.get("index_skip_topk_offset", 2) + 1, 0) % period != 0
