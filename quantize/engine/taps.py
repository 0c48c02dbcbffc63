"""Sees, and may replace, each matrix's input and what attention caches."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from calibrators.schemes import get_scheme
from quantize.engine.experts import ExpertBlock
from quantize.source.weights import Packed

KeysValues = tuple[torch.Tensor, torch.Tensor]
_TAPPED_ATTENTION = "quantize_tapped"
_CACHE_ARGUMENTS = ("past_key_values", "layer_past", "past_key_value")


class Taps:
    """Changes nothing. `matrix` and `block` are names in the checkpoint."""

    def input(self, matrix: str, x: torch.Tensor) -> torch.Tensor:
        return x

    def kv(self, block: str, keys: torch.Tensor, values: torch.Tensor) -> KeysValues:
        return keys, values

    def queries(self, block: str, queries: torch.Tensor) -> torch.Tensor:
        return queries

    def routing(self, block: ExpertBlock, counts: Mapping[int, list[int]]) -> None:
        """By batch, the tokens that each expert is about to get."""


class Simulation(Taps):
    """Rounds activations and the KV cache as a serving engine would."""

    def __init__(
        self, packed: Mapping[str, Packed], kv_scales: Mapping[str, tuple[float, float]], rounds_queries: bool = True
    ) -> None:
        self._inputs = {name: (module.scheme, module.input_scale) for name, module in packed.items()}
        self._kv_scales, self._rounds_queries = kv_scales, rounds_queries
        self._fp8 = get_scheme("fp8")

    def input(self, matrix: str, x: torch.Tensor) -> torch.Tensor:
        if matrix not in self._inputs:
            return x
        scheme, scale = self._inputs[matrix]
        return scheme.simulate_input(x, scale)

    def kv(self, block: str, keys: torch.Tensor, values: torch.Tensor) -> KeysValues:
        if block not in self._kv_scales:
            return keys, values
        key_scale, value_scale = self._kv_scales[block]
        return self._fp8.simulate_input(keys, key_scale), self._fp8.simulate_input(values, value_scale)

    def queries(self, block: str, queries: torch.Tensor) -> torch.Tensor:
        """Beside an FP8 cache, vLLM's CUDA backends round these too, under a scale of 1."""
        return self._fp8.simulate_input(queries, 1.0) if self._rounds_queries and block in self._kv_scales else queries


def tap_input(module: nn.Module, matrix: str, taps: Taps) -> RemovableHandle:
    return module.register_forward_pre_hook(partial(_on_input, taps, matrix))


def _on_input(taps: Taps, matrix: str, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (taps.input(matrix, args[0]), *args[1:]) if args and args[0].is_floating_point() else args


def tap_cache(attention: nn.Module, block: str, config: Any, taps: Taps) -> None:
    """Taps the cache, not the attention function: latent attention caches something other than it attends to."""
    parameters = list(inspect.signature(attention.forward).parameters)
    for name in (name for name in _CACHE_ARGUMENTS if name in parameters):
        hook = partial(_on_attention, partial(taps.kv, block), config, name, parameters.index(name))
        attention.register_forward_pre_hook(hook, with_kwargs=True)


def tap_queries(attention: Any, block: str, taps: Taps) -> None:
    """The module gets a config of its own that names our attention function. Masks still follow the model's."""
    from transformers import AttentionInterface
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    eager = getattr(inspect.getmodule(type(attention)), "eager_attention_forward", None)
    if eager and hasattr(attention, "config"):
        AttentionInterface.register(_TAPPED_ATTENTION, _attend)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(attention.config._attn_implementation, eager)
        attention.tapped = partial(taps.queries, block), attend
        attention.config = copy.copy(attention.config)
        attention.config._attn_implementation_internal = _TAPPED_ATTENTION


def _attend(module: Any, queries: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    tap, attend = module.tapped
    return attend(module, tap(queries), *args, **kwargs)


def _on_attention(
    tap: Callable[..., KeysValues], config: Any, name: str, position: int, module: nn.Module, args: Any, kwargs: Any
) -> Any:
    from transformers import DynamicCache

    given = args[position] if position < len(args) else kwargs.get(name)
    cache = _TappedCache(DynamicCache(config=config) if given is None else given, tap)
    if position < len(args):
        return (*args[:position], cache, *args[position + 1 :]), kwargs
    return args, kwargs | {name: cache}


class _TappedCache:
    def __init__(self, cache: Any, tap: Callable[..., KeysValues]) -> None:
        self._cache, self._tap = cache, tap

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._cache.update(*self._tap(keys, values), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)
