"""Looks rows up in a table that stays on the disk. Qwen4's table of n-grams is larger than the rest of the model."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from quantize.source.tensors import CHUNK_BYTES, Lazy, nbytes, rows_of
from quantize.source.weights import Packed


def look_up_in_parts(table: nn.Embedding, parts: Sequence[Lazy], device: torch.device) -> None:
    """Have the table read the rows that each call asks for from `parts`, which follow each other."""
    starts = torch.tensor([0, *accumulate(part.shape[0] for part in parts)])

    def forward(ids: Tensor) -> Tensor:
        used, places = ids.cpu().unique(return_inverse=True)
        by_part = used.tensor_split(torch.searchsorted(used, starts[1:-1]))
        found = [
            _rows(part, rows - start) for part, start, rows in zip(parts, starts, by_part, strict=False) if len(rows)
        ]
        return torch.cat(found)[places].to(ids.device, table.weight.dtype)

    empty = torch.empty(0, dtype=table.weight.dtype, device=device)  # it only follows the model's dtype and device
    del table.weight
    table.register_buffer("weight", empty, persistent=False)
    table.forward = forward  # type: ignore[method-assign, assignment]


def _rows(part: Lazy, rows: Tensor) -> Tensor:
    if nbytes(part) <= CHUNK_BYTES or getattr(part, "is_read_whole", False):
        return part.read()[rows].float()
    if not (isinstance(part, Packed) and part.load_rows):
        return rows_of(part, rows.tolist()).float()
    each = [part.load_rows(slice(row, row + 1)) for row in rows.tolist()]  # decoded together, which is far quicker
    joined: dict[str, Any] = {name: torch.cat([row.tensors[name] for row in each]) for name in ("codes", "scales")}
    return replace(each[0], shape=(len(each), part.shape[1]), **joined).dequantize()
