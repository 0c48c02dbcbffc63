"""How far the stored values of two checkpoints agree."""

import math
from collections.abc import Mapping

import torch

from quantize.errors import QuantizeError
from quantize.formats.description import Description
from quantize.formats.registry import open_checkpoint
from quantize.inspection.differences import calibrated_ranges
from quantize.jsonfile import Json
from quantize.module_names import condense
from quantize.progress import track
from quantize.source.tensors import Stored, chunks, nbytes

_MEASURED = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale")


def contents(first: Description, second: Description) -> Json:
    """Compare the stored bytes. Scales that come from data are counted apart from weights, which often need none."""
    weights = [name for name in first.stored if not name.endswith(_MEASURED)]
    equal = {name: _equal_bytes(first.stored[name], second.stored.get(name)) for name in track("Comparing", weights)}
    differing = [name for name, count in equal.items() if count < nbytes(first.stored[name])]
    return {
        "bytes": sum(nbytes(first.stored[name]) for name in weights),
        "equal_bytes": sum(equal.values()),
        "differing_tensors": condense(differing),
        "decoded": _decoded(first.origin, second.origin) if differing else None,
        "scales": calibrated_ranges(_scales(first.stored), _scales(second.stored)),
    }


def _equal_bytes(first: Stored, second: Stored | None) -> int:
    if second is None or (first.shape, first.dtype) != (second.shape, second.dtype) or not nbytes(first):
        return 0
    pairs = zip(chunks(first), chunks(second), strict=True)
    return sum(int((a.reshape(-1).view(torch.uint8) == b.reshape(-1).view(torch.uint8)).sum()) for a, b in pairs)


def _scales(stored: Mapping[str, Stored]) -> dict[str, float]:
    return {
        name: tensor.read().float().max().item() ** (-1 if "global" in name.rpartition(".")[2] else 1)
        for name, tensor in stored.items()
        if name.endswith(_MEASURED) and nbytes(tensor) and tensor.read().float().max() > 0
    }


def _decoded(first: str, second: str) -> Json | None:
    """Return |second - first| / |first| over the quantized matrices, or None if they cannot be decoded."""
    squares = {}
    try:
        theirs, ours = (open_checkpoint(path).weights.packed for path in (first, second))
        for name in track("Decoding both", [n for n in theirs if n in ours and theirs[n].shape == ours[n].shape]):
            a, b = theirs[name].read(), ours[name].read()
            squares[name] = ((b - a).norm().item() ** 2, a.norm().item() ** 2 or math.ulp(0))
    except (QuantizeError, ValueError):
        return None
    if not squares:
        return None
    worst = max(squares, key=lambda name: squares[name][0] / squares[name][1])
    error, size = map(sum, zip(*squares.values(), strict=True))
    figures = {"distance": error / size, "worst_distance": squares[worst][0] / squares[worst][1]}
    return {"worst": worst} | {key: math.sqrt(x) if math.isfinite(x) else None for key, x in figures.items()}
