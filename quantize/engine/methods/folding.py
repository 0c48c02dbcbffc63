"""Finds where a rescaling of input channels can be folded away, by tracing a layer and then trying each fold.

A fold divides what a *producer* (a norm, or a linear layer) puts out, and multiplies the columns of every matrix
that reads it. It counts only if random factors leave the layer's results as they were.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from quantize.engine.layers.layer import Probe
from quantize.engine.model.architecture import forward_replaced
from quantize.engine.model.kinds import reads_in_out


@dataclass(frozen=True, eq=False)
class Fold:
    """A fold names a producer and its consumers, relative to their layer."""

    producer: str  # a module
    consumers: tuple[str, ...]  # two-dimensional parameters
    experts: tuple[str, ...] = ()  # modules
    offset: float = 0.0  # a norm multiplies by offset + weight
    rows: Tensor | None = None  # for a linear producer: which of its rows makes each channel


@dataclass(frozen=True)
class _Product:
    weight: str  # a parameter, or a module of experts
    x: Tensor
    y: Tensor


class _Trace(TorchFunctionMode):
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = {id(weight): name for name, weight in weights.items() if weight.ndim == 2}
        self.products: list[_Product] = []
        self.norms: list[tuple[str, Tensor]] = []
        self.outputs: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        x, weight = args[:2] if func is F.linear else args[1:3] if func is torch.addmm else (None, None)
        if x is not None and id(weight) in self._names:
            self.products.append(_Product(self._names[id(weight)], x.clone(), result.clone()))
        return result


def find_folds(layer: nn.Module, probes: Sequence[Probe], experts: Collection[nn.Module], linear: bool) -> list[Fold]:
    """Return the folds that hold on every probe. `linear` adds those whose producer is a linear layer."""
    tracer = _Tracer(layer, probes, experts)
    from_norms = (fold for fold in tracer.norm_candidates() if not tracer.may_have_hidden_readers(fold))
    folds = list(filter(tracer.holds, from_norms))
    taken = {name for fold in folds for name in fold.consumers}
    for consumer in tracer.linears if linear else ():
        if f"{consumer}.weight" not in taken:
            producers = {fold.producer for fold in folds}
            candidates = (fold for fold in tracer.linear_candidates(consumer) if fold.producer not in producers)
            if sound := next(filter(tracer.holds, candidates), None):
                folds.append(sound)
    return folds


def possible_consumers(layer: nn.Module, probe: Probe, linear: bool) -> list[str]:
    """Return the first consumer of each fold that `find_folds` might find, from one run of the layer."""
    tracer = _Tracer(layer, [probe], ())
    readers = [fold.consumers for fold in tracer.norm_candidates()]
    others = [f"{name}.weight" for name in tracer.linears if linear]
    return [names[0] for names in readers] + [name for name in others if not any(name in names for names in readers)]


def producer_factors(fold: Fold, factors: Tensor, count: int) -> Tensor:
    """Return what each of the producer's `count` outputs is divided by."""
    return factors if fold.rows is None else factors.new_ones(count).index_put_((fold.rows,), factors)


