"""Keeps attention on fast kernels, and warns where that is not in our hands."""

import copy
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from quantize.jsonfile import Json
from quantize.source.matrices import text_config

_EXTRAS = ("position_bias", "softcap", "s_aux", "cache")  # arguments that change what attention computes


@cache
def speed_up_sdpa() -> None:
    """Give transformers' `sdpa` faster routes in float32: one for decoding, and one for GPUs."""
    from transformers import AttentionInterface

    stock = AttentionInterface()["sdpa"]
    AttentionInterface.register("sdpa", partial(_with_plain_decoding, partial(_with_heads_expanded, stock)))


def _with_plain_decoding(
    attend: Callable[..., Any], module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Attend from one token `[batch, heads, 1, size]` by two products, which on a CPU is ten times faster.

    Under a mask, `sdpa` copies the whole cache for each head of a group, and its kernel is made for many queries.
    """
    is_plain = len(args) <= 1 and not kwargs.get("dropout") and all(kwargs.get(name) is None for name in _EXTRAS)
    if not (is_plain and query.shape[2] == 1 and query.dtype == torch.float32):
        return attend(module, query, key, value, *args, **kwargs)
    (batch, heads, _, size), (_, key_heads, length, _) = query.shape, key.shape
    grouped = query.reshape(batch, key_heads, -1, size) * (kwargs.get("scaling") or size**-0.5)
    scores = (grouped @ key.mT).view(batch, heads, 1, length)
    if (mask := args[0] if args else kwargs.get("attention_mask")) is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, torch.finfo(scores.dtype).min)
    return (scores.softmax(-1).view(batch, key_heads, -1, length) @ value).view(batch, 1, heads, -1), None


def _with_heads_expanded(
    attend: Callable[..., Any], module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Give each query head its own keys and values, on a GPU.

    CUDA's flash kernel takes no float32, and its memory-efficient kernel no grouped heads. Left with neither, torch
    builds the whole `[heads, tokens, tokens]` matrix of scores.
    """
    groups = getattr(module, "num_key_value_groups", 1)
    # A paged cache is filled inside `attend`, and has room only for the model's own heads.
    if groups > 1 and key.is_cuda and key.dtype == torch.float32 and kwargs.get("cache") is None:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        module = copy.copy(module)
        module.num_key_value_groups = 1
    return attend(module, query, key, value, *args, **kwargs)


def slow_attention_warnings(config: Json, device: torch.device) -> tuple[str, ...]:
    """Warn if the model's linear attention lacks its GPU kernels. transformers would, but its log is silenced."""
    is_delta_rule = "linear_conv_kernel_dim" in text_config(config)  # the families for which transformers looks for fla
    if device.type != "cuda" or not is_delta_rule or find_spec("fla"):
        return ()
    return ("Linear attention runs on transformers' slow path. `pip install flash-linear-attention` adds its kernels.",)
