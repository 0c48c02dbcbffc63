"""Computes a checkpoint's logits with one layer in memory at a time."""

import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from quantize.data import Batch
from quantize.engine.compute import Compute
from quantize.engine.model.hooks import FakeQuantHooks, Switch
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.passes.forwards import Forwards, batches_of_rank
from quantize.engine.passes.head import Logits
from quantize.engine.passes.pause import Pass, Stream
from quantize.engine.passes.streams import run_unit
from quantize.engine.ranks import ALONE, Communicator
from quantize.engine.store.activations import ActivationStore
from quantize.engine.store.checkpoint import ActivationCheckpoint, CannotResumeError, are_intact
from quantize.jsonfile import read_sealed
from quantize.progress import log
from quantize.source.weights import Weights

LOGITS_AT_ONCE = 2**23
_POSITIONS = "marks.json"


def stream_logits(
    weights: Weights,
    batches: Sequence[Batch],
    compute: Compute,
    trust_remote_code: bool = False,
    on_layer: Callable[[], None] = lambda: None,
    store: ActivationStore | None = None,
    memo: Path | None = None,
    ranks: Communicator = ALONE,
) -> Iterator[Logits]:
    """Yield the logits of each of `batches_of_rank`, with activations and KV cache rounded as the checkpoint says.

    The folder `memo`, which is for one rank alone, gets the last layer's outputs. If it has them, no layer is run.
    """
    meta_model, switch = MetaModel(weights, compute, trust_remote_code), Switch()
    meta_model.hook(switch, weights.packed, kv=bool(weights.kv_scales))
    hooks = FakeQuantHooks(weights.packed, weights.kv_scales, weights.kv_format)
    passes = {Pass(Stream.SOURCE, index): batch for index, batch in batches_of_rank(batches, ranks)}
    try:
        forwards = Forwards(meta_model, passes, store or ActivationStore(), switch, lambda key: hooks, ranks)
        with closing(forwards):
            _run_layers(forwards, on_layer, memo)
            if memo and forwards.checkpoint:
                _keep(forwards.checkpoint, memo)
            yield from forwards.logits(LOGITS_AT_ONCE)
    except CannotResumeError as error:
        log.info("The source's stored outputs could not be used (%s), so it is run again.", error)
        yield from stream_logits(weights, batches, compute, trust_remote_code, on_layer, store)


def _run_layers(forwards: Forwards, on_layer: Callable[[], None], memo: Path | None) -> None:
    layers = forwards.meta_model.layers

    def resume() -> None:
        if memo and memo.is_dir():
            forwards.skip_to(_kept(memo))
            for _ in layers:
                on_layer()

    for unit, keys in forwards.units(resume):
        if memo and unit is layers[-1]:
            forwards.checkpoint = ActivationCheckpoint(memo.with_name(uuid.uuid4().hex))
        run_unit(forwards, unit, keys)
        if unit in layers:
            on_layer()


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
