"""A custom model is one layer that cannot be run again. The user's own forward loops show it its data."""

import copy
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantize.engine.layers.context import Calibration, Requirement, Target
from quantize.engine.layers.layer import Layer, Probe, Traceable
from quantize.engine.layers.stage import Stage
from quantize.engine.layers.unit import Unit
from quantize.engine.model.architecture import call_again
from quantize.engine.model.hooks import Hooks, Switch, hook_input
from quantize.engine.model.kinds import layer_lists
from quantize.engine.store.observers import recorder
from quantize.progress import log

Loop = Callable[[nn.Module], object]


@dataclass
class ForwardLoops:
    """This feed runs a module that is whole in memory, with a function for each task. The module is not changed."""

    model: nn.Module
    tasks: Mapping[str, Loop]

    def units(self, run: Calibration) -> Generator[Unit]:
        (target,) = run.targets
        target.observers.by_sample = True  # a loop's calls may be of any size
        layer = WholeModel(run, target, self, Requirement.PROBE in target.requirements)
        with layer.in_eval_mode(), torch.no_grad():
            yield _WholeUnit(layer)


class _WholeUnit(Unit):
    def __init__(self, layer: "WholeModel") -> None:
        super().__init__(layer.run, [layer])
        self._layer = layer

    def observe(self) -> Iterator[Stage]:
        self._layer.run_tasks()
        return iter(())


class WholeModel(Layer):
    can_trace_early = False  # a fold has to hold on the path of every task, which is known only once they have run

    def __init__(self, run: Calibration, target: Target, feed: ForwardLoops, keeps_probes: bool) -> None:
        super().__init__(run, target, run.source.matrices.values())
        model = feed.model
        self._model, self._tasks, self._switch = model, feed.tasks, Switch()
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._hooked = [matrix.name for matrix in self.matrices if matrix.name in self._modules]
        self.task = ""
        lists = layer_lists(model).items()
        parts = {f"{name}.{index}.": part for name, layers in lists for index, part in enumerate(layers)}
        self._parts = [_Part(self, *named) for named in (parts or {"": model}).items()] if keeps_probes else []
        self._members = {id(member): member for member in (*model.modules(), *model.parameters())}

    @contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        with ExitStack() as undo:
            for module in self._modules.values():
                undo.callback(setattr, module, "training", module.training)
                module.training = False
            yield

    def run_tasks(self) -> None:
        with ExitStack() as undo:
            for name in self._hooked:
                undo.callback(hook_input(self._modules[name], name, self._switch).remove)
            for part in self._parts:
                part.attach(undo)
            for task, loop in self._tasks.items():
                log.info("Running task %s", task)
                self.task = task
                with self._switch.to(recorder([self.target.observers], self.run.watches, self.task)):
                    loop(self._model)

    def traceables(self) -> Iterator[Traceable]:
        """Yield each layer with a probe for each task that has run. A model with no list of layers is one part."""
        holders = Counter(id(parameter) for _, parameter in self._model.named_parameters(remove_duplicate=False))
        while self._parts:
            part = self._parts.pop()
            yield Traceable(part.module, list(part.probes.values()), part.changeable_tensors(holders), self._hooked)

    def probe(self, module: nn.Module, call: Any, weights: Mapping[str, Tensor]) -> Any:
        with self._switch.to(Hooks()):
            return call_again(module, weights, *self.copy(call))

    def copy(self, call: Any) -> Any:
        """Copy a call's arguments, which a layer may change. Modules and parameters among them stay shared."""
        return copy.deepcopy(call, dict(self._members))


class _Part:
    """Keeps each task's first call of one of the model's layers, and notes which of its modules are used outside it."""

    def __init__(self, whole: WholeModel, prefix: str, module: nn.Module) -> None:
        self._whole, self._prefix, self.module = whole, prefix, module
        self.probes: dict[str, Probe] = {}
        self._is_inside = False
        self._used_outside: set[nn.Module] = set()

    def attach(self, undo: ExitStack) -> None:
        undo.callback(self.module.register_forward_pre_hook(self._enter, with_kwargs=True).remove)
        undo.callback(self.module.register_forward_hook(self._leave, always_call=True).remove)
        for module in self.module.modules():
            undo.callback(module.register_forward_pre_hook(self._note).remove)

    def changeable_tensors(self, holders: Mapping[int, int]) -> dict[str, str]:
        """Return the parameters that a fold may change: those that nothing outside the layer depends on."""
        return {
            name: self._prefix + name
            for name, parameter in self.module.named_parameters()
            if holders[id(parameter)] == 1
            and self.module.get_submodule(name.rpartition(".")[0]) not in self._used_outside
        }

    def _enter(self, module: nn.Module, *call: Any) -> None:
        self._is_inside, whole = True, self._whole
        if whole.task not in self.probes:
            self.probes[whole.task] = partial(whole.probe, module, whole.copy(call))
            whole.on_first_call(self._prefix, module, self.probes[whole.task])

    def _leave(self, *_: Any) -> None:
        self._is_inside = False

    def _note(self, module: nn.Module, args: Any) -> None:
        if not self._is_inside:
            self._used_outside.add(module)
