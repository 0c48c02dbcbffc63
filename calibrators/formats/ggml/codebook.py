"""llama.cpp's codebooks, whose entries are vectors of eight or four weights. The `gguf` package holds the tables."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from calibrators.formats.elements import Element, pack_bits
from calibrators.formats.ggml.fields import Values
from calibrators.kernels.rule import SHIFT, Book, Signs
from calibrators.numerics import Grid, constant

_NEAR = 16  # entries that are tried for a vector. Trying 128 lowers the loss by under 0.5%


@dataclass(frozen=True)
class Codebook(Element):
    """As an `Element`, this is the grid of one coordinate. Only some combinations of its values are entries."""

    name: str  # of the type, in `gguf`
    signs: Signs

    @property
    def length(self) -> int:
        """Return the weights in an entry."""
        return _entries(self.name).shape[1]

    @property
    def vector(self) -> int:
        return 8 if self.signs == Signs.EVEN else self.length  # two entries of four share their signs' parity

    @property
    def grid(self) -> Grid:
        lowest, highest = _entries(self.name).aminmax()
        return -1, 0.0, lowest.item(), highest.item()  # no kernel rounds to it

    @property
    def rms(self) -> float:
        return _entries(self.name).square().mean().sqrt().item()

    def on(self, device: torch.device) -> Book:
        return _book(self, device)

    def round(self, x: Tensor) -> Tensor:
        return self.values(self.levels(x))

    def levels(self, x: Tensor) -> Tensor:
        return nearest_levels(self.on(x.device), x)

    def values(self, levels: Tensor) -> Tensor:
        return self.on(levels.device).levels[levels.long()]

    def vectors(self, values: Values) -> Tensor:
        """Decode the entries `q` and signs `n` of some blocks to `[blocks, weights]`, in steps."""
        entries, negative = values["q"], values["n"]
        found = _entries(self.name, entries.device).index_select(0, entries.flatten()).view(*negative.shape, -1)
        if self.signs >= Signs.SHIFTED_BLOCKS:
            return found.add_(torch.where(negative[..., None] != 0, -SHIFT, SHIFT)).flatten(1)
        signs = _signs(self.signs, entries.device).index_select(0, negative.flatten())
        return found.mul_(signs.view_as(found)).flatten(1)

    def codes(self, weights: Tensor) -> Values:
        """Undo `vectors`."""
        book, vectors = self.on(weights.device), weights.unflatten(1, (-1, self.length))
        if self.signs >= Signs.SHIFTED_BLOCKS:
            shifts = vectors[..., 0] - vectors[..., 0].round()
            negative = shifts[:, :: 4 if self.signs == Signs.SHIFTED_BLOCKS else 1] < 0
        else:
            negative, vectors = pack_bits((weights < 0).view(torch.uint8), 1), vectors.abs()
        return {"q": book.near[:, 0][cells(book, vectors)], "n": negative}


def nearest_levels(book: Book, x: Tensor) -> Tensor:
    """Return the index of each value's nearest level. A tie goes down, and NaN to the lowest."""
    levels = torch.zeros_like(x, dtype=torch.uint8)
    for midpoint in (book.levels[1:] + book.levels[:-1]) / 2:
        levels += x > midpoint
    return levels


def cells(book: Book, vectors: Tensor) -> Tensor:
    """Return the cell that each of `[..., vector]` lies in."""
    digits = len(book.levels) ** torch.arange(vectors.shape[-1], dtype=torch.int32, device=vectors.device)
    return (nearest_levels(book, vectors) * digits).sum(-1)


@cache
def _entries(name: str, device: torch.device | str = "cpu") -> Tensor:
    from gguf import quants  # it is slow to import

    (kind := getattr(quants, name)).init_grid()
    return torch.from_numpy(kind.grid[0, 0]).to(device, non_blocking=True)


@cache
def _signs(signs: Signs, device: torch.device) -> Tensor:
    """Return the eight signs that each stored value stands for."""
    patterns = range(256) if signs == Signs.FREE else (low | (low.bit_count() % 2) << 7 for low in range(128))
    table = [-1.0 if pattern >> bit & 1 else 1.0 for pattern in patterns for bit in range(8)]
    return constant(table, torch.float32, device).view(-1, 8)


@cache
def _book(codebook: Codebook, device: torch.device) -> Book:
    with torch.device("cpu"):
        values = _entries(codebook.name)
        levels, entries = values.unique(return_inverse=True)
        centres = torch.cartesian_prod(*[levels] * codebook.length).flip(1)
        # These are whole numbers, so the order is the same on every machine.
        distances = torch.addmm(values.double().square().sum(1), centres.double(), values.double().T, alpha=-2)
        ranked = distances.mul_(len(values)).add_(torch.arange(len(values)))
        near = ranked.topk(_NEAR, largest=False).indices
        words = (entries << 4 * torch.arange(codebook.length)).sum(1).int()
    tables = (table.to(device, non_blocking=True) for table in (levels, entries, near.int(), words[near]))
    return Book(codebook.signs, *tables)
