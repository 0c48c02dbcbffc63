"""Holds on to the bytes of a layer that have just been read, so that a second reader does not go to the files."""

import threading
from bisect import bisect_right
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

ReadInto = Callable[[str, int, int, memoryview], int]  # as `Files.read_into`


class Region(NamedTuple):
    """A stored tensor of a layer. It is held in `pieces` of `size` bytes each, of which a stack has one an expert."""

    start: int
    size: int
    pieces: int
    file: str
    layer: int
    expert: int | None  # of its first piece


class _Piece:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.content: np.ndarray | None = None


_Pieces = dict[tuple[str, int], _Piece]  # by file and position


class HeldReads:
    """Every read of a tensor passes through one of these. It holds nothing until `hold` is called."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: HeldReads | None = None  # what is held whatever the layer
        self.hold((), 0)

    def hold(self, regions: Iterable[Region], most_experts: int) -> None:
        """From now on hold what is read of `regions`: of experts only the latest few, and the rest until `release`."""
        by_file = defaultdict(list)
        for region in sorted(regions, key=lambda region: region.start):
            by_file[region.file].append(region)
        with self._lock:
            self._regions, self._most_experts, self._first_layer = dict(by_file), most_experts, 0
            self._dense: dict[int, _Pieces] = {}  # by layer
            self._experts = OrderedDict[tuple[int, int], _Pieces]()  # by layer and index, the latest used last
            self._expert_bytes: dict[int, Counter[int]] = defaultdict(Counter)

    @contextmanager
    def keeping(self, regions: Iterable[Region]) -> Iterator[None]:
        """Also hold what is read of `regions`, which are no expert's, until the block ends."""
        self._kept = HeldReads()
        self._kept.hold(regions, 0)
        try:
            yield
        finally:
            self._kept = None

    def release(self, layer: int) -> None:
        """Let go of this layer and the earlier ones, for good."""
        with self._lock:
            self._first_layer = layer + 1
            self._dense = {index: pieces for index, pieces in self._dense.items() if index > layer}
            self._experts = OrderedDict(item for item in self._experts.items() if item[0][0] > layer)
            self._expert_bytes.pop(layer, None)

    def expert_bytes(self, layer: int) -> Counter[int]:
        """Count the bytes that have been read of each of a layer's experts, whether or not they are still held."""
        with self._lock:
            return Counter(self._expert_bytes[layer])

    def read_into(self, file: str, start: int, skip: int, buffer: memoryview, from_file: ReadInto) -> int:
        """Do what `from_file` does, and call it only for what is not held."""
        if (kept := self._kept) and kept._region(file, start + skip, len(buffer)):
            return kept.read_into(file, start, skip, buffer, from_file)
        if (region := self._region(file, start + skip, len(buffer))) is None:
            return from_file(file, start, skip, buffer)
        wanted, done = np.frombuffer(buffer, np.uint8), 0
        while done < len(wanted):
            index, within = divmod(start + skip + done - region.start, region.size)
            with (piece := self._piece(region, index)).lock:
                if (content := piece.content) is None:
                    content = np.empty(region.size, np.uint8)
                    if from_file(file, region.start, index * region.size, content.data) != region.size:
                        return done
                    piece.content = content
            part = content[within : within + len(wanted) - done]
            wanted[done : done + len(part)] = part
            done += len(part)
        return done

    def _region(self, file: str, position: int, count: int) -> Region | None:
        regions = self._regions.get(file, [])
        if not count or not (after := bisect_right(regions, position, key=lambda region: region.start)):
            return None
        region = regions[after - 1]
        is_within = position + count <= region.start + region.pieces * region.size
        return region if is_within and region.layer >= self._first_layer else None

    def _piece(self, region: Region, index: int) -> _Piece:
        with self._lock:
            if region.expert is None:
                pieces = self._dense.setdefault(region.layer, {})
            else:
                pieces = self._experts.setdefault(key := (region.layer, region.expert + index), {})
                self._experts.move_to_end(key)
                self._expert_bytes[region.layer][key[1]] += region.size
                if len(self._experts) > self._most_experts:
                    self._experts.popitem(last=False)
            return pieces.setdefault((region.file, region.start + index * region.size), _Piece())
