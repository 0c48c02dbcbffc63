"""A custom model, which is one layer that cannot be rerun: the user's own forward loops show it its data."""

import copy
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantize.engine.model.architecture import call_again
from quantize.engine.model.hooks import Hooks, Switch, hook_input
from quantize.engine.model.kinds import layer_lists
from quantize.engine.replay.layer import Calibration, Layer, Need, Stage, Traceable
from quantize.engine.store.journal import Journal
from quantize.engine.transforms.folding import Probe
from quantize.progress import log

Loop = Callable[[nn.Module], object]


@dataclass
class ForwardLoops:
    """A module that is whole in memory, and for each task a function that runs it. The module is left as it was."""

    model: nn.Module
    tasks: Mapping[str, Loop]

    def layers(self, run: Calibration, needs: frozenset[Need], journal: Journal) -> Generator[Layer, None, None]:
        run.observers.by_sample = True  # a loop's calls may be of any size
        layer = WholeModel(run, self.model, self.tasks, Need.PROBE in needs)
        with layer.in_eval_mode(), torch.no_grad():
            yield layer


class WholeModel(Layer):
    def __init__(self, run: Calibration, model: nn.Module, tasks: Mapping[str, Loop], keeps_probes: bool) -> None:
        super().__init__(run, run.plan.source.matrices.values())
        self._model, self._tasks, self._switch = model, tasks, Switch()
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._hooked = [matrix.name for matrix in self.matrices if matrix.name in self._modules]
        self.task = ""
        # Called with a part's prefix, its module and a probe, as each task first enters it.
        self.on_first_call: Callable[[str, nn.Module, Probe], None] = lambda *_: None
        lists = layer_lists(model).items()
        parts = {f"{name}.{index}.": part for name, layers in lists for index, part in enumerate(layers)}
        self._parts = [_Part(self, *named) for named in (parts or {"": model}).items()] if keeps_probes else []
        self._own = {id(one): one for one in (*model.modules(), *model.parameters())}

    @contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        with ExitStack() as undo:
            for module in self._modules.values():
                undo.callback(setattr, module, "training", module.training)
                module.training = False
            yield

    def observe(self) -> Iterator[Stage]:
        with ExitStack() as undo:
            for name in self._hooked:
                undo.callback(hook_input(self._modules[name], name, self._switch).remove)
            for part in self._parts:
                part.attach(undo)
            for task, loop in self._tasks.items():
                log.info("Running task %s", task)
                self.task = task
                with self._switch.to(self.run.observers.of(self.task)):
                    loop(self._model)
        return iter(())

    def traceables(self) -> Iterator[Traceable]:
        """Only after `observe`, with a probe for each task. A model with no list of layers is traced whole."""
        holders = Counter(id(parameter) for _, parameter in self._model.named_parameters(remove_duplicate=False))
        while self._parts:
            part = self._parts.pop()
            yield Traceable(part.module, list(part.probes.values()), part.own_tensors(holders), self._hooked)

    def probe(self, module: nn.Module, call: Any, weights: Mapping[str, Tensor]) -> Any:
        with self._switch.to(Hooks()):
            return call_again(module, weights, *self.copy(call))

    def copy(self, call: Any) -> Any:
        """A layer may change its arguments, such as a cache. Parts of the model among them stay shared."""
        return copy.deepcopy(call, dict(self._own))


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

    def own_tensors(self, holders: Mapping[int, int]) -> dict[str, str]:
        """The parameters that a fold may change: those that nothing outside the layer depends on."""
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
