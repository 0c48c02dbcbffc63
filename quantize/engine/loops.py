"""Shows a custom model its calibration data, through the user's own forward loops."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from quantize.engine.architecture import layer_lists
from quantize.engine.encoding import GroupEncoder
from quantize.engine.folding import Probe, possible_consumers
from quantize.engine.journal import Journal
from quantize.engine.lockstep import Call
from quantize.engine.taps import tap_input
from quantize.progress import log

Loop = Callable[[nn.Module], object]


@dataclass
class Loops:
    """A module that is whole in memory, and for each task a function that runs it. The module is left as it was."""

    model: nn.Module
    tasks: Mapping[str, Loop]
    task: str | None = field(default=None, init=False)

    @cached_property
    def parts(self) -> dict[int, object]:
        """The model's modules and parameters, by id."""
        return {id(part): part for part in (*self.model.modules(), *self.model.parameters())}

    def task_of(self, job: int | None) -> str | None:
        return self.task

    def run(self, encoder: GroupEncoder, journal: Journal) -> None:
        modules, matrices = dict(self.model.named_modules(remove_duplicate=False)), encoder.plan.source.matrices
        tapped = [name for name in matrices if name in modules]
        layers = self._layers() if encoder.smoother.wants(matrices.values()) else {}
        watchers = [_LayerWatcher(self, encoder, prefix, layer) for prefix, layer in layers.items()]
        encoder.statistics.by_sample = True  # a loop's calls may be of any size
        encoder.watch(matrices.values())
        with ExitStack() as undo, torch.no_grad():
            for module in modules.values():
                undo.callback(setattr, module, "training", module.training)
                module.training = False
            for name in tapped:
                undo.callback(tap_input(modules[name], name, encoder.statistics).remove)
            with ExitStack() as hooks:
                for watcher in watchers:
                    watcher.attach(hooks)
                for task, loop in self.tasks.items():
                    log.info("Running task %s", task)
                    self.task = task
                    loop(self.model)
            # Only now, because a fold has to hold on the path of every task.
            holders = Counter(id(parameter) for _, parameter in self.model.named_parameters(remove_duplicate=False))
            while watchers:
                watcher = watchers.pop()
                probes = list(watcher.probes.values())
                encoder.smoother.trace(watcher.layer, probes, watcher.own_tensors(holders), {}, tapped)

    def _layers(self) -> dict[str, nn.Module]:
        """By the prefix of their parameters' names. A model with no list of layers is traced whole."""
        lists = layer_lists(self.model).items()
        found = {f"{name}.{index}.": layer for name, layers in lists for index, layer in enumerate(layers)}
        return found or {"": self.model}


class _LayerWatcher:
    """Keeps each task's first call of a layer to trace it with, and notes which of its modules are used outside it."""

    def __init__(self, loops: Loops, encoder: GroupEncoder, prefix: str, layer: nn.Module) -> None:
        self._loops, self._encoder, self._prefix, self.layer = loops, encoder, prefix, layer
        self.probes: dict[str | None, Probe] = {}
        self._is_inside = False
        self._used_outside: set[nn.Module] = set()

    def attach(self, undo: ExitStack) -> None:
        undo.callback(self.layer.register_forward_pre_hook(self._enter, with_kwargs=True).remove)
        undo.callback(self.layer.register_forward_hook(self._leave, always_call=True).remove)
        for module in self.layer.modules():
            undo.callback(module.register_forward_pre_hook(self._note).remove)

    def own_tensors(self, holders: Mapping[int, int]) -> dict[str, str]:
        """The parameters that a fold may change: those that nothing outside the layer depends on."""
        return {
            name: self._prefix + name
            for name, parameter in self.layer.named_parameters()
            if holders[id(parameter)] == 1
            and self.layer.get_submodule(name.rpartition(".")[0]) not in self._used_outside
        }

    def _enter(self, layer: nn.Module, *call: Any) -> None:
        self._is_inside = True
        if self._loops.task not in self.probes:
            probe = self.probes[self._loops.task] = partial(self._replay, self._copy(call))
            statistics = self._encoder.statistics
            with statistics.paused():
                for name in possible_consumers(layer, probe, self._encoder.plan.recipe.awq.folds == "all"):
                    statistics.watch(self._prefix + name.removesuffix(".weight"))

    def _leave(self, *_: Any) -> None:
        self._is_inside = False

    def _note(self, module: nn.Module, args: Any) -> None:
        if not self._is_inside:
            self._used_outside.add(module)

    def _replay(self, call: Any) -> Any:
        return Call(self.layer, *self._copy(call))()

    def _copy(self, call: Any) -> Any:
        """A layer may change its arguments, such as a cache. Parts of the model among them stay shared."""
        return copy.deepcopy(call, dict(self._loops.parts))
