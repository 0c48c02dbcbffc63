"""Keeps attention on a GPU's fast kernels, and warns where that is not in our hands."""

import copy
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from quantize.jsonfile import Json
from quantize.source.matrices import text_config


@cache
def expand_heads_on_gpus() -> None:
    """Make transformers' `sdpa` give each query head its own keys and values, in float32 on a GPU.

    CUDA's flash kernel takes no float32, and its memory-efficient kernel no grouped heads. Left with neither, torch
    builds the whole `[heads, tokens, tokens]` matrix of scores.
    """
    from transformers import AttentionInterface

    AttentionInterface.register("sdpa", partial(_with_heads_expanded, AttentionInterface()["sdpa"]))


def _with_heads_expanded(
    attend: Callable[..., Any], module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Any:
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
