"""A checkpoint's logits, streamed."""

import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import torch

from quantize.data import Batch
from quantize.engine.seal import are_intact, read_sealed, write_sealed
from quantize.engine.shelf import Shelf
from quantize.engine.skeleton import Skeleton
from quantize.engine.stream import Stream
from quantize.engine.taps import Simulation
from quantize.engine.trail import OffTrailError, Trail, files
from quantize.progress import log
from quantize.source.weights import Weights

_MARKS = "marks.json"


def stream_logits(
    weights: Weights,
    batches: Sequence[Batch],
    device: torch.device,
    trust_remote_code: bool = False,
    on_layer: Callable[[], None] = lambda: None,
    shelf: Shelf | None = None,
    memo: Path | None = None,
) -> Iterator[torch.Tensor]:
    """Each batch's logits, with activations and the KV cache quantized as the checkpoint says.

    The folder `memo` gets the last layer's outputs. If it has them already, no layer is run.
    """
    skeleton = Skeleton(weights, device, trust_remote_code)
    taps = Simulation(weights.packed, weights.kv_scales)
    skeleton.tap(taps, weights.packed, kv=bool(weights.kv_scales))
    try:
        with closing(Stream(skeleton, dict(enumerate(batches)), taps, shelf or Shelf())) as stream:
            _to_the_head(stream, on_layer, memo)
            yield from stream.logits()
    except OffTrailError as error:
        log.info("The source's stored outputs could not be used (%s), so it is run again.", error)
        yield from stream_logits(weights, batches, device, trust_remote_code, on_layer, shelf)


def _to_the_head(stream: Stream, on_layer: Callable[[], None], memo: Path | None) -> None:
    layers = stream.skeleton.layers
    known = memo if memo and memo.is_dir() else None
    for unit, calls in stream:
        if known and unit in layers:
            kept = read_sealed(known / _MARKS)
            if not kept or not are_intact(known, kept["files"].items()):
                shutil.rmtree(known, ignore_errors=True)
                raise OffTrailError("their files are damaged")
            stream.skip(Trail(known), kept["marks"])
            known = memo = None
            for _ in layers:
                on_layer()
            continue
        if memo and unit is layers[-1]:
            stream.trail = Trail(memo.with_name(uuid.uuid4().hex))
        with stream.loaded(unit, calls):
            stream.run(unit, calls)
        if unit in layers:
            on_layer()
    if memo and stream.trail:
        folder, marks = stream.trail.folder, stream.trail.marks
        write_sealed(folder / _MARKS, {"marks": marks}, folder, files(marks))
        try:
            stream.trail.folder.rename(memo)
        except OSError:  # another run was first
            shutil.rmtree(stream.trail.folder)
