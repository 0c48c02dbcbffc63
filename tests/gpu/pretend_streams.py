"""The pretend GPU's streams. Work is done at once, but it is an error to rely on an order that CUDA would not keep."""

import threading
from contextlib import contextmanager

import torch

CUDA = torch.device("cuda", 0)


class Event:
    def __init__(self, follows):
        self.follows = dict(follows)

    def synchronize(self):
        local.on_wait()


class Stream(torch.Stream):  # `record_stream` takes no other type
    device = CUDA
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __new__(cls, device=None):
        return super().__new__(cls, device="cpu")

    def __init__(self, device=None):
        self.follows = {self: 0}  # for each stream, how many of its operations this one's next comes after

    def record_event(self):
        return Event(self.follows)

    def wait_event(self, event):
        self.follows |= {other: count for other, count in event.follows.items() if count > self.follows.get(other, 0)}

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def use(self, storage, name):
        writer, count = getattr(storage, "written", (self, 0))
        if self.follows.get(writer, 0) < count and writer is not self:
            raise RuntimeError(f"{name} does not wait for the stream that writes its tensor")
        if self not in getattr(storage, "streams", [self]):
            raise RuntimeError(f"{name} uses memory of another stream without record_stream")

    def write(self, storage):
        self.follows[self] += 1
        storage.written = self, self.follows[self]


COMPUTING = Stream()


class _Local(threading.local):
    stream = COMPUTING
    on_wait = None  # set by the thread's PretendGpu


local = _Local()


@contextmanager
def using(stream):
    earlier, local.stream = local.stream, stream
    try:
        yield
    finally:
        local.stream = earlier


ANSWERS = {"Stream": Stream, "stream": using, "current_stream": lambda device=None: local.stream}
