"""Takes the scoring text through the source just behind the calibration, so that the two share one reading of it.

Scoring has a model of its own, since it computes in float32 and its tokens must not be calibrated on. Only the bytes
are shared: whichever of the two reads a matrix first leaves it in memory for the other.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from quantize.engine.logits import ModelPass, Place
from quantize.engine.ranks import Communicator
from quantize.planning.plan import Plan
from quantize.progress import log
from quantize.source.held import Region
from quantize.source.matrices import Matrix
from quantize.source.tensors import nbytes
from quantize.source.weights import Weights

EXPERTS_HELD = 6  # each of the two is at one expert, and reads ahead
_SCALES_READ_WHOLE = 1 / 64  # bytes a weight; a stack's scales that take less are not read expert by expert
_MOST_LAYERS_FETCHED = 4  # that the calibration has skipped, of a source whose shards only the calibration deletes


class Follower:
    """A follower is told how far the calibration has come, and takes the source's pass as far.

    One process follows expert by expert. Ranks can only meet between layers, so each holds its own experts of a layer,
    as far as `spare` bytes allow, and then runs those same ones for scoring.
    """

    def __init__(self, source: Weights, start: Callable[[], ModelPass] | None, ranks: Communicator, spare: int) -> None:
        """Without a pass to `start`, it only holds what one target has read for the others."""
        self._source, self._start, self._ranks = source, start, ranks
        self._held, self._is_following = source.files.origins[-1].held, True
        self.reference: ModelPass | None = None  # None until the first layer, and after a failure
        self.seconds = 0.0
        regions = list(_regions(source))
        self._experts = 1 + max((r.expert + r.pieces - 1 for r in regions if r.expert is not None), default=-1)
        layers = {region.layer for region in regions if region.expert is not None}
        size = sum(r.size * r.pieces for r in regions if r.expert is not None) // max(len(layers) * self._experts, 1)
        self._held.hold(regions, EXPERTS_HELD if ranks.size == 1 or not start else spare // max(size, 1))

    def after_weight(self, matrix: Matrix) -> None:
        """Call this when a matrix has been quantized."""
        if self._ranks.size == 1 and matrix.expert and matrix.part == "text" and matrix.layer is not None:
            self._run_to(Place(matrix.layer, matrix.expert.index + 1))

    def after_layer(self, layer: int) -> None:
        """Call this on every rank when a decoder layer has been quantized."""
        self._run_to(Place(layer + 1))

    def stop(self) -> None:
        """Hold nothing more. Scoring runs whatever is left of the pass."""
        self._held.hold((), 0)
        self._is_following = False
        if self.reference:
            self.reference.forwards.is_following = False
            self.reference.forwards.expert_owners = None

    def finish(self) -> None:
        """Run what is left of the pass, so that its outputs are kept, and close it."""
        self.stop()
        if self.reference:
            with self._timed_and_harmless():
                self.reference.finish()
        self.close()

    def close(self) -> None:
        self.stop()
        if self.reference:
            self.reference.close()
            self.reference = None

    def _run_to(self, place: Place) -> None:
        if not self._start:
            self._held.release(place.layer - 1)
            return
        first = self.reference.place.layer if self.reference else 0
        if self._source.is_rolling and place.layer - first > 1 + _MOST_LAYERS_FETCHED:
            self.stop()
        if not self._is_following:
            return
        with self._timed_and_harmless():
            reference = self.reference = self.reference or self._start()
            reference.forwards.is_following = True
            for layer in range(first, place.layer):
                reference.forwards.expert_owners = self._readers(layer)
                reference.run_to(Place(layer + 1))
                self._held.release(layer)
            reference.run_to(place)

    def _readers(self, layer: int) -> list[int] | None:
        """Return for each of a layer's experts the rank that has read most of it, or None if they were not read."""
        read = self._ranks.gather(self._held.expert_bytes(layer))
        if self._ranks.size == 1 or not any(read):
            return None
        return [max(range(len(read)), key=lambda rank: read[rank][index]) for index in range(self._experts)]

    @contextmanager
    def _timed_and_harmless(self) -> Iterator[None]:
        """Count the seconds. A failure, such as a lack of memory, must not cost the run its checkpoint."""
        started = time.monotonic()
        try:
            with self._ranks.together():
                yield
        except Exception as error:
            log.warning("Scoring will read the source again: beside calibration it met %r.", error)
            self.close()
        self.seconds += time.monotonic() - started


@contextmanager
def keep_for_all(plans: Sequence[Plan], room: int) -> Iterator[None]:
    """Hold what each of several runs would read by itself, the smallest tensors first, in at most `room` bytes.

    That is all outside the layers' matrices, such as the embeddings and the head, and the matrices that runs copy.
    """
    source, copied = plans[0].source, Counter(name for plan in plans for name in plan.unquantized_tensors)
    in_layers, kept = {(region.file, region.start) for region in _regions(source)}, []
    for name, stored in sorted(source.stored.items(), key=lambda item: nbytes(item[1])):
        is_read_by_each = (stored.file, stored.offset) not in in_layers or copied[name] > 1
        if len(plans) > 1 and is_read_by_each and 0 < (size := nbytes(stored)) <= room:
            kept.append(Region(stored.offset, size, 1, stored.file, 0, None))
            room -= size
    with source.files.origins[-1].held.keeping(kept):
        yield


def _regions(source: Weights) -> Iterator[Region]:
    """Yield the stored tensors that the decoder layers' matrices are read from."""
    users = defaultdict(list)
    for matrix in source.matrices.values():
        for part in source.parts(matrix.tensor) if matrix.part == "text" else ():
            users[part].append(matrix)
    for part, (first, *others) in users.items():
        if first.layer is None or not (stored := source.stored.get(part)) or not (size := nbytes(stored)):
            continue
        experts = {matrix.expert.index for matrix in (first, *others) if matrix.expert}
        whole = Region(stored.offset, size, 1, stored.file, first.layer, None)
        if len(experts) <= 1:
            yield whole._replace(expert=min(experts, default=None))
        elif size < _SCALES_READ_WHOLE * len(experts) * math.prod(first.shape):
            yield whole
        elif len(experts) == stored.shape[0]:
            yield whole._replace(size=size // len(experts), pieces=len(experts), expert=0)
