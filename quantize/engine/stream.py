"""Forward passes with one layer in memory at a time, and one expert at a time within it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from quantize.data import Batch
from quantize.engine.architecture import model_errors
from quantize.engine.binding import Binding
from quantize.engine.experts import ExpertBlock, Read, linear, read_ahead
from quantize.engine.lockstep import Call, Lockstep
from quantize.engine.ranks import ALONE, Team
from quantize.engine.routing import Routed
from quantize.engine.shelf import Shelf
from quantize.engine.skeleton import Skeleton
from quantize.engine.taps import Taps
from quantize.engine.trail import Trail
from quantize.jsonfile import Json
from quantize.source.matrices import Matrix
from quantize.source.weights import Weights


class ExpertUser(Protocol):
    def enter_block(self, block: ExpertBlock) -> None:
        """Called on every rank, once a block's tokens have been routed."""

    def encode(self, matrices: Iterable[Matrix], read: Read) -> None:
        """Called on the rank that has just run an expert, with a reader that still holds its weights."""


class Stream:
    """A rank's passes through one model, by job. A *unit* is loaded at once: a layer, the embeddings or the head."""

    def __init__(
        self, skeleton: Skeleton, batches: Mapping[int, Batch], taps: Taps, shelf: Shelf, team: Team = ALONE
    ) -> None:
        self.skeleton, self.taps, self.team, self._shelf = skeleton, taps, team, shelf
        self.trail: Trail | None = None  # if set, the layers' outputs are kept on it
        model = skeleton.model
        self.table: nn.Module = model.get_input_embeddings()
        self.head: nn.Module = model.get_output_embeddings()
        units = [self.table, *skeleton.towers, *skeleton.layers, self.head]
        self._bindings = _by_unit(skeleton, units)
        self._depths: Counter[int] = Counter()
        skeleton.fill(self._bindings[None])
        width = model.get_input_embeddings().weight.shape[-1]
        smallest = {job: batch.tokens * width // 2 for job, batch in batches.items()}
        shelf.serve(smallest, partial(_not_of_a_pass, model, batches))
        jobs = {index: partial(_forward, model, batch, skeleton.device) for index, batch in batches.items()}
        self.passes = Lockstep(jobs, units, shelf, team)

    def __iter__(self) -> Iterator[tuple[nn.Module, dict[int, Call]]]:
        """Each unit before the head, with the calls that wait for it."""
        for unit, calls in self.passes:
            if unit is self.head:
                return
            yield unit, calls

    @contextmanager
    def loaded(self, unit: nn.Module, calls: Mapping[int, Call]) -> Iterator[None]:
        looks_up = unit is self.table and isinstance(unit, nn.Embedding) and calls
        rows = torch.cat([call.values[0].flatten() for call in calls.values()]).unique().cpu() if looks_up else None
        release_shards(self.skeleton.weights, self.team)
        self.skeleton.fill(self._bindings[unit], rows)
        try:
            yield
        finally:
            self.skeleton.clear(self._bindings[unit])

    def within(self, calls: Mapping[int, Call], stops: list[nn.Module]) -> Lockstep:
        """Start a loaded unit on its calls."""
        return Lockstep(calls, stops, self._shelf, self.team)

    def blocks_of(self, unit: nn.Module) -> list[nn.Module]:
        return [module for module in unit.modules() if module in self.skeleton.blocks]

    def run(self, unit: nn.Module, calls: dict[int, Call], user: ExpertUser | None = None) -> None:
        """Run a loaded unit on every call, and let the passes go on to the next."""
        with closing(self.within(calls, self.blocks_of(unit))) as inner:
            for module, waiting in inner:
                inner.answer_all(waiting, self._run_experts(self.skeleton.blocks[module], waiting, user))
            self.advance(calls, inner)

    def rehearse(self, unit: nn.Module, calls: Mapping[int, Call]) -> None:
        """Run a loaded unit only for its taps' sake. Its experts put out zeros, and the passes stay where they are."""
        with closing(self.within(calls, self.blocks_of(unit))) as inner:
            for _, waiting in inner:
                inner.answer_all(waiting, ((job, torch.zeros_like(waiting[job].values[0])) for job in list(waiting)))

    def route(self, block: ExpertBlock, calls: Mapping[int, Call]) -> Routed:
        return Routed(calls, len(block.experts), self._shelf, torch.empty(0, device=self.skeleton.device), self.team)

    def advance(self, calls: dict[int, Call], finished: Lockstep) -> None:
        """Answer the calls to a unit with what they gave in `finished`, letting go of each as it is answered."""
        for job in list(calls):
            is_layer = calls.pop(job).module in self.skeleton.layers
            self._depths[job] += is_layer
            if self.trail and is_layer:
                self.trail.advance(self.passes, job, finished.result(job), self._depths[job])
            else:
                self.passes.answer(job, finished.result(job))

    def skip(self, trail: Trail, marks: Json) -> None:
        """Once the passes wait at their first layer: take them to where earlier ones were marked."""
        for job in [job for job in self.passes.waiting if str(job) in marks]:
            trail.follow(self.passes, job, marks[str(job)], self.skeleton.device)
            self._depths[job] = marks[str(job)]["depth"]

    def logits(self) -> Iterator[Tensor]:
        """Once every pass waits at the head: each batch's logits, computed as they are asked for."""
        with self.loaded(self.head, {}):
            for _, calls in self.passes:
                for index in list(calls):
                    self.passes.answer(index, calls.pop(index)())
                    yield self.passes.result(index)

    def close(self) -> None:
        self.passes.close()
        self._shelf.close()

    def _run_experts(
        self, block: ExpertBlock, calls: Mapping[int, Call], user: ExpertUser | None
    ) -> Iterator[tuple[int, Tensor]]:
        routed = self.route(block, calls)
        self.taps.routing(block, routed.counts)
        if user:
            user.enter_block(block)
        for index, read in read_ahead(self.skeleton.weights, block, routed.own_experts()):
            block.apply(index, routed, linear(read, self.taps.input))
            if user:
                user.encode(block.experts[index].values(), read)
        routed.total()
        return routed.outputs()


def release_shards(weights: Weights, team: Team) -> None:
    """Between layers: of a source that is fetched shard by shard, keep only what the last layer read."""
    used = {shard for part in team.gather(weights.files.take_used()) for shard in part}
    team.from_leader(lambda: weights.files.release(keep=used))


def _forward(model: Any, batch: Batch, device: torch.device) -> Tensor:
    with model_errors():
        return model(**{key: value.to(device) for key, value in batch.inputs.items()}, use_cache=False).logits


def _not_of_a_pass(model: nn.Module, batches: Mapping[int, Batch]) -> Iterator[Tensor]:
    for module in model.modules():
        held = (*vars(module).values(), *module._parameters.values(), *module._buffers.values())
        yield from (value for value in held if isinstance(value, Tensor))
    for batch in batches.values():
        yield from batch.inputs.values()


def _by_unit(skeleton: Skeleton, units: list[nn.Module]) -> Mapping[nn.Module | None, list[Binding]]:
    homes = {module: unit for unit in units for module in unit.modules()}
    bindings = defaultdict(list)
    for binding in skeleton.bindings:
        bindings[homes.get(skeleton.owner(binding.targets[0]))].append(binding)
    return bindings