class _Tracer:
    def __init__(self, layer: nn.Module, probes: Sequence[Probe], experts: Collection[nn.Module]) -> None:
        self._layer, self._probes = layer, probes
        self._modules: dict[str, Any] = dict(layer.named_modules())
        self._experts = [name for name, module in self._modules.items() if module in experts]
        self._before = [self._run(probe, {}, {}) for probe in probes]
        called = (product.weight.removesuffix(".weight") for trace in self._before for product in trace.products)
        self.linears = [name for name in dict.fromkeys(called) if isinstance(self._modules.get(name), nn.Linear)]

    def norm_candidates(self) -> Iterator[Fold]:
        readers: dict[str, dict[str, None]] = {}
        for trace in self._before:
            for product in trace.products:
                norm = next((name for name, y in reversed(trace.norms) if _is_made_of(product.x, y)), None)
                if norm is not None:
                    readers.setdefault(norm, {})[product.weight] = None
        for norm, names in readers.items():
            dense = tuple(name for name in names if name not in self._experts)
            fold = Fold(norm, dense, tuple(name for name in names if name in self._experts))
            yield replace(fold, offset=self._offset(fold))

    def linear_candidates(self, consumer: str) -> Iterator[Fold]:
        """Yield folds into earlier siblings, such as up_proj for down_proj. A fused sibling's last rows are used."""
        parent = consumer.rpartition(".")[0]
        width, owner = self._modules[consumer].in_features, self._modules[parent]
        head, repeats = getattr(owner, "head_dim", 1), getattr(owner, "num_key_value_groups", 1)
        channels = torch.arange(width, device=self._modules[consumer].weight.device)
        rows = channels // (head * repeats) * head + channels % head  # grouped-query attention repeats each value head
        siblings = [name for name, module in self._modules.items() if isinstance(module, nn.Linear)]
        siblings = [name for name in siblings if name.rpartition(".")[0] == parent]
        if set(siblings) <= set(self.linears):  # one that no probe reached might read the producer too
            for name in reversed(self.linears[: self.linears.index(consumer)]):
                spare = self._modules[name].out_features - int(rows.max()) - 1
                if name in siblings and spare >= 0:
                    yield Fold(name, (f"{consumer}.weight",), rows=rows + spare)

    def may_have_hidden_readers(self, fold: Fold) -> bool:
        """Tell whether a linear layer that no probe reached might read this norm too. Another tower's would not.

        A tower shows in its names: `norm` has an unused twin `norm_gen`, and `q_proj_gen` is the twin of `q_proj`.
        """
        norm, shape = fold.producer, self._modules[fold.producer].weight.shape
        used = {name for trace in self._before for name, _ in trace.norms}
        twins = [name for name, module in self._modules.items() if _is_norm(module) and name not in used]
        by_length = (sorted((norm, twin), key=len) for twin in twins)
        suffixes = [longer.removeprefix(shorter) for shorter, longer in by_length if longer.startswith(shorter)]
        return any(
            not any(name.replace(end, "") == traced.replace(end, "") for end in suffixes for traced in self.linears)
            for name, module in self._modules.items()
            if isinstance(module, nn.Linear) and name not in self.linears and (module.in_features,) == shape
        )

    def holds(self, fold: Fold) -> bool:
        producer = self._modules[fold.producer]
        weight = producer.weight
        # Powers of two are exact. Large ones reveal a clamp after a linear producer that small values would slip under.
        reach = 2 if fold.rows is None or weight.dtype == torch.float16 else 10
        powers = torch.randint(-reach, reach + 1, weight.shape[:1], generator=torch.Generator().manual_seed(0))
        drawn = (2.0**powers).to(weight)
        factors = drawn if fold.rows is None else drawn[fold.rows]
        divisors = producer_factors(fold, factors, len(weight))
        divided = (weight + fold.offset) / divisors.view(-1, *[1] * (weight.ndim - 1)) - fold.offset
        changed = {f"{fold.producer}.weight": divided}
        if getattr(producer, "bias", None) is not None:
            changed[f"{fold.producer}.bias"] = producer.bias / divisors
        for name in fold.consumers:
            consumer = self._layer.get_parameter(name)
            columns = factors[:, None] if reads_in_out(self._modules[name.rpartition(".")[0]]) else factors
            changed[name] = consumer * columns.to(consumer)
        after = [self._run(probe, changed, dict.fromkeys(fold.experts, factors)) for probe in self._probes]
        tolerance = max(1e-4, 8 * torch.finfo(weight.dtype).eps if fold.offset else 0)
        return all(_agree(old, new, fold.producer, tolerance) for old, new in zip(self._before, after, strict=True))

    def _offset(self, fold: Fold) -> float:
        """Return 1 for a norm that multiplies by 1 + weight: with its parameters zeroed it still puts out something."""
        parameters = self._modules[fold.producer].named_parameters(fold.producer, recurse=False)
        zeroed = {name: torch.zeros_like(parameter) for name, parameter in parameters}
        for probe, before in zip(self._probes, self._before, strict=True):
            if fold.producer in dict(before.norms):
                return float(dict(self._run(probe, zeroed, {}).norms)[fold.producer].any())
        return 0.0

    def _run(self, probe: Probe, changed: Mapping[str, Tensor], expert_factors: dict[str, Tensor]) -> _Trace:
        trace = _Trace({**dict(self._layer.named_parameters()), **changed})

        def on_norm(name: str, module: nn.Module, args: Any, y: Any) -> None:
            if isinstance(y, Tensor) and y.shape[-1:] == self._modules[name].weight.shape:
                trace.norms.append((name, y.clone()))

        def experts(name: str, x: Tensor, *routing: Any, **more: Any) -> Tensor:
            # Scaling the experts' columns is scaling their input, and any function of it will do: none is loaded.
            y = x * expert_factors.get(name, 1.0)
            trace.products.append(_Product(name, x.clone(), y.clone()))
            return y

        with ExitStack() as undo:
            for name, module in self._modules.items():
                if name in self._experts:
                    undo.enter_context(forward_replaced(module, partial(experts, name)))
                elif _is_norm(module):
                    undo.callback(module.register_forward_hook(partial(on_norm, name)).remove)
            with torch.no_grad(), trace:
                trace.outputs = [leaf for leaf in tree_leaves(probe(changed)) if isinstance(leaf, Tensor)]
        return trace


def _is_norm(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and weight.ndim == 1


def _is_made_of(x: Tensor, y: Tensor) -> bool:
    """Tell whether x's rows are multiples of y's. Masks and Llama 4's routing scale tokens, and towers pick some."""
    if x.shape[-1] != y.shape[-1] or not x.numel() or not y.numel():
        return False
    rows = x.reshape(-1, x.shape[-1]).double()
    rows = rows[rows.any(-1)]
    sample, known = (F.normalize(t, dim=-1) for t in (rows[:: max(1, len(rows) // 8)], y.flatten(0, -2).double()))
    return len(sample) > 0 and bool(((sample @ known.T).amax(-1) > 1 - 1e-5).all())


def _agree(before: _Trace, after: _Trace, producer: str, tolerance: float) -> bool:
    old, new = (
        [*(product.y for product in trace.products if product.weight != f"{producer}.weight"), *trace.outputs]
        for trace in (before, after)
    )
    return len(old) == len(new) and all(
        a.shape == b.shape and bool((a.double() - b.double()).norm() <= tolerance * a.double().norm())
        for a, b in zip(old, new, strict=True)
    )
