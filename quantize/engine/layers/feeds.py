"""A feed gives a calibration its units: from a model that is run on batches, or from statistics that are known."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from torch import nn

from quantize.data import Batch
from quantize.engine.layers.context import Calibration, Requirement
from quantize.engine.layers.fed_unit import FedUnit
from quantize.engine.layers.layer import Layer
from quantize.engine.layers.stage import Stage
from quantize.engine.layers.unit import Unit, UnitOfWeights
from quantize.engine.model.hooks import Hooks, Switch, hook_input
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.passes.forwards import Forwards, batches_of_rank, release_shards
from quantize.engine.passes.pause import Pass, Stream
from quantize.engine.store.activations import ActivationStore
from quantize.engine.store.input_stats import runs_kept_out
from quantize.engine.store.observers import recorder
from quantize.jsonfile import Json
from quantize.planning.plan import Plan
from quantize.source.matrices import Matrix


class LayerFeed(Protocol):
    @property
    def tasks(self) -> Iterable[str]: ...

    def units(self, run: Calibration) -> Generator[Unit]:
        """Yield the units that some target has not finished. Together they hold every matrix that is due."""


@dataclass
class CachedStats:
    """This feed does not run the model: the statistics are those that another run took, or there are none."""

    tasks: Iterable[str] = ()
    snapshot: Json | None = None

    def units(self, run: Calibration) -> Generator[Unit]:
        by_layer = defaultdict(list)
        for matrix in run.source.matrices.values():
            by_layer[matrix.layer if matrix.part == "text" else None].append(matrix)
        for index, matrices in by_layer.items():
            if layers := [layer for target in run.live if (layer := Layer(run, target, matrices, index)).groups]:
                yield UnitOfWeights(run, layers, index)
                release_shards(run.source, run.ranks)


class _Outside(Layer):
    """Holds the matrices outside a model's layers before any pass, so that methods can have their inputs watched."""

    def stages(self) -> Iterator[Stage]:
        return iter(())


@dataclass
class BatchFeed:
    """This feed runs a transformers model on batches, with one layer in memory at a time."""

    meta_model: MetaModel
    batches: Sequence[Batch]
    store: ActivationStore = field(default_factory=ActivationStore)

    @property
    def tasks(self) -> Iterable[str]:
        return dict.fromkeys(batch.task for batch in self.batches)

    def units(self, run: Calibration) -> Generator[Unit]:
        fed = [target for target in run.live if target.is_fed]
        has_probe = any(Requirement.PROBE in target.requirements for target in fed)
        batches = list(_with_a_small_first(self.batches) if has_probe else self.batches)
        for target in fed:
            target.observers.by_sample = not any(runs_kept_out(batch.tokens).any() for batch in batches)
        matrices, observers = self._matrices_by_unit(), [target.observers for target in fed]
        yield Unit(run, [_Outside(run, target, matrices[None]) for target in fed])

        def hooks(key: Pass | None) -> Hooks:
            if key and key.stream != Stream.SOURCE:
                return Hooks()
            return recorder(observers, run.watches, batches[key.batch].task if key else None)

        local, switch = batches_of_rank(batches, run.ranks), self._hook([target.plan for target in fed])
        dual = [target for target in run.live if target.is_fed and Requirement.QUANTIZED_STREAM in target.requirements]
        streams = [(Stream.SOURCE, 0), *((Stream.QUANTIZED, target.number) for target in dual)]
        passes = {Pass(stream, index, number): batch for stream, number in streams for index, batch in local}
        with closing(Forwards(self.meta_model, passes, self.store, switch, hooks, run.ranks)) as forwards:
            forwards.dispatches_at_once = max(len(dual), 1)
            for target in fed:
                target.on_failure.callback(forwards.abandon, target.number)
            for module, keys in forwards.units(partial(_resume, run, forwards)):
                index = self.meta_model.layers.index(module) if module in self.meta_model.layers else None
                due = [t for t in run.live if not t.is_fed or index is None or index > t.journal.saved_layer]
                observers[:] = [target.observers for target in due if target.is_fed]
                if index is not None:
                    saving = ((target.number, target.journal.checkpoint) for target in due if target.is_fed)
                    forwards.checkpoints = {number: checkpoint for number, checkpoint in saving if checkpoint}
                with closing(FedUnit(run, due, matrices[module], forwards, module, keys)) as unit:
                    yield unit
        for target in fed:
            target.record.spilled_bytes = self.store.spilled
        yield Unit(run, [Layer(run, target, run.source.matrices.values()) for target in run.live])

    def _hook(self, plans: Sequence[Plan]) -> Switch:
        """Hook every linear layer, whatever the recipes take, so that other recipes can use the statistics."""
        meta_model, switch = self.meta_model, Switch()
        chosen = {name for plan in plans for name in plan.choices}
        hooked = meta_model.linear_layers() | (chosen & meta_model.modules.keys())
        meta_model.hook(switch, sorted(hooked), kv=any(plan.recipe.calibrates_kv for plan in plans))
        for head in (matrix for matrix in meta_model.weights.matrices.values() if matrix.tied):
            # A table that is also the head is calibrated on the head's inputs: a lookup has none to go by.
            if any(head.name not in plan.choices for plan in plans):
                hook_input(meta_model.head, head.tensor.removesuffix(".weight"), switch)
        return switch

    def _matrices_by_unit(self) -> Mapping[nn.Module | None, list[Matrix]]:
        meta_model = self.meta_model
        homes = {module: unit for unit in (*meta_model.towers, *meta_model.layers) for module in unit.modules()}
        by_unit = defaultdict(list)
        for name, modules in meta_model.modules.items():
            by_unit[homes.get(modules[0])].append(meta_model.weights.matrices[name])
        for module, block in meta_model.blocks.items():
            by_unit[homes[module]] += meta_model.weights.expert_blocks[block.name]
        return by_unit


def _resume(run: Calibration, forwards: Forwards) -> None:
    """Take each target's passes to its latest save, and the source's to the earliest of those.

    A target that is further on waits there, and joins in when the source has come as far.
    """
    if not (fed := [target for target in run.live if target.is_fed]):
        return
    earliest = min(fed, key=lambda target: target.journal.saved_layer)
    of_source = [key for key in forwards.paused.waiting if key.stream == Stream.SOURCE]
    if earliest.journal.checkpoint:
        forwards.skip_to(earliest.journal.checkpoint, of_source)
    for target in fed:
        with run.apart(target):
            if checkpoint := target.journal.checkpoint:
                forwards.skip_to(checkpoint, forwards.passes_of(target.number))
                if target is not earliest:  # its next save counts only once it has all of the source's passes
                    checkpoint.behind.update(key.name for key in of_source)
            target.journal.restore(statistics=True)


def _with_a_small_first(batches: Sequence[Batch]) -> Iterator[Batch]:
    first, *rest = batches
    if first.inputs.keys() == {"input_ids"}:
        rows = first.inputs["input_ids"].tensor_split([1])
        yield from (Batch(first.task, {"input_ids": ids}) for ids in rows if len(ids))
    else:
        yield first
    yield from rest
