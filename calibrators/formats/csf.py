"""csf_32x2_v1, Local Inference Lab's lossless packing of NVFP4 block scales.

Each row has a base. A scale byte up to 15 above it is a 4-bit code; any other is listed as an exception.

The format orders cells by tiles of 128 x 4 that hold blocks of 32 x 2. That comes to this: in each band of 128
rows, the column pairs run left to right, each from top to bottom. Here an odd last column is padded to a pair, so
that every block has 64 cells and an exception's position is its index among them.
"""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_DTYPES = {
    "bases": torch.uint8,
    "codes": torch.uint8,
    "exceptions": torch.uint16,
    "page_bases": torch.uint32,
    "offsets": torch.uint16,
}
FIELDS = tuple(_DTYPES)

BLOCK_ROWS = 32
_BLOCK_CELLS = 2 * BLOCK_ROWS
_BAND_ROWS = 128
_PAGE_TILES = 32
_WINDOW = 16
_LARGEST_BASE = 256 - _WINDOW
_CELLS_AT_A_TIME = 1 << 19


class _Run(NamedTuple):
    """Consecutive bands of one height, and their place among the matrix's rows, code bytes and blocks."""

    height: int
    rows: slice
    codes: slice
    blocks: slice


def pack(scales: Tensor) -> dict[str, Tensor]:
    """Pack uint8 `[rows, cols]` into the five one-dimensional fields, with the fewest exceptions possible."""
    if scales.dtype != torch.uint8 or scales.ndim != 2:
        raise ValueError(f"csf packs a uint8 matrix; got {scales.dtype} {list(scales.shape)}")
    rows, cols = scales.shape
    _check_shape(rows, cols)
    plain, edges = scales.cpu().numpy(), _page_edges(rows, cols)
    bases, codes = np.empty(rows, np.uint8), np.empty(rows * cols // 2, np.uint8)
    counts, exceptions = np.empty(edges[-1], np.int64), []
    for run in _runs(rows, cols):
        bases[run.rows] = _best_bases(plain[run.rows])
        # A value below its base wraps round to 16 or more, because no base passes 240.
        cells = _to_cells(plain[run.rows] - bases[run.rows, None], run.height)
        outside = np.flatnonzero(cells >= _WINDOW)
        values = cells.reshape(-1)[outside] + bases[run.rows][_row_of(outside, cells.shape)]
        exceptions.append((values.astype(np.uint16) << 8) | (outside % _BLOCK_CELLS).astype(np.uint16))
        counts[run.blocks] = np.bincount(outside // _BLOCK_CELLS, minlength=cells.size // _BLOCK_CELLS)
        cells.reshape(-1)[outside] = 0
        codes[run.codes] = _to_codes(cells, cols)
    before = np.concatenate(([0], np.cumsum(counts)))  # exceptions before each block
    if 2 * before[-1] >= 2**32:
        raise ValueError(f"csf cannot address {before[-1]} exceptions; store these scales unpacked")
    page_starts = before[edges[:-1]]
    offsets = np.insert(before[1:] - np.repeat(page_starts, np.diff(edges)), edges[:-1], 0)
    arrays = bases, codes, np.concatenate(exceptions), (2 * page_starts).astype(np.uint32), offsets.astype(np.uint16)
    return {field: torch.from_numpy(array) for field, array in zip(FIELDS, arrays, strict=True)}


def unpack(fields: Mapping[str, Tensor], rows: int, cols: int) -> Tensor:
    """Undo `pack`, and return uint8 `[rows, cols]`. Malformed fields raise ValueError."""
    _check_shape(rows, cols)
    bases, codes = _field(fields, "bases", rows), _field(fields, "codes", rows * cols // 2)
    if bases.max() > _LARGEST_BASE:
        raise ValueError(f"csf bases must be at most {_LARGEST_BASE}; found {bases.max()}")
    counts = _exception_counts(fields, _page_edges(rows, cols))
    exceptions = _field(fields, "exceptions", int(counts.sum()))
    plain, used = np.empty((rows, cols), np.uint8), 0
    for run in _runs(rows, cols):
        cells = _from_codes(codes[run.codes], run.height, cols)
        blocks = np.repeat(np.arange(cells.size // _BLOCK_CELLS), counts[run.blocks])
        listed = exceptions[used : used + len(blocks)]
        used += len(blocks)
        outside = _exception_cells(blocks, listed & 0xFF, cells.shape, cols)
        cells.reshape(-1)[outside] = (listed >> 8).astype(np.uint8) - bases[run.rows][_row_of(outside, cells.shape)]
        np.add(_from_cells(cells)[:, :cols], bases[run.rows, None], out=plain[run.rows])
    return torch.from_numpy(plain)


def _best_bases(plain: np.ndarray) -> np.ndarray:
    """Return for each row the start of a window that holds the most of its values."""
    low, high = plain.min(1), plain.max(1)
    bases = np.minimum(low, _LARGEST_BASE)
    wide = np.flatnonzero(high - low >= _WINDOW)
    if len(wide):
        first = int(low[wide].min())
        span = int(high[wide].max()) - first + 2  # a leading bin stays empty
        bins = plain[wide] + (np.arange(len(wide)) * span + 1 - first)[:, None]
        below = np.bincount(bins.reshape(-1), minlength=len(wide) * span).cumsum().reshape(-1, span)
        bases[wide] = first + (below[:, _WINDOW:] - below[:, :-_WINDOW]).argmax(1)
    return bases


# Order. `cells` is uint8 [bands, column pairs, height, 2].


def _runs(rows: int, cols: int) -> Iterator[_Run]:
    whole, column_pairs = rows - rows % _BAND_ROWS, -(-cols // 2)
    # A row's histogram has up to 256 bins however narrow the row is.
    step = _BAND_ROWS * max(1, _CELLS_AT_A_TIME // (_BAND_ROWS * max(cols, 256)))
    starts = [*range(0, whole, step), whole, rows]
    for start, stop in pairwise(starts):
        if start < stop:
            blocks = slice(start // BLOCK_ROWS * column_pairs, stop // BLOCK_ROWS * column_pairs)
            codes = slice(start * cols // 2, stop * cols // 2)
            yield _Run(min(_BAND_ROWS, stop - start), slice(start, stop), codes, blocks)


def _page_edges(rows: int, cols: int) -> np.ndarray:
    """Return the index of each page's first block, and then the number of blocks."""
    column_pairs, across = -(-cols // 2), -(-cols // 4)
    band, tile = np.divmod(np.arange(0, -(-rows // _BAND_ROWS) * across, _PAGE_TILES), across)
    down = np.minimum(_BAND_ROWS, rows - band * _BAND_ROWS) // BLOCK_ROWS
    return np.append(
        band * (_BAND_ROWS // BLOCK_ROWS) * column_pairs + 2 * tile * down, rows // BLOCK_ROWS * column_pairs
    )


def _to_cells(matrix: np.ndarray, height: int) -> np.ndarray:
    even = np.pad(matrix, ((0, 0), (0, 1))) if matrix.shape[1] % 2 else matrix
    column_pairs = np.ascontiguousarray(even).view(np.uint16)
    return column_pairs.reshape(-1, height, column_pairs.shape[1]).transpose(0, 2, 1).copy()[..., None].view(np.uint8)


def _from_cells(cells: np.ndarray) -> np.ndarray:
    return cells.view(np.uint16)[..., 0].transpose(0, 2, 1).copy().reshape(-1, cells.shape[1]).view(np.uint8)


def _row_of(indices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    _, column_pairs, height, _ = shape
    return indices // (column_pairs * height * 2) * height + indices // 2 % height


def _to_codes(cells: np.ndarray, cols: int) -> np.ndarray:
    bands = cells.reshape(len(cells), -1)
    if cols % 2:
        bands = np.concatenate((bands[:, : cells.shape[2] * (cols - 1)], cells[:, -1, :, 0]), axis=1)
    twos = bands.view("<u2")
    return (twos | (twos >> 4)).astype(np.uint8).reshape(-1)


def _from_codes(codes: np.ndarray, height: int, cols: int) -> np.ndarray:
    twos = codes.astype("<u2")
    bands = ((twos | (twos << 4)) & 0x0F0F).view(np.uint8).reshape(-1, height * cols)
    if cols % 2:
        last = np.zeros((len(bands), 2 * height), np.uint8)
        last[:, ::2] = bands[:, -height:]
        bands = np.concatenate((bands[:, :-height], last), axis=1)
    return bands.reshape(len(bands), -1, height, 2)


# Validation


def _check_shape(rows: int, cols: int) -> None:
    if rows < 1 or cols < 1 or rows % BLOCK_ROWS:
        raise ValueError(f"csf needs a non-empty matrix whose rows are a multiple of {BLOCK_ROWS}; got {rows} x {cols}")


def _field(fields: Mapping[str, Tensor], name: str, length: int) -> np.ndarray:
    if name not in fields:
        raise ValueError(f"csf field {name} is missing")
    tensor = fields[name]
    if tensor.dtype != _DTYPES[name] or tensor.shape != (length,):
        raise ValueError(f"csf {name} must be {_DTYPES[name]} [{length}]; got {tensor.dtype} {list(tensor.shape)}")
    return tensor.cpu().numpy()


def _exception_counts(fields: Mapping[str, Tensor], edges: np.ndarray) -> np.ndarray:
    """Count each block's exceptions from `offsets`, and check the counts against `page_bases`."""
    pages = len(edges) - 1
    offsets = _field(fields, "offsets", int(edges[-1]) + pages).astype(np.int32)
    page_bases = _field(fields, "page_bases", pages)
    heads = edges + np.arange(pages + 1)  # each page's leading zero, then the end
    if offsets[heads[:-1]].any():
        raise ValueError("csf offsets skip exceptions: each page must start at 0")
    counts = np.delete(np.diff(offsets), heads[1:-1] - 1)
    if counts.min() < 0:
        raise ValueError("csf offsets fall within a page")
    totals = offsets[heads[1:] - 1].astype(np.int64)
    if not np.array_equal(page_bases, 2 * (totals.cumsum() - totals)):
        raise ValueError("csf page_bases skip or repeat exceptions: they disagree with the offsets")
    return counts


def _exception_cells(blocks: np.ndarray, positions: np.ndarray, shape: tuple[int, ...], cols: int) -> np.ndarray:
    """Return the exceptions' indices into the flattened cells."""
    _, column_pairs, height, _ = shape
    indices = blocks * _BLOCK_CELLS + positions
    in_padding = (
        cols % 2 and ((indices // (2 * height) % column_pairs == column_pairs - 1) & (positions % 2 == 1)).any()
    )
    if in_padding or (positions >= _BLOCK_CELLS).any():
        raise ValueError("a csf exception's position is out of its block")
    if (np.diff(indices) <= 0).any():
        raise ValueError("csf exception positions are repeated or out of order")
    return indices
