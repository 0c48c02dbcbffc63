"""Hooks see, and may replace, each matrix's input and what attention caches."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from calibrators.formats import KV_CACHE, KV_CACHES
from quantize.source.weights import Packed

KeysValues = tuple[torch.Tensor, torch.Tensor]
_HOOKED_ATTENTION = "quantize_hooked"


class Hooks:
    """These hooks change nothing. `matrix` and `block` are names in the checkpoint."""

    def repeated(self) -> "Hooks":
        """Return hooks for a part of a layer that is run again: they compute the same, and record nothing twice."""
        return self

    def routed(self, weights: torch.Tensor) -> "Hooks":
        """Return hooks for an expert's tokens, which have these routing weights, `[tokens, 1]`."""
        return self

    def input(self, matrix: str, x: torch.Tensor) -> torch.Tensor:
        return x

    def kv(self, block: str, keys: torch.Tensor, values: torch.Tensor) -> KeysValues:
        return keys, values

    def queries(self, block: str, queries: torch.Tensor) -> torch.Tensor:
        return queries


class Switch(Hooks):
    """A switch is installed once, and passes on to the hooks of the batch that is running, if any."""

    def __init__(self) -> None:
        self.current = Hooks()

    @contextmanager
    def to(self, hooks: Hooks) -> Iterator[None]:
        earlier, self.current = self.current, hooks
        try:
            yield
        finally:
            self.current = earlier

    def input(self, matrix: str, x: torch.Tensor) -> torch.Tensor:
        return self.current.input(matrix, x)

    def kv(self, block: str, keys: torch.Tensor, values: torch.Tensor) -> KeysValues:
        return self.current.kv(block, keys, values)

    def queries(self, block: str, queries: torch.Tensor) -> torch.Tensor:
        return self.current.queries(block, queries)


class FakeQuantHooks(Hooks):
    """Rounds activations and the KV cache as a serving engine would."""

    def __init__(
        self, packed: Mapping[str, Packed], kv_scales: Mapping[str, tuple[float, float]], kv_format: str = "fp8"
    ) -> None:
        self._inputs = {name: (module.scheme, module.input_scale) for name, module in packed.items()}
        self._kv_scales, self._cache = kv_scales, KV_CACHES[kv_format]

    def input(self, matrix: str, x: torch.Tensor) -> torch.Tensor:
        if matrix not in self._inputs:
            return x
        scheme, scale = self._inputs[matrix]
        return scheme.simulate_input(x, scale)

    def kv(self, block: str, keys: torch.Tensor, values: torch.Tensor) -> KeysValues:
        if block not in self._kv_scales:
            return keys, values
        key_scale, value_scale = self._kv_scales[block]
        return self._cache.fake_quantize(keys, key_scale), self._cache.fake_quantize(values, value_scale)

    def queries(self, block: str, queries: torch.Tensor) -> torch.Tensor:
        """Round the queries to FP8 under a scale of 1, as vLLM's CUDA backends do beside a quantized cache."""
        return KV_CACHE.fake_quantize(queries, 1.0) if block in self._kv_scales else queries


def hook_input(module: nn.Module, matrix: str, hooks: Hooks) -> RemovableHandle:
    return module.register_forward_pre_hook(partial(_on_input, hooks, matrix))


def _on_input(hooks: Hooks, matrix: str, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (hooks.input(matrix, args[0]), *args[1:]) if args and args[0].is_floating_point() else args


def hook_cache(attention: nn.Module, argument: str, block: str, config: Any, hooks: Hooks) -> None:
    """Hook the cache, not the attention function, since latent attention does not cache what it attends to."""
    position = list(inspect.signature(attention.forward).parameters).index(argument)
    hook = partial(_on_attention, partial(hooks.kv, block), config, argument, position)
    attention.register_forward_pre_hook(hook, with_kwargs=True)


def hook_queries(attention: Any, block: str, hooks: Hooks) -> None:
    """Give the module a config of its own that names our attention function. Masks still follow the model's."""
    from transformers import AttentionInterface
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    eager = getattr(inspect.getmodule(type(attention)), "eager_attention_forward", None)
    if eager and hasattr(attention, "config"):
        AttentionInterface.register(_HOOKED_ATTENTION, _attend)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(attention.config._attn_implementation, eager)
        attention.hooked_attention = partial(hooks.queries, block), attend
        attention.config = copy.copy(attention.config)
        attention.config._attn_implementation_internal = _HOOKED_ATTENTION


def _attend(module: Any, queries: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    hook, attend = module.hooked_attention
    return attend(module, hook(queries), *args, **kwargs)


def _on_attention(
    hook: Callable[..., KeysValues], config: Any, name: str, position: int, module: nn.Module, args: Any, kwargs: Any
) -> Any:
    from transformers import DynamicCache

    given = args[position] if position < len(args) else kwargs.get(name)
    cache = _HookedCache(DynamicCache(config=config) if given is None else given, hook)
    if position < len(args):
        return (*args[:position], cache, *args[position + 1 :]), kwargs
    return args, kwargs | {name: cache}


class _HookedCache:
    def __init__(self, cache: Any, hook: Callable[..., KeysValues]) -> None:
        self._cache, self._hook = cache, hook

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._cache.update(*self._hook(keys, values), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)
