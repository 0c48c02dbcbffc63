"""A feed gives a calibration its layers: from a model that is run on batches, or from statistics that are known."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Protocol

from torch import nn

from quantize.data import Batch
from quantize.engine.layers.context import Calibration, Requirement
from quantize.engine.layers.dual_stream import DualStreamLayer
from quantize.engine.layers.layer import Layer
from quantize.engine.layers.single_stream import SingleStreamLayer
from quantize.engine.layers.stage import Stage
from quantize.engine.model.hooks import Hooks, Switch, hook_input
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.passes.forwards import Forwards, batches_of_rank, release_shards
from quantize.engine.passes.pause import Pass, Stream
from quantize.engine.store.activations import ActivationStore
from quantize.engine.store.input_stats import runs_kept_out
from quantize.engine.store.journal import Journal
from quantize.jsonfile import Json
from quantize.planning.plan import Plan
from quantize.source.matrices import Matrix


class LayerFeed(Protocol):
    @property
    def tasks(self) -> Iterable[str]: ...

    def layers(self, run: Calibration, required: frozenset[Requirement], journal: Journal) -> Generator[Layer]:
        """Yield the layers that the journal has not finished. Together they hold every matrix that is due."""


@dataclass
class CachedStats:
    """This feed does not run the model: the statistics are those that another run took, or there are none."""

    tasks: Iterable[str] = ()
    snapshot: Json | None = None

    def layers(self, run: Calibration, required: frozenset[Requirement], journal: Journal) -> Generator[Layer]:
        (target,) = run.targets
        journal.restore(statistics=False)
        if self.snapshot:
            run.observers.restore(self.snapshot)
        by_layer = defaultdict(list)
        for matrix in run.source.matrices.values():
            by_layer[matrix.layer if matrix.part == "text" else None].append(matrix)
        for index, matrices in by_layer.items():
            if (layer := Layer(run, target, matrices, index)).groups:
                yield layer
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

    def layers(self, run: Calibration, required: frozenset[Requirement], journal: Journal) -> Generator[Layer]:
        (target,) = run.targets
        batches = list(_with_a_small_first(self.batches) if Requirement.PROBE in required else self.batches)
        run.observers.by_sample = not any(runs_kept_out(batch.tokens).any() for batch in batches)
        matrices, has_two_streams = self._matrices_by_unit(), Requirement.QUANTIZED_STREAM in required
        yield _Outside(run, target, matrices[None])

        def hooks(key: Pass | None) -> Hooks:
            if key and key.stream != Stream.SOURCE:
                return Hooks()
            return run.observers.of(batches[key.batch].task if key else None)

        def resume() -> None:
            if journal.checkpoint:
                forwards.skip_to(journal.checkpoint)
            forwards.checkpoint = journal.checkpoint
            journal.restore(statistics=True)

        streams = list(Stream) if has_two_streams else [Stream.SOURCE]
        local, switch = batches_of_rank(batches, run.ranks), self._hook(target.plan)
        passes = {Pass(stream, index): batch for stream in streams for index, batch in local}
        layer_class = DualStreamLayer if has_two_streams else SingleStreamLayer
        with closing(Forwards(self.meta_model, passes, self.store, switch, hooks, run.ranks)) as forwards:
            for unit, keys in forwards.units(resume):
                yield layer_class(run, target, matrices[unit], forwards, unit, keys, required)
        target.record.spilled_bytes = self.store.spilled
        yield Layer(run, target, run.source.matrices.values())

    def _hook(self, plan: Plan) -> Switch:
        """Hook every linear layer, whatever the recipe takes, so that other recipes can use the statistics."""
        meta_model, switch = self.meta_model, Switch()
        hooked = meta_model.linear_layers() | (plan.choices.keys() & meta_model.modules.keys())
        meta_model.hook(switch, sorted(hooked), kv=plan.recipe.calibrates_kv)
        for head in (m for m in plan.source.matrices.values() if m.tied and m.name not in plan.choices):
            # A table that is also the head is calibrated on the head's inputs: a lookup has none to go by.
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


def _with_a_small_first(batches: Sequence[Batch]) -> Iterator[Batch]:
    first, *rest = batches
    if first.inputs.keys() == {"input_ids"}:
        rows = first.inputs["input_ids"].tensor_split([1])
        yield from (Batch(first.task, {"input_ids": ids}) for ids in rows if len(ids))
    else:
        yield first
    yield from rest
