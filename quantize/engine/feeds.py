"""Shows a transformers model its calibration batches, a layer at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn

from quantize.data import Batch
from quantize.engine.architecture import model_errors
from quantize.engine.encoding import GroupEncoder
from quantize.engine.fitting import Fitter
from quantize.engine.folding import Probe
from quantize.engine.lockstep import Call
from quantize.engine.skeleton import Skeleton
from quantize.engine.stream import Stream
from quantize.engine.taps import tap_input
from quantize.source.matrices import Matrix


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
        return None if job is None or job >= len(self.batches) else self.batches[job].task

    def run(self, encoder: GroupEncoder) -> None:
        skeleton, plan = self.skeleton, encoder.plan
        if encoder.smoother.wants(plan.source.matrices.values()):
            self.batches = list(_with_a_small_first(self.batches))
        tapped = {
            name for name in skeleton.modules if name in plan.choices or plan.source.matrices[name].role == "router"
        }
        skeleton.tap(encoder.statistics, sorted(tapped), kv=plan.recipe.kv_cache == "fp8")
        for head in (m for m in plan.source.matrices.values() if m.tied and m.name not in plan.choices):
            # A table that is also the head is calibrated on the head's inputs: a lookup has none to go by.
            tap_input(skeleton.model.get_output_embeddings(), head.tensor.removesuffix(".weight"), encoder.statistics)
        matrices, count = self._matrices_by_unit(), len(self.batches)
        has_twins = any(choice.chain.last.follows_source for choice in set(plan.choices.values()))
        encoder.watch(matrices[None] if has_twins else plan.source.matrices.values())
        with closing(Stream(skeleton, [*self.batches] * (1 + has_twins), encoder.statistics)) as stream, model_errors():
            fitter = Fitter(stream, encoder, count)
            for unit, calls in stream:
                if encoder.smoother.wants(matrices[unit]):
                    self._trace(encoder, unit, min(calls.values(), key=_size), tapped)
                    if has_twins:  # fitting a layer's first matrix needs the factors of its last
                        with encoder.statistics.rehearsal():
                            stream.rehearse(unit, {index: call for index, call in calls.items() if index < count})
                if has_twins:
                    fitter.run(unit, calls, matrices[unit])
                else:
                    stream.run(
                        unit, calls, lambda block, index, read: encoder.encode(block.experts[index].values(), read)
                    )
                encoder.finish(matrices[unit])
                if unit in skeleton.layers:
                    encoder.require_inputs(matrix for matrix in matrices[unit] if not matrix.expert)

    def _trace(self, encoder: GroupEncoder, unit: nn.Module, probe: Probe, tapped: set[str]) -> None:
        prefix, tensors = self.skeleton.names[unit], self.skeleton.parameter_sources()
        own = {name: tensors.get(f"{prefix}.{name}", "") for name, _ in unit.named_parameters()}
        encoder.smoother.trace(unit, [probe], own, self.skeleton.blocks, tapped)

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
