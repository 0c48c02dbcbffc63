"""Finds which of a checkpoint's tensors fill which of a model's, by transformers' own renaming and conversion rules."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from quantize.source.matrices import natural
from quantize.source.weights import Weights, fetch


@dataclass
class Binding:
    targets: list[str]  # parameters or buffers of the model
    converter: Any = None  # a WeightConverter, where the tensors are joined, split or permuted on the way
    sources: dict[str, str | None] = field(default_factory=dict)  # tensor name -> the converter's pattern for it

    @property
    def source(self) -> str:
        """Name the first tensor, which without a converter is the only one."""
        return next(iter(self.sources))

    def read(self, weights: Weights, model: Any, device: torch.device) -> dict[str, torch.Tensor]:
        if self.converter is None:
            return {self.targets[0]: fetch(weights.tensors[self.source])(device)}
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.sources.items():
            converter.add_tensor(self.targets[0], name, pattern, weights.tensors[name].read)
        converted = converter.convert(self.targets[0], model=model, config=model.config)
        return {name: values[0] if isinstance(values, list) else values for name, values in converted.items()}


def bind(model: Any, names: Iterable[str]) -> list[Binding]:
    """Bind the named tensors to the model. Those that it has no place for, such as an MTP layer's, are left out."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    slots = model.state_dict()
    bindings: dict[str, Binding] = {}
    for name in sorted(names, key=natural):
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, slots)
        if target not in slots:
            target, pattern = rename_source_key(name, [], [], model.base_model_prefix, slots)
        if target not in slots:
            continue
        converter = by_pattern.get(pattern)
        patterns = converter.target_patterns if converter else [target]
        targets = [target.replace(patterns[0], other) for other in patterns]
        bindings.setdefault(target, Binding(targets, converter)).sources[name] = pattern
    return list(bindings.values())


class _SideBySide(nn.Module):
    def __init__(self, shapes: Iterable[tuple[int, ...]]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(columns, rows, bias=False, device="meta") for rows, columns in shapes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([part(x) for part in self.parts], -1)


def unjoined(model: Any, binding: Binding, weights: Weights) -> list[Binding]:
    """Split a linear layer that transformers joins from several matrices, so that each matrix has a module."""
    from transformers.core_model_loading import Concatenate

    path, _, leaf = binding.targets[0].rpartition(".")
    module, operations = model.get_submodule(path), binding.converter.operations if binding.converter else []
    joins_rows = len(operations) == 1 and isinstance(operations[0], Concatenate) and operations[0].dim == 0
    if not (joins_rows and leaf == "weight" and type(module) is nn.Linear and module.bias is None):
        return [binding]
    sources = sorted(binding.sources, key=lambda name: binding.converter.source_patterns.index(binding.sources[name]))
    shapes = [weights.tensors[name].shape for name in sources]
    if {shape[1:] for shape in shapes} != {(module.in_features,)} or sum(s[0] for s in shapes) != module.out_features:
        return [binding]  # filling it reports the mismatch
    model.set_submodule(path, _SideBySide(shapes).to(module.weight.dtype).requires_grad_(False))
    return [Binding([f"{path}.parts.{index}.weight"], None, {name: None}) for index, name in enumerate(sources)]
