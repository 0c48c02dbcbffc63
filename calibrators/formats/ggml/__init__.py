"""llama.cpp's formats. `codes` holds each row's blocks as its files do, scales included. `scales` is empty."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from calibrators.formats.elements import Element
from calibrators.formats.ggml.codebook import Codebook
from calibrators.formats.ggml.codebook_search import CodebookSearch
from calibrators.formats.ggml.fields import Values
from calibrators.formats.ggml.search import LARGEST_HALF, BlockTypeSearch
from calibrators.formats.ggml.types import TYPES, BlockType
from calibrators.formats.search import Search, Tensors, slabs
from calibrators.formats.weights import Slot, WeightFormat


@dataclass(frozen=True)
class Ggml(WeightFormat):
    """With `heads` of (a, b), a row's a x b heads are stored as b x a, and blocks run along that order."""

    heads: tuple[int, int] | None = None

    needs_search: ClassVar[bool] = True
    kind: ClassVar[BlockType]

    @property
    def block(self) -> int:
        return self.kind.size

    @property
    def element(self) -> Element:
        return self.kind.element

    def row_bytes(self, width: int) -> int:
        return width // self.block * self.kind.nbytes

    def layout(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        widths = {"codes": self.row_bytes(shape[1]), "scales": 0}
        return {name: Slot((shape[0], width), (torch.uint8,)) for name, width in widths.items()}

    def column_order(self, width: int) -> Tensor | None:
        return None if self.heads is None else torch.arange(width).view(*self.heads, -1).transpose(0, 1).flatten()

    def peak_scales(self, peaks: Tensor, tensor_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        raise ValueError(f"{self.label} keeps its scales inside its blocks; `search` picks them")

    def search(self, weight: Tensor, amax: float, energy: Tensor | None = None) -> Search:
        _check_range(amax)
        return self._search.of(self.kind, weight, energy)

    @property
    def _search(self) -> type[BlockTypeSearch | CodebookSearch]:
        return CodebookSearch if isinstance(self.element, Codebook) else BlockTypeSearch

    def plain(self, weight: Tensor, amax: float) -> Tensors:
        _check_range(amax)
        order = self.column_order(weight.shape[1])
        return self._plain(weight if order is None else weight[:, order])

    def _plain(self, weight: Tensor) -> Tensors:
        search = self._search.of(self.kind, weight, None, searches=False)
        return search.pack(weight, search.plain(weight))

    def decode(self, stored: Tensors, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        weight = torch.empty(shape, dtype=dtype, device=stored["codes"].device)
        for rows in slabs(weight):
            weight[rows] = self._values(stored["codes"][rows]).view(-1, shape[1])
        order = self.column_order(shape[1])
        return weight if order is None else weight[:, order.argsort()]

    def _values(self, codes: Tensor) -> Tensor:
        kind, values = self.kind, Values()
        parts = codes.reshape(-1, kind.nbytes).split([field.nbytes for field in kind.fields], -1)
        for field, part in zip(kind.fields, parts, strict=True):
            field.read(part, values)
        steps = values["d"].float() * (kind.sub_scales.values(values["s"]) if kind.sub_scales else 1)
        element = kind.element
        weights = element.vectors(values) if isinstance(element, Codebook) else element.values(values["q"])
        weights = weights.unflatten(1, (-1, kind.run)).mul_(steps[..., None])
        if kind.has_offsets:
            weights += (values["m"].float() * (-values["o"].float() if kind.sub_scales else 1))[..., None]
        return weights


class Float16(Ggml):
    name: ClassVar[str] = "f16"
    has_scales: ClassVar[bool] = False
    bits = 16
    block = 1

    def row_bytes(self, width: int) -> int:
        return 2 * width

    def _plain(self, weight: Tensor) -> Tensors:
        codes = weight.to(torch.float16, copy=True).contiguous().view(torch.uint8)
        return {"codes": codes, "scales": codes.new_empty((len(codes), 0))}

    def _values(self, codes: Tensor) -> Tensor:
        return codes.view(torch.float16)


def _check_range(amax: float) -> None:
    if amax > LARGEST_HALF:
        raise ValueError(f"llama.cpp's types have float16 scales, and a weight of size {amax:.3g} is beyond them")


def _format(name: str, kind: BlockType) -> type[Ggml]:
    return type(name.upper(), (Ggml,), {"name": name, "kind": kind, "__module__": __name__})


FORMATS: dict[str, type[Ggml]] = {name: _format(name, kind) for name, kind in TYPES.items()} | {"f16": Float16}
globals().update({cls.__name__: cls for cls in FORMATS.values()})  # pickle looks here, to send one to another rank
