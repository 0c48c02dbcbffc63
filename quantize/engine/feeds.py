"""The two ways of showing a model its calibration data: streamed batches, and a user's own loops."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from quantize.data import Batch
from quantize.engine.architecture import layer_lists
from quantize.engine.encoding import GroupEncoder
from quantize.engine.folding import Probe, possible_consumers
from quantize.engine.lockstep import Call
from quantize.engine.skeleton import Skeleton
from quantize.engine.stream import Stream
from quantize.engine.taps import tap_input
from quantize.progress import log
from quantize.source.matrices import Matrix

Loop = Callable[[nn.Module], object]


class Feed(Protocol):
    @property
    def tasks(self) -> Iterable[str]: ...

    def task_of(self, job: int | None) -> str | None: ...

    def run(self, encoder: GroupEncoder) -> None:
        """Fill the encoder's statistics. Matrices may be handed to it as soon as all of the data has passed them."""


@dataclass
class StreamedBatches:
    skeleton: Skeleton
    batches: Sequence[Batch]

    @property
    def tasks(self) -> Iterable[str]:
        return dict.fromkeys(batch.task for batch in self.batches)

    def task_of(self, job: int | None) -> str | None:
        return None if job is None else self.batches[job].task

    def run(self, encoder: GroupEncoder) -> None:
        skeleton, plan = self.skeleton, encoder.plan
        if encoder.smoother.wants(plan.source.matrices.values()):
            self.batches = list(_with_a_small_first(self.batches))
        tapped = {
            name for name in skeleton.modules if name in plan.choices or plan.source.matrices[name].role == "router"
        }
        skeleton.tap(encoder.statistics, sorted(tapped), kv=plan.recipe.kv_cache == "fp8")
        with closing(Stream(skeleton, self.batches, encoder.statistics)) as stream:
            matrices, tensors = self._matrices_by_unit(), skeleton.parameter_sources()
            for unit, calls in stream:
                if encoder.smoother.wants(matrices[unit]):
                    probe = min(calls.values(), key=_size)
                    own = {
                        name: tensors.get(f"{skeleton.names[unit]}.{name}", "") for name, _ in unit.named_parameters()
                    }
                    encoder.smoother.trace(unit, [probe], own, skeleton.blocks, tapped)
                    del probe
                stream.run(unit, calls, lambda block, index, read: encoder.encode(block.experts[index].values(), read))
                encoder.finish(matrices[unit])

    def _matrices_by_unit(self) -> Mapping[nn.Module | None, list[Matrix]]:
        skeleton = self.skeleton
        homes = {module: unit for unit in (*skeleton.towers, *skeleton.layers) for module in unit.modules()}
        found = defaultdict(list)
        for name, modules in skeleton.modules.items():
            found[homes.get(modules[0])].append(skeleton.weights.matrices[name])
        for module, block in skeleton.blocks.items():
            found[homes[module]] += skeleton.weights.expert_blocks[block.name]
        return found


def _with_a_small_first(batches: Sequence[Batch]) -> Iterator[Batch]:
    """Tracing runs a layer several times, so it gets a batch of one sample."""
    first, *rest = batches
    is_text = first.inputs.keys() == {"input_ids"}
    rows = first.inputs["input_ids"].tensor_split([1])
    yield from (Batch(first.task, {"input_ids": ids}) for ids in rows if len(ids)) if is_text else [first]
    yield from rest


def _size(call: Call) -> int:
    return next((value.numel() for value in call.values if isinstance(value, Tensor)), 0)


@dataclass
class Loops:
    """A module that is whole in memory, and for each task a function that runs it. The module is left as it was."""

    model: nn.Module
    tasks: Mapping[str, Loop]
    _task: str | None = field(default=None, init=False)

    def task_of(self, job: int | None) -> str | None:
        return self._task

    def run(self, encoder: GroupEncoder) -> None:
        modules = dict(self.model.named_modules(remove_duplicate=False))
        tapped = [name for name in encoder.plan.source.matrices if name in modules]
        with ExitStack() as undo, torch.no_grad():
            for module in modules.values():
                undo.callback(setattr, module, "training", module.training)
                module.training = False
            for name in tapped:
                undo.callback(tap_input(modules[name], name, encoder.statistics).remove)
            layers = self._layers() if encoder.smoother.wants(encoder.plan.source.matrices.values()) else {}
            probes: dict[str, dict[str | None, Probe]] = {prefix: {} for prefix in layers}
            for prefix, layer in layers.items():
                hook = partial(self._on_layer, encoder, prefix, probes[prefix])
                undo.callback(layer.register_forward_pre_hook(hook, with_kwargs=True).remove)
            for task, loop in self.tasks.items():
                log.info("Running task %s", task)
                self._task = task
                loop(self.model)
            # Only now, because a fold has to hold on the path of every task.
            for prefix, layer in layers.items():
                own = {name: prefix + name for name, _ in layer.named_parameters()}
                encoder.smoother.trace(layer, list(probes.pop(prefix).values()), own, {}, tapped)

    def _layers(self) -> dict[str, nn.Module]:
        """By the prefix of their parameters' names. A model with no list of layers is traced whole."""
        lists = layer_lists(self.model).items()
        return {f"{name}.{index}.": one for name, layers in lists for index, one in enumerate(layers)} or {
            "": self.model
        }

    def _on_layer(
        self, encoder: GroupEncoder, prefix: str, probes: dict[str | None, Probe], layer: nn.Module, *call: Any
    ) -> None:
        """Keep each task's first call of a layer, and start to record the inputs that a fold may turn out to need."""
        if self._task not in probes:
            kept = self._copy(call)
            probe = probes[self._task] = lambda: Call(layer, *self._copy(kept))()
            with encoder.statistics.paused():
                for name in possible_consumers(layer, probe, encoder.plan.recipe.awq.folds == "all"):
                    encoder.statistics.watch(prefix + name.removesuffix(".weight"))

    def _copy(self, call: Any) -> Any:
        """A layer may change its arguments, such as a cache. Parts of the model among them stay shared."""
        return copy.deepcopy(call, {id(part): part for part in (*self.model.modules(), *self.model.parameters())})
