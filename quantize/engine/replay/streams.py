"""One stream's way through a loaded unit: up to its experts, through them for all batches at once, and out."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from quantize.engine.model.experts import ExpertBlock, Read, linear, read_ahead
from quantize.engine.model.hooks import Hooks, Switch
from quantize.engine.model.kinds import Routing
from quantize.engine.replay.dispatch import ExpertBatch, TokenDispatch
from quantize.engine.replay.forwards import Forwards
from quantize.engine.replay.pause import Pass
from quantize.engine.replay.rerun import Changes, Finished, Rerunner, Stopped, stop


def block_of(forwards: Forwards, unit: nn.Module) -> ExpertBlock | None:
    return next(filter(None, map(forwards.meta_model.blocks.get, unit.modules())), None)


class StreamInUnit:
    def __init__(
        self,
        forwards: Forwards,
        runs: Rerunner,
        block: ExpertBlock | None,
        keys: Sequence[Pass],
        changes: Callable[[Pass], Changes] = lambda key: Changes(),
    ) -> None:
        self._forwards, self._runs, self._block, self._changes = forwards, runs, block, changes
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
        """It stops at the experts too, unless their sums are there. `is_first`: nothing after those has run yet."""
        known = [dispatch for dispatch in self.dispatches if key.batch in dispatch.calls]
        hooks = self._forwards.hooks(key)
        seen_by = hooks if is_first and not known else hooks.repeated()
        changes = replace(self._changes(key), stops=stops, stand_ins=stand_ins or {}, hooks=seen_by)
        if (block := self._block) is None:
            return self._runs.run(key, changes)

        def experts(*args: Any, **kwargs: Any) -> Tensor:
            if not known:
                stop(block.module, *args, **kwargs)
            if is_first and len(known) == 1:
                self._forwards.switch.current = hooks
            return known.pop(0).output(key.batch)

        return self._runs.run(key, replace(changes, forwards={block.module: experts, **changes.forwards}))

    def dispatch(self, source: TokenDispatch | None = None) -> TokenDispatch | None:
        """With all ranks: run each batch on to its next call to the experts, or to its end. None if all have ended."""
        forwards, block, compute = self._forwards, self._block, self._forwards.meta_model.compute
        calls = self._calls()
        if block is None:
            self.is_finished = not list(calls)
            return None
        empty = torch.empty(0, block.experts[0]["up"].shape[1], dtype=compute.dtype, device=compute.device)
        dispatch = TokenDispatch(calls, len(block.experts), empty, forwards.store, forwards.ranks, source)
        self.is_finished = not dispatch.is_called
        self.dispatches += [dispatch] * dispatch.is_called
        return dispatch if dispatch.is_called else None

    def experts(self, dispatch: TokenDispatch) -> Iterator[tuple[ExpertBatch, Read]]:
        """Each of this rank's, with a reader that holds its weights. All ranks go through it to the end."""
        assert self._block
        meta_model = self._forwards.meta_model
        readers = read_ahead(meta_model.weights, self._block, dispatch.own_experts, meta_model.device)
        for tokens, (_, read) in zip(dispatch.experts(), readers, strict=True):
            yield tokens, read

    def finish(self, hooks: Hooks) -> Iterator[tuple[ExpertBatch, Read]]:
        """Run to the end, with experts as they are stored. Gives each once it has run. `hooks` see their inputs."""
        while not self.is_finished and (dispatch := self.dispatch()):
            assert self._block
            for tokens, read in self.experts(dispatch):
                routed = Switch()
                product = linear(read, routed.input)
                for chunk in tokens.chunks():
                    routed.current = hooks.routed(chunk.weights)
                    chunk.add(self._block.run(tokens.index, chunk.inputs(), product))
                del product
                yield tokens, read

    def advance(self) -> None:
        """Once it is finished: answer the passes."""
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


class PlainLayer:
    """A unit that is only passed through, as in scoring."""

    def __init__(self, forwards: Forwards, unit: nn.Module, keys: Sequence[Pass]) -> None:
        block = block_of(forwards, unit)
        self._forwards, self._runs = forwards, Rerunner(forwards, unit, beside_experts(unit, block))
        self._source, self.index = StreamInUnit(forwards, self._runs, block, keys), index_of(forwards, unit)

    def observe(self) -> Iterator[Any]:
        return iter(())

    def stages(self) -> Iterator[Any]:
        return iter(())

    def advance(self) -> None:
        for _ in self._source.finish(self._forwards.hooks(None)):
            pass
        self._runs.forget()
        self._source.advance()


def index_of(forwards: Forwards, unit: nn.Module) -> int | None:
    layers = forwards.meta_model.layers
    return layers.index(unit) if unit in layers else None


def beside_experts(unit: nn.Module, block: ExpertBlock | None) -> list[nn.Module]:
    """An MoE layer is run twice, before and after its experts. These parts, such as attention, are cached."""
    return [child for child in parts_of(unit) if block.module not in set(child.modules())] if block else []


def parts_of(unit: nn.Module) -> list[nn.Module]:
    return [child for child in unit.children() if any(weight.ndim > 1 for weight in child.parameters())]
