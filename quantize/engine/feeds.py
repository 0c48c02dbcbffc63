"""Shows a transformers model its calibration batches, a layer at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Protocol

from torch import nn

from quantize.data import Batch
from quantize.engine.architecture import model_errors
from quantize.engine.encoding import GroupEncoder
from quantize.engine.fitting import Fitter
from quantize.engine.journal import Journal
from quantize.engine.lockstep import Call
from quantize.engine.shelf import Shelf
from quantize.engine.skeleton import Skeleton
from quantize.engine.statistics import runs_kept_out
from quantize.engine.stream import Stream, release_shards
from quantize.engine.taps import tap_input
from quantize.jsonfile import Json
from quantize.source.matrices import Matrix


class Feed(Protocol):
    @property
    def tasks(self) -> Iterable[str]: ...

    def task_of(self, job: int | None) -> str | None: ...

    def run(self, encoder: GroupEncoder, journal: Journal) -> None:
        """Fill the encoder's statistics. Matrices may be handed to it as soon as all of the data has passed them."""


@dataclass
class Recalled:
    """No pass through the model: the statistics are those that another run took, or there are none."""

    tasks: Iterable[str] = ()
    snapshot: Json | None = None

    def task_of(self, job: int | None) -> str | None:
        return None

    def run(self, encoder: GroupEncoder, journal: Journal) -> None:
        journal.restore(statistics=False)
        if self.snapshot:
            encoder.statistics.restore(self.snapshot)
        layers = defaultdict(list)
        for matrix in filter(encoder.is_due, encoder.plan.source.matrices.values()):
            layers[matrix.layer if matrix.part == "text" else None].append(matrix)
        for layer, matrices in layers.items():
            with journal.step(layer):
                encoder.finish(matrices)
            release_shards(encoder.plan.source, encoder.team)


@dataclass
class StreamedBatches:
    skeleton: Skeleton
    batches: Sequence[Batch]
    shelf: Shelf = field(default_factory=Shelf)

    @property
    def tasks(self) -> Iterable[str]:
        return dict.fromkeys(batch.task for batch in self.batches)

    def task_of(self, job: int | None) -> str | None:
        return None if job is None or job >= len(self.batches) else self.batches[job].task

    def run(self, encoder: GroupEncoder, journal: Journal) -> None:
        skeleton, plan, team = self.skeleton, encoder.plan, encoder.team
        if encoder.smoother.wants(plan.source.matrices.values()):
            self.batches = list(_with_a_small_first(self.batches))
        encoder.statistics.by_sample = not any(runs_kept_out(batch.tokens).any() for batch in self.batches)
        self._tap(encoder)
        matrices, count = self._matrices_by_unit(), len(self.batches)
        has_twins = any(choice.chain.last.follows_source for choice in set(plan.choices.values()))
        encoder.watch(matrices[None])
        jobs = dict(team.mine(list(enumerate(self.batches)), lambda job: job[1].tokens))
        jobs |= {count + job: batch for job, batch in jobs.items() if has_twins}
        with closing(Stream(skeleton, jobs, encoder.statistics, self.shelf, team)) as stream, model_errors():
            fitter, stream.trail = Fitter(stream, encoder, count) if has_twins else None, journal.trail
            has_resumed = False
            for unit, calls in stream:
                layer = skeleton.layers.index(unit) if unit in skeleton.layers else None
                if layer is not None and not has_resumed:
                    calls.clear()
                    self._resume(stream, encoder, journal)
                    has_resumed = True
                    continue
                with journal.step(layer):
                    self._run_unit(stream, fitter, encoder, unit, calls, matrices[unit])
                    if layer is not None:
                        encoder.require_inputs(matrix for matrix in matrices[unit] if not matrix.expert)
        encoder.record.spilled_bytes = self.shelf.spilled

    def _resume(self, stream: Stream, encoder: GroupEncoder, journal: Journal) -> None:
        if journal.trail:
            stream.skip(journal.trail, journal.marks)
        encoder.statistics.pool()  # what the skipping brought, so that the journal's figures replace it
        journal.restore(statistics=True)

    def _run_unit(
        self,
        stream: Stream,
        fitter: Fitter | None,
        encoder: GroupEncoder,
        unit: nn.Module,
        calls: dict[int, Call],
        matrices: list[Matrix],
    ) -> None:
        with stream.loaded(unit, calls):
            if encoder.smoother.wants(matrices):
                self._trace(encoder, unit, calls)
                if fitter:  # fitting a layer's first matrix needs the factors of its last
                    with encoder.statistics.rehearsal():
                        stream.rehearse(unit, {job: call for job, call in calls.items() if job < len(self.batches)})
            if fitter:
                fitter.run(unit, calls, matrices)
            else:
                encoder.watch(matrices)
                stream.run(unit, calls, encoder)
        encoder.finish(matrices)

    @property
    def _tapped(self) -> set[str]:
        """Every linear layer, whatever the recipe takes, so that other recipes can use the statistics."""
        matrices = self.skeleton.weights.matrices
        return {name for name in self.skeleton.modules if matrices[name].role and len(matrices[name].shape) == 2}

    def _tap(self, encoder: GroupEncoder) -> None:
        skeleton, plan = self.skeleton, encoder.plan
        tapped = self._tapped | (plan.choices.keys() & skeleton.modules.keys())
        skeleton.tap(encoder.statistics, sorted(tapped), kv=plan.recipe.kv_cache == "fp8")
        for head in (m for m in plan.source.matrices.values() if m.tied and m.name not in plan.choices):
            # A table that is also the head is calibrated on the head's inputs: a lookup has none to go by.
            tap_input(skeleton.model.get_output_embeddings(), head.tensor.removesuffix(".weight"), encoder.statistics)

    def _trace(self, encoder: GroupEncoder, unit: nn.Module, calls: Mapping[int, Call]) -> None:
        sizes = encoder.team.gather([(call.shape.numel(), job) for job, call in calls.items()])
        _, smallest = min(size for part in sizes for size in part)
        prefix, tensors = self.skeleton.names[unit], self.skeleton.parameter_sources()
        own = {name: tensors.get(f"{prefix}.{name}", "") for name, _ in unit.named_parameters()}
        probes = [calls[smallest]] if smallest in calls else []
        encoder.smoother.trace(unit, probes, own, self.skeleton.blocks, self._tapped)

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
