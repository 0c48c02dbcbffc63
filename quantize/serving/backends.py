"""Where vLLM 0.35.0 has no attention backend for a model or for its quantized cache."""

from collections.abc import Iterator
from typing import NamedTuple

from quantize.serving.attention import has_sinks, head_size, kinds_in
from quantize.serving.schemes import AMD
from quantize.source.matrices import decoder_family, text_config
from quantize.source.weights import Weights

_FLASHINFER_HEADS = (64, 128, 256, 512)
_RTX_TOP_K = 2048
_BUT_DATACENTRE_BLACKWELL = ("ampere", "ada", "hopper", "blackwell_rtx")


class Gap(NamedTuple):
    """Families of GPUs that lack a backend, and a clause that says so."""

    families: tuple[str, ...]
    reason: str


def model_gaps(weights: Weights) -> Iterator[Gap]:
    """Yield where the model cannot run, however it is quantized."""
    kinds = kinds_in(weights)
    if "sparse latent" in kinds or "compressed" in kinds:
        yield Gap(("ampere", "ada"), "sparse latent attention has no backend on Ampere or Ada")
    top_k = text_config(weights.config).get("index_topk") or _RTX_TOP_K
    if "sparse latent" in kinds and top_k != _RTX_TOP_K:
        yield Gap(("blackwell_rtx",), f"on RTX Blackwell, sparse latent attention needs an index_topk of {_RTX_TOP_K}")
    if any(matrix.leaf == "sparse_indexer_q" for block in weights.attention_blocks.values() for matrix in block):
        reason = "this sparse attention has no backend on Ampere, Ada or RTX cards"
        yield Gap(("ampere", "ada", "blackwell_rtx"), reason)


def cache_gaps(weights: Weights, kv_format: str) -> Iterator[Gap]:
    """Yield where the model cannot have a cache in this format."""
    kinds, size = kinds_in(weights), head_size(weights)
    odd_heads = f"heads of {size}" if "heads" in kinds and size and size not in _FLASHINFER_HEADS else None
    sinks = "attention sinks" if has_sinks(weights) else None
    if kv_format == "nvfp4":  # only FlashInfer reads it
        yield Gap(AMD, "AMD GPUs have no NVFP4 KV cache")
        if odd_heads:
            yield Gap((*_BUT_DATACENTRE_BLACKWELL, "blackwell"), f"no GPU has an NVFP4 KV cache for {odd_heads}")
        elif feature := sinks or ("heads of 64" if size == 64 else None):
            yield Gap(_BUT_DATACENTRE_BLACKWELL, f"only B200 and B300 have an NVFP4 KV cache for {feature}")
    elif kv_format == "fp8":  # Ampere leaves to Triton whatever FlashInfer does not take, and Triton refuses FP8 there
        latent = "latent attention" if "latent" in kinds else None
        unequal = "heads of two sizes" if decoder_family(weights.config).vllm.has_unequal_heads else None
        if feature := latent or odd_heads or sinks or unequal:
            yield Gap(("ampere",), f"Ampere has no FP8 KV cache for {feature}")
