"""Tensors that are known by their header and read on demand."""

import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from quantize.errors import QuantizeError
from quantize.source import hub
from quantize.source.files import Files

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
CHUNK_BYTES = 16 * 2**20
_FEW_ROWS = 1 / 8  # of a table; up to this many are worth a read each
# Words in a tensor's own name, as in Gemma 4's input_max and in GPT-NeoX's masked_bias.
_UPPER_BOUNDS = {"max", "upper"}
_LOWER_BOUNDS = {"min", "lower", "masked"}


class Lazy(Protocol):
    """A tensor whose values are read on demand. One that cannot read a part of itself cheaply sets `is_read_whole`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of a copy. `read` may give more precision than that."""

    def read(self, rows: slice | None = None) -> torch.Tensor:
        """Return the values, or a contiguous range of the first axis."""


@dataclass(frozen=True, slots=True)
class Stored:
    """A run of bytes in a file. It is read, not mapped, so memory is given back as soon as the tensor goes."""

    files: Files
    file: str
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def read(self, rows: slice | None = None) -> torch.Tensor:
        shape, skip = self.shape, 0
        if rows is not None:
            start, stop, _ = rows.indices(shape[0])
            skip = start * math.prod(shape[1:]) * self.dtype.itemsize
            shape = (stop - start, *shape[1:])
        tensor = torch.empty(shape, dtype=self.dtype)
        if self.files.read_into(self.file, self.offset, skip, raw(tensor)) != tensor.nbytes:
            raise QuantizeError(f"{self.file} in {self.files.name} is cut off. Download or copy it again.")
        return tensor

    def peek(self, start: int, count: int) -> bytes:
        """Return some of its bytes from the hub without downloading its file, or none if a mirror cannot."""
        return hub.head(self.files.name, self.files.prefix + self.file, self.files.revision, count, self.offset + start)

    def member(self, index: int) -> "Stored":
        """Return one entry of the first axis, such as an expert of a stack, as a tensor of its own."""
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, offset=self.offset + index * size, shape=self.shape[1:])


@dataclass(frozen=True, slots=True)
class Computed:
    """A tensor that is made whole each time it is read."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    compute: Callable[[], torch.Tensor]
    is_read_whole = True

    def read(self, rows: slice | None = None) -> torch.Tensor:
        return self.compute() if rows is None else self.compute()[rows]


@dataclass(frozen=True, slots=True)
class Stack:
    """Tensors of one shape, on a new first axis. Only the members that are asked for are read."""

    members: Sequence[Lazy]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.members), *self.members[0].shape

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.members[0].dtype == torch.float64 else self.members[0].dtype

    def read(self, rows: slice | None = None) -> torch.Tensor:
        return torch.stack([member.read().to(self.dtype) for member in self.members[rows or slice(None)]])


def raw(tensor: torch.Tensor) -> memoryview:
    """Return the bytes of a tensor on the CPU, shared with it if it is contiguous."""
    if tensor.numel() == 0:
        return memoryview(bytearray())
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def nbytes(tensor: Lazy) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def chunks(tensor: Lazy) -> Iterator[torch.Tensor]:
    """Yield the tensor in pieces of its first axis, so that memory does not follow its size."""
    size = nbytes(tensor)
    if size <= CHUNK_BYTES or getattr(tensor, "is_read_whole", False):
        yield tensor.read()
        return
    step = max(1, tensor.shape[0] * CHUNK_BYTES // size)
    for start in range(0, tensor.shape[0], step):
        yield tensor.read(slice(start, start + step))


def read_as(tensor: Lazy, dtype: torch.dtype, device: torch.device, rows: torch.Tensor | None = None) -> torch.Tensor:
    """Read and convert a tensor piece by piece, so that it is never held twice. Rows outside `rows` stay unset."""
    start, size = 0, math.prod(tensor.shape) * dtype.itemsize
    if rows is not None and size and device.type == "cpu":  # in small pages, of which most are never touched
        values = torch.frombuffer(mmap.mmap(-1, size), dtype=dtype).view(tensor.shape)
    else:
        values = torch.empty(tensor.shape, dtype=dtype, device=device)
    if rows is not None and isinstance(tensor, Stored) and 0 < len(rows) <= _FEW_ROWS * len(values):
        values[moved(rows, device)] = moved(rows_of(tensor, rows.tolist()), device).to(dtype)
        return values
    for chunk in chunks(tensor):
        stop = start + len(chunk)
        if rows is None:
            values[start:stop] = moved(chunk, device)
        else:
            wanted = rows[(rows >= start) & (rows < stop)]
            values[moved(wanted, device)] = moved(chunk[wanted - start], device).to(dtype)
        start = stop
    return values


def rows_of(tensor: Lazy, rows: Sequence[int]) -> torch.Tensor:
    """Read these entries of the first axis, one by one."""
    return torch.cat([tensor.read(slice(row, row + 1)) for row in rows])


def moved(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the values on a device. A GPU gets the host's through small pinned pieces, and is not waited for."""
    if not values.is_cpu or device.type != "cuda":
        return values.to(device)
    there, count = torch.empty(values.shape, dtype=values.dtype, device=device), CHUNK_BYTES // values.itemsize
    for piece, part in zip(there.view(-1).split(count), values.reshape(-1).split(count), strict=True):
        piece.copy_(part.pin_memory(), non_blocking=True)
    return there


def peak(values: torch.Tensor) -> float:
    """Return the largest magnitude, or NaN if there is one."""
    return peak_tensor(values).item()


def peak_tensor(values: torch.Tensor) -> torch.Tensor:
    """Return `peak` as a tensor beside the values, so that a GPU is not waited for."""
    if values.numel() == 0:
        return torch.zeros((), device=values.device)
    if values.dtype == torch.float8_e4m3fn:  # torch has no reductions for it, but its codes are ordered
        return (values.view(torch.uint8) & 0x7F).max().view(values.dtype).float()
    if values.dtype in (torch.bfloat16, torch.float16):  # likewise, and much faster as integers
        return (values.view(torch.int16) & 0x7FFF).max().view(values.dtype).float()
    low, high = torch.aminmax(values.float() if values.itemsize == 1 else values)
    return torch.maximum(-low, high)


def numbers(scalars: Sequence[torch.Tensor]) -> list[float]:
    """Return the values of tensors that hold one number each. A GPU is waited for once, however many they are."""
    found: dict[int, float] = {}
    for device in {scalar.device for scalar in scalars}:
        places = [place for place, scalar in enumerate(scalars) if scalar.device == device]
        found.update(zip(places, torch.stack([scalars[place] for place in places]).tolist(), strict=True))
    return [found[place] for place in range(len(scalars))]


def larger(a: float, b: float) -> float:
    """Return the larger number or, unlike `max`, a NaN on either side."""
    return a if a > b or math.isnan(a) else b


def is_open_bound(name: str, values: torch.Tensor) -> bool:
    """Tell whether this is an infinity that is meant: a bound that clips nothing, or the score of a mask."""
    words = set(name.rpartition(".")[2].lower().split("_"))
    if values.numel() != 1 or not math.isinf(value := values.float().item()):
        return False
    return bool(words & (_UPPER_BOUNDS if value > 0 else _LOWER_BOUNDS))


def same_bytes(a: Lazy, b: Lazy) -> bool:
    if a is b or (a.dtype, a.shape) != (b.dtype, b.shape):
        return a is b
    return raw(a.read()) == raw(b.read())
