"""The ways in which a run gets its layers: from a model that is run on batches, or from statistics that are known."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Protocol

from torch import nn

from quantize.data import Batch
from quantize.engine.model.hooks import Hooks, Switch, hook_input
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.replay.forwards import Forwards, release_shards
from quantize.engine.replay.input_stats import runs_kept_out
from quantize.engine.replay.layer import Calibration, Layer, Need, Stage
from quantize.engine.replay.paired import PairedLayer
from quantize.engine.replay.pause import Pass, Stream
from quantize.engine.replay.replayed import ReplayedLayer
from quantize.engine.store.activations import ActivationStore
from quantize.engine.store.journal import Journal
from quantize.jsonfile import Json
from quantize.source.matrices import Matrix


class Replay(Protocol):
    @property
    def tasks(self) -> Iterable[str]: ...

    def layers(self, run: Calibration, needs: frozenset[Need], journal: Journal) -> Generator[Layer, None, None]:
        """One at a time, but for those that the journal has finished. Together they hold every matrix that is due."""


@dataclass
class CachedStats:
    """No pass through the model: the statistics are those that another run took, or there are none."""

    tasks: Iterable[str] = ()
    snapshot: Json | None = None

    def layers(self, run: Calibration, needs: frozenset[Need], journal: Journal) -> Generator[Layer, None, None]:
        journal.restore(statistics=False)
        if self.snapshot:
            run.observers.restore(self.snapshot)
        by_layer = defaultdict(list)
        for matrix in run.plan.source.matrices.values():
            by_layer[matrix.layer if matrix.part == "text" else None].append(matrix)
        for index, matrices in by_layer.items():
            if (layer := Layer(run, matrices, index)).groups:
                yield layer
                release_shards(run.plan.source, run.ranks)


class _Outside(Layer):
    """What lies between and around a model's layers, before any pass. Methods can have its inputs watched."""

    def stages(self) -> Iterator[Stage]:
        return iter(())


@dataclass
class LayerReplay:
    meta_model: MetaModel
    batches: Sequence[Batch]
    store: ActivationStore = field(default_factory=ActivationStore)

    @property
    def tasks(self) -> Iterable[str]:
        return dict.fromkeys(batch.task for batch in self.batches)

    def layers(self, run: Calibration, needs: frozenset[Need], journal: Journal) -> Generator[Layer, None, None]:
        batches = list(_with_a_small_first(self.batches) if Need.PROBE in needs else self.batches)
        run.observers.by_sample = not any(runs_kept_out(batch.tokens).any() for batch in batches)
        matrices, is_paired = self._matrices_by_unit(), Need.QUANTIZED_STREAM in needs
        yield _Outside(run, matrices[None])

        def hooks(key: Pass | None) -> Hooks:
            return (
                Hooks()
                if key and key.stream != Stream.SOURCE
                else run.observers.of(batches[key.batch].task if key else None)
            )

        def resume() -> None:
            if journal.checkpoint:
                forwards.skip_to(journal.checkpoint)
            forwards.checkpoint = journal.checkpoint
            journal.restore(statistics=True)

        own = run.ranks.mine(list(enumerate(batches)), lambda one: one[1].tokens)
        streams = list(Stream) if is_paired else [Stream.SOURCE]
        passes = {Pass(stream, index): batch for stream in streams for index, batch in own}
        with closing(Forwards(self.meta_model, passes, self.store, self._hook(run), hooks, run.ranks)) as forwards:
            for unit, keys in forwards.units(resume):
                yield (PairedLayer if is_paired else ReplayedLayer)(run, matrices[unit], forwards, unit, keys, needs)
        run.record.spilled_bytes = self.store.spilled
        yield Layer(run, run.plan.source.matrices.values())

    def _hook(self, run: Calibration) -> Switch:
        """Every linear layer, whatever the recipe takes, so that other recipes can use the statistics."""
        meta_model, plan, switch = self.meta_model, run.plan, Switch()
        hooked = meta_model.linear_layers() | (plan.choices.keys() & meta_model.modules.keys())
        meta_model.hook(switch, sorted(hooked), kv=plan.recipe.calibrates_kv)
        for head in (m for m in plan.source.matrices.values() if m.tied and m.name not in plan.choices):
            # A table that is also the head is calibrated on the head's inputs: a lookup has none to go by.
            hook_input(meta_model.head, head.tensor.removesuffix(".weight"), switch)
        return switch

    def _matrices_by_unit(self) -> Mapping[nn.Module | None, list[Matrix]]:
        meta_model = self.meta_model
        homes = {module: unit for unit in (*meta_model.towers, *meta_model.layers) for module in unit.modules()}
        found = defaultdict(list)
        for name, modules in meta_model.modules.items():
            found[homes.get(modules[0])].append(meta_model.weights.matrices[name])
        for module, block in meta_model.blocks.items():
            found[homes[module]] += meta_model.weights.expert_blocks[block.name]
        return found


def _with_a_small_first(batches: Sequence[Batch]) -> Iterator[Batch]:
    first, *rest = batches
    is_text = first.inputs.keys() == {"input_ids"}
    rows = first.inputs["input_ids"].tensor_split([1])
    yield from (Batch(first.task, {"input_ids": ids}) for ids in rows if len(ids)) if is_text else [first]
    yield from rest
