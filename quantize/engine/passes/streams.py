"""Takes one stream through a loaded unit: up to its experts, through them for all batches at once, and out."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantize.engine.model.ahead import read_ahead
from quantize.engine.model.experts import ExpertBlock, Product, Read, linear
from quantize.engine.model.hooks import Hooks, Switch
from quantize.engine.model.kinds import Routing
from quantize.engine.passes.dispatch import ExpertBatch, TokenDispatch
from quantize.engine.passes.forwards import Forwards
from quantize.engine.passes.pause import Pass
from quantize.engine.passes.runner import Changes, Finished, LayerRunner, Stopped, stop


def block_of(forwards: Forwards, unit: nn.Module) -> ExpertBlock | None:
    return next(filter(None, map(forwards.meta_model.blocks.get, unit.modules())), None)


class StreamInUnit:
    def __init__(
        self,
        forwards: Forwards,
        runner: LayerRunner,
        block: ExpertBlock | None,
        keys: Sequence[Pass],
        changes: Callable[[Pass], Changes] = lambda key: Changes(),
    ) -> None:
        self._forwards, self._runner, self._block, self._changes = forwards, runner, block, changes
        self.keys, self._unfinished = keys, list(keys)
        self.dispatches: list[TokenDispatch] = []  # one for each time that a batch calls the block
        self.is_finished = False

    def run(
        self,
        key: Pass,
        stops: Collection[nn.Module] = (),
        is_first: bool = False,
        stand_ins: Mapping[nn.Module, Callable[..., Tensor]] | None = None,
    ) -> Finished | Stopped:
        """Run a batch up to one of `stops`, or up to the experts if their output is not known yet, or to the end.

        `is_first` says that what follows the known experts has not run before, so the hooks have not recorded it.
        """
        known = [dispatch for dispatch in self.dispatches if key.batch in dispatch.calls]
        hooks = self._forwards.hooks(key)
        seen_by = hooks if is_first and not known else hooks.repeated()
        changes = replace(self._changes(key), stops=stops, stand_ins=stand_ins or {}, hooks=seen_by)
        if (block := self._block) is None:
            return self._runner.run(key, changes)

        def experts(*args: Any, **kwargs: Any) -> Tensor:
            if not known:
                stop(block.module, *args, **kwargs)
            if is_first and len(known) == 1:
                self._forwards.switch.current = hooks
            return known.pop(0).output(key.batch)

        return self._runner.run(key, replace(changes, forwards={block.module: experts, **changes.forwards}))

    def dispatch(self, source: TokenDispatch | None = None) -> TokenDispatch | None:
        """Run each batch of every rank on to its next call to the experts. Return None if all have ended instead."""
        forwards, block, compute = self._forwards, self._block, self._forwards.meta_model.compute
        calls = self._calls()
        if block is None:
            self.is_finished = not list(calls)
            return None
        empty = torch.empty(0, block.experts[0]["up"].shape[1], dtype=compute.dtype, device=compute.device)
        ranks, owners, at_once = forwards.ranks, forwards.expert_owners, forwards.dispatches_at_once
        dispatch = TokenDispatch(calls, len(block.experts), empty, forwards.store, ranks, source, owners, at_once)
        self.is_finished = not dispatch.is_called
        if self.is_finished:
            return None
        self.dispatches.append(dispatch)
        return dispatch

    def experts(self, dispatches: Sequence[TokenDispatch]) -> Iterator[tuple[Sequence[ExpertBatch], Read]]:
        """Yield this rank's experts: each one's tokens in each dispatch, and a reader that holds its weights.

        The dispatches are one of the source's, or those that were made beside it. Every rank must exhaust this.
        """
        assert self._block
        meta_model = self._forwards.meta_model
        readers = read_ahead(meta_model.weights, self._block, dispatches[0].local_experts, meta_model.device)
        waves = zip(*(dispatch.waves() for dispatch in dispatches), strict=True)  # so that all ranks exchange in step
        batches = (tokens for wave in waves for tokens in zip(*wave, strict=True))
        for tokens, (_, read) in zip(batches, readers, strict=True):
            yield tokens, read

    def finish(self, hooks: Hooks) -> Iterator[tuple[ExpertBatch, Read]]:
        """Run to the end with the experts as stored, and yield each after it has run. `hooks` see their inputs."""
        while not self.is_finished and (dispatch := self.dispatch()):
            assert self._block
            for (tokens,), read in self.experts([dispatch]):
                routed = Switch()
                product = linear(read, routed.input)
                for chunk in tokens.chunks():
                    routed.current = hooks.routed(chunk.weights)
                    chunk.add(self._block.run(tokens.index, chunk.inputs(), product))
                del product
                yield tokens, read

    def pass_through(self, hooks: Hooks) -> None:
        """Finish the unit, and let the passes go on."""
        for _ in self.finish(hooks):
            pass
        self.forget()
        self.advance()

    def forget(self) -> None:
        """Drop what earlier runs of this stream have kept for later ones."""
        self._runner.forget(set(self.keys).__contains__)

    def advance(self) -> None:
        """Let the passes go on with the unit's outputs. The stream must be finished."""
        store = self._forwards.store
        self.dispatches.clear()
        for key in self.keys:
            with store.borrow((key, Finished)) as finished:
                self._forwards.answer(key, *finished)
                store.drop((key, Finished))

    def _calls(self) -> Iterator[tuple[int, Routing]]:
        forwards = self._forwards
        for key in list(self._unfinished):
            result = self.run(key, is_first=True)
            if isinstance(result, Finished):
                self._unfinished.remove(key)
                forwards.store.put((key, Finished), result)
            else:
                assert self._block
                yield key.batch, forwards.meta_model.kind.routing(result.arguments, len(self._block.experts))


def run_unit(forwards: Forwards, unit: nn.Module, keys: Sequence[Pass]) -> None:
    """Pass the batches through a unit with no method acting on it, as in scoring."""
    for _ in steps_of_unit(forwards, unit, keys):
        pass


def steps_of_unit(forwards: Forwards, unit: nn.Module, keys: Sequence[Pass]) -> Iterator[int]:
    """Do `run_unit` in steps: yield the index of each of this rank's experts once it has run."""
    block = block_of(forwards, unit)
    runner = LayerRunner(forwards, unit, parts_beside_experts(unit, block))
    stream = StreamInUnit(forwards, runner, block, keys)
    yield from (tokens.index for tokens, _ in stream.finish(forwards.hooks(None)))
    stream.pass_through(forwards.hooks(None))


def experts_by_call(
    forwards: Forwards, block: ExpertBlock | None, product: Callable[[], Product]
) -> dict[nn.Module, Callable[..., Tensor]]:
    """Return a `forward` for the block's module that runs the experts on just one call, so that gradients can pass."""
    return {block.module: partial(block.forward, forwards.meta_model.kind, product)} if block else {}


def parts_beside_experts(unit: nn.Module, block: ExpertBlock | None) -> list[nn.Module]:
    """List the parts, such as attention, to cache because an MoE layer is run twice: before and after its experts."""
    return parts_of(unit, without=block) if block else []


def parts_of(unit: nn.Module, without: ExpertBlock | None = None) -> list[nn.Module]:
    """List the unit's children that hold matrices, except any that holds the experts `without`."""
    parts = [child for child in unit.children() if any(weight.ndim > 1 for weight in child.parameters())]
    return [part for part in parts if not without or without.module not in set(part.modules())]
