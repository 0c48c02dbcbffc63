"""Holds a rank's passes through a model, with one *unit* in memory at a time: a layer, the embeddings or the head."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from quantize import heap
from quantize.data import Batch
from quantize.engine.model.ahead import UnitAhead
from quantize.engine.model.architecture import forward_replaced, model_errors
from quantize.engine.model.hooks import Hooks, Switch
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.passes.head import Logits, head_forward, sliced
from quantize.engine.passes.pause import Pass, PausedForwards, Stream
from quantize.engine.ranks import ALONE, Communicator
from quantize.engine.store.activations import ActivationStore
from quantize.engine.store.checkpoint import ActivationCheckpoint, CannotResumeError
from quantize.engine.store.kept_outputs import KeptOutputs
from quantize.errors import is_full_disk
from quantize.progress import at_layer
from quantize.source.tensors import Stored, moved
from quantize.source.weights import Weights

_SKIPPED = "the output that stands in for those of skipped layers"


class Forwards:
    def __init__(
        self,
        meta_model: MetaModel,
        batches: Mapping[Pass, Batch],
        store: ActivationStore,
        switch: Switch,
        hooks: Callable[[Pass | None], Hooks] = lambda key: Hooks(),
        ranks: Communicator = ALONE,
    ) -> None:
        """Start the passes of a model that `switch` hooks. `hooks` gives a pass's, or for None the experts'."""
        self.meta_model, self.batches, self.store, self.ranks = meta_model, batches, store, ranks
        self.switch, self.hooks = switch, hooks
        # By target. Each gets the decoder layers' outputs that it wants, of the source's passes and of its own.
        self.checkpoints: dict[int, ActivationCheckpoint] = {}
        self.kept_outputs: KeptOutputs | None = None  # likewise
        self.is_following = False  # behind another pass, which reads ahead and deletes shards for both
        self.expert_owners: Sequence[int] | None = None  # the rank for each expert, if not the one with the least work
        self.dispatches_at_once = 1  # that send their tokens to the same experts
        model = meta_model.model
        self._table, self._head = meta_model.table, meta_model.head
        units = [self._table, *meta_model.towers, *meta_model.layers, self._head]
        self._bindings, self._depths = meta_model.bindings_by_unit(units), Counter[Pass]()
        self._following = dict(pairwise([*meta_model.towers, *meta_model.layers]))
        meta_model.fill(self._bindings[None])
        store.shared = partial(_not_of_a_pass, model, batches)
        forwards = {key: partial(_forward, model, batch, meta_model.device) for key, batch in batches.items()}
        self._ahead = UnitAhead(meta_model)
        self.paused = PausedForwards(forwards, units, store, ranks, lambda key: switch.to(hooks(key)))

    def units(self, resume: Callable[[], None] = lambda: None) -> Iterator[tuple[nn.Module, list[Pass]]]:
        """Load and yield each unit before the head, with its waiting passes. Call `resume` before the first layer."""
        has_resumed = False
        for unit, keys in self.paused:
            if unit is self._head:
                return
            if not has_resumed and unit in self.meta_model.layers:
                has_resumed = True
                resume()
                continue
            with self.loaded(unit, self._rows_looked_up(keys) if unit is self._table else None):
                if (following := self._following.get(unit)) and not self.is_following:
                    self._ahead.start(self._bindings[following])
                yield unit, keys

    @contextmanager
    def loaded(self, unit: nn.Module, rows: Tensor | None = None) -> Iterator[None]:
        layers = self.meta_model.layers
        at_layer(layers.index(unit) if unit in layers else None, len(layers))
        if not self.is_following:
            release_shards(self.meta_model.weights, self.ranks)
        self.meta_model.fill(self._bindings[unit], rows, self._ahead.take(self._bindings[unit]))
        try:
            yield
        finally:
            self.unload(unit)

    def unload(self, unit: nn.Module) -> None:
        self.meta_model.clear(self._bindings[unit])
        heap.trim()

    def answer(self, key: Pass, output: Any, side_state: Mapping[int, Any]) -> None:
        """Let a pass go on with what its unit has given, and with what the unit has written to its arguments."""
        call = self.paused.waiting[key]
        self.meta_model.kind.restore_side_state(call.arguments, side_state)
        is_layer = call.module in self.meta_model.layers
        self._depths[key] += is_layer
        if self.kept_outputs and is_layer:
            self.kept_outputs.add(key.batch, self.batches[key].inputs["input_ids"].shape, output, side_state)
        told = [each for n, each in self.checkpoints.items() if key.stream == Stream.SOURCE or n == key.target]
        for checkpoint in told if is_layer else ():
            checkpoint.behind.add(key.name)
        if not (is_layer and (saving := [checkpoint for checkpoint in told if checkpoint.is_wanted])):
            self.paused.answer(key, output)
            return
        shared = {place: dict(state) for place, state in side_state.items() if isinstance(state, MutableMapping)}
        saving[0].save(key.name, self._depths[key], (output, shared), self.store)
        for checkpoint in saving[1:]:
            checkpoint.link(key.name, self._depths[key], saving[0])
        with self.store.borrow(key):  # so that nothing is offloaded between the two
            self.paused.answer(key, output)
            with self._next_arguments(key) as arguments:
                for checkpoint in saving:
                    checkpoint.mark(key.name, self._depths[key], arguments)

    def passes_of(self, target: int) -> list[Pass]:
        """List the passes of a target's quantized stream."""
        return [key for key in self.batches if (key.stream, key.target) == (Stream.QUANTIZED, target)]

    def abandon(self, target: int) -> None:
        """Go on without a target."""
        self.checkpoints.pop(target, None)
        for key in self.passes_of(target):
            self.paused.abandon(key)

    def skip_to(self, checkpoint: ActivationCheckpoint, keys: Iterable[Pass]) -> None:
        """Take the passes, which must wait at their first layer, to where the checkpoint's passes were."""
        for key in [key for key in keys if key in self.paused.waiting and key.name in checkpoint.positions]:
            self._depths[key] = checkpoint.positions[key.name]["depth"]
            try:
                output, _ = checkpoint.load(key.name, self.meta_model.device)
                self.store.put(_SKIPPED, output)
                with self.store.borrow(_SKIPPED):
                    for _ in range(self._depths[key] - 1):
                        self.paused.answer(key, output)
                self.store.drop(_SKIPPED)
                # Afresh, because the model may have changed the first in place.
                output, shared = checkpoint.load(key.name, self.meta_model.device)
                self.meta_model.kind.restore_side_state(self.paused.waiting[key].arguments, shared)
                self.paused.answer(key, output)
            except Exception as error:  # from torch's reader, or from the model's code
                if isinstance(error, MemoryError | torch.OutOfMemoryError) or is_full_disk(error):
                    raise
                raise CannotResumeError(f"{type(error).__name__} on skipping the finished layers") from error
            with self._next_arguments(key) as arguments:
                checkpoint.require(key.name, arguments)

    def logits(self, most: float = math.inf, twin: Tensor | None = None) -> Iterator[Logits]:
        """Yield the logits of each pass, once all wait at the head. More than `most` are computed in slices.

        Ranks meet before the first, and not after it. `twin` is another model's head, which is in memory meanwhile.
        """
        with self.loaded(self._head) if twin is None else self._head_beside(twin):
            for key in sorted(self.paused.waiting):
                yield self._logits(key, most)

    @contextmanager
    def _head_beside(self, twin: Tensor) -> Iterator[None]:
        """Load the head. A 16-bit one takes no more memory than that, and none if it equals `twin`."""
        meta_model, (binding, *others) = self.meta_model, self._bindings[self._head]
        tensor = meta_model.weights.tensors[binding.source]
        is_plain = type(self._head) is nn.Linear and not others and not binding.converter
        if not (is_plain and isinstance(tensor, Stored) and tensor.dtype.itemsize == 2):
            with self.loaded(self._head):
                yield
            return
        release_shards(meta_model.weights, self.ranks)
        with forward_replaced(self._head, head_forward(tensor, twin)):
            yield

    def _logits(self, key: Pass, most: float) -> Logits:
        def finish(output: Tensor) -> Tensor:
            self.paused.answer(key, output)
            return self.paused.results.pop(key)

        with self.paused.borrow(key) as call, call.modes.applied():
            if len(call.shape) == 3 and math.prod(call.shape[:-1]) * len(self._head.weight) > most:
                return sliced(self._head, call.arguments[0].clone(), finish)
            whole = finish(self._head.forward(*call.args, **call.kwargs))
        return lambda sample, positions: whole[sample, positions]

    def close(self) -> None:
        self._ahead.close()
        self.paused.close()
        self.store.close()

    @contextmanager
    def _next_arguments(self, key: Pass) -> Iterator[tuple[Any, ...]]:
        if key not in self.paused.waiting:
            yield ()
            return
        with self.paused.borrow(key) as call:
            yield call.arguments

    def _rows_looked_up(self, keys: list[Pass]) -> Tensor | None:
        if not keys or not isinstance(self._table, nn.Embedding):
            return None
        return torch.cat([self.paused.waiting[key].arguments[0].flatten() for key in keys]).unique().cpu()


def batches_of_rank(batches: Sequence[Batch], ranks: Communicator) -> list[tuple[int, Batch]]:
    """Return the batches that this rank runs, each with its index."""
    return ranks.mine(list(enumerate(batches)), lambda numbered: numbered[1].tokens)


def release_shards(weights: Weights, ranks: Communicator) -> None:
    """If the source is fetched shard by shard, delete the shards that the last layer did not read."""
    used = {shard for part in ranks.gather(weights.files.take_used()) for shard in part}
    ranks.from_main(lambda: weights.files.release(keep=used))


def _forward(model: Any, batch: Batch, device: torch.device) -> Tensor:
    with model_errors():
        return model(**{key: moved(value, device) for key, value in batch.inputs.items()}, use_cache=False).logits


def _not_of_a_pass(model: nn.Module, batches: Mapping[Pass, Batch]) -> Iterator[Tensor]:
    for module in model.modules():
        held = (*vars(module).values(), *module._parameters.values(), *module._buffers.values())
        yield from (value for value in held if isinstance(value, Tensor))
    for batch in batches.values():
        yield from batch.inputs.values()
