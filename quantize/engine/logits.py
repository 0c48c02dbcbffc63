"""Computes a checkpoint's logits with one layer in memory at a time."""

import shutil
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from quantize.data import Batch
from quantize.engine.compute import Compute
from quantize.engine.model.hooks import FakeQuantHooks, Switch
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.passes.forwards import Forwards, batches_of_rank
from quantize.engine.passes.head import Logits
from quantize.engine.passes.pause import Pass, Stream
from quantize.engine.passes.streams import steps_of_unit
from quantize.engine.ranks import ALONE, Communicator
from quantize.engine.store.activations import ActivationStore
from quantize.engine.store.checkpoint import ActivationCheckpoint, CannotResumeError, are_intact
from quantize.jsonfile import read_sealed
from quantize.progress import log
from quantize.source.weights import Weights

LOGITS_AT_ONCE = 2**23
_POSITIONS = "marks.json"


class Place(NamedTuple):
    """A pass has come this far. Before a layer's experts, and in a layer without any, `expert` is -1."""

    layer: int
    expert: int = -1


class ModelPass:
    """Runs a model on this rank's batches, with activations and KV cache rounded as its checkpoint says.

    It can be run a part at a time. The folder `memo`, of which each rank has its own, gets the last layer's outputs.
    If all ranks have them there, no layer is run.
    """

    def __init__(
        self,
        weights: Weights,
        batches: Sequence[Batch],
        compute: Compute,
        trust_remote_code: bool = False,
        store: Callable[[], ActivationStore] = ActivationStore,
        memo: Path | None = None,
        ranks: Communicator = ALONE,
    ) -> None:
        def start() -> Forwards:
            meta_model, switch = MetaModel(weights, compute, trust_remote_code), Switch()
            meta_model.hook(switch, weights.packed, kv=bool(weights.kv_scales))
            hooks = FakeQuantHooks(weights.packed, weights.kv_scales, weights.kv_format)
            passes = {Pass(Stream.SOURCE, index): batch for index, batch in batches_of_rank(batches, ranks)}
            return Forwards(meta_model, passes, store(), switch, lambda key: hooks, ranks)

        self._start, self.forwards = start, start()
        self.place = Place(0)
        self._steps = self._run(memo)

    def run_to(self, place: Place) -> None:
        """Go on until everything before `place` has run. Ranks must give the same."""
        while self.place < place and (reached := next(self._steps, None)):
            self.place = reached

    def finish(self, on_layer: Callable[[], None] = lambda: None) -> None:
        """Run all that is left before the head. `on_layer` is called after each layer."""
        for index in range(self.place.layer, len(self.forwards.meta_model.layers)):
            self.run_to(Place(index + 1))
            on_layer()
        deque(self._steps, 0)

    def logits(self, beside: "ModelPass | None" = None) -> Generator[Logits]:
        """Yield each batch's logits. `beside` is a pass that has begun to yield its own, and may lend its head."""
        self.finish()
        yield from self.forwards.logits(LOGITS_AT_ONCE, beside.forwards.meta_model.head.weight if beside else None)

    def hidden_states(self) -> Iterator[Tensor]:
        """Yield what each batch gives the head, `[samples, positions, width]`. The head is not loaded."""
        self.finish()
        for key in sorted(self.forwards.paused.waiting):
            with self.forwards.paused.borrow(key) as call:
                states = call.arguments[0].clone()
            yield states

    def close(self) -> None:
        self._steps.close()
        self.forwards.close()

    def _run(self, memo: Path | None) -> Generator[Place]:
        try:
            yield from _run_units(self.forwards, memo)
        except CannotResumeError as error:
            log.info("The source's stored outputs could not be used (%s), so it is run again.", error)
            self.forwards.close()
            self.forwards = self._start()
            yield from _run_units(self.forwards, None)


def stream_logits(weights: Weights, batches: Sequence[Batch], compute: Compute) -> Iterator[Logits]:
    """Yield each batch's logits, from a `ModelPass` of their own."""
    with closing(ModelPass(weights, batches, compute)) as model:
        yield from model.logits()


def _run_units(forwards: Forwards, memo: Path | None) -> Iterator[Place]:
    """Run every unit before the head. Yield the place that is next, after each expert and each layer."""
    layers, ranks = forwards.meta_model.layers, forwards.ranks

    def resume() -> None:
        if not (memo and all(ranks.gather(memo.is_dir()))):
            return
        fault = None
        try:
            forwards.skip_to(_kept(memo), forwards.batches)
        except CannotResumeError as error:
            fault = str(error)
        if fault := next(filter(None, ranks.gather(fault)), None):
            raise CannotResumeError(fault)

    for unit, keys in forwards.units(resume):
        if memo and unit is layers[-1]:
            forwards.checkpoints = {0: ActivationCheckpoint(memo.with_name(uuid.uuid4().hex))}
        for expert in steps_of_unit(forwards, unit, keys):
            if unit in layers and ranks.size == 1:  # ranks have different experts, and must stop alike
                yield Place(layers.index(unit), expert + 1)
        if unit in layers:
            forwards.unload(unit)
            yield Place(layers.index(unit) + 1)
    if memo and forwards.checkpoints:
        _keep(forwards.checkpoints[0], memo)


def _keep(checkpoint: ActivationCheckpoint, memo: Path) -> None:
    folder = checkpoint.folder
    checkpoint.seal(_POSITIONS)
    try:
        folder.rename(memo)
    except OSError:  # another run was first
        shutil.rmtree(folder)


def _kept(memo: Path) -> ActivationCheckpoint:
    kept = read_sealed(memo / _POSITIONS)
    if not kept or not are_intact(memo, kept["files"].items()):
        shutil.rmtree(memo, ignore_errors=True)
        raise CannotResumeError("their files are damaged")
    return ActivationCheckpoint(memo, kept["marks"])
