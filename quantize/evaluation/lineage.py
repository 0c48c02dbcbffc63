"""Whether a checkpoint was made from a given source, judged by the tensors that quantization left alone.

Those equal the source's, unless AWQ or SmoothQuant has moved a factor from a norm into the matrices that it feeds,
or a rotation has absorbed the norms. A fine-tune that changed only quantized matrices cannot be told this way.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from quantize.source.naming import names_as_in
from quantize.source.weights import Packed, Weights

_ROWS = 1024  # of each matrix; enough to tell, and few enough to cost nothing beside scoring
_BFLOAT16_ROUNDING = 2**-8
_LEAST_CORRELATION = 0.5


def foreign_tensors(source: Weights, checkpoint: Weights) -> list[str]:
    """Name the unquantized tensors that cannot have come from `source`, outside the layers and in the end layers."""
    if _is_rotated(checkpoint):
        return []
    source = source.renaming(names_as_in(checkpoint.tensors, source.tensors))
    layers = _layer_prefixes(source)
    plain = [name for name in checkpoint.tensors if _is_comparable(source, checkpoint, name)]
    ends = [layers[index] for index in sorted({min(layers), max(layers)})] if layers else []
    sections = [[name for name in plain if name.startswith(prefix)] for prefix in ends]
    tables = {matrix.tensor for matrix in source.matrices.values() if matrix.role == "embedding"}
    outside = [name for name in plain if not _is_numbered(name) and name not in tables]
    foreign = [name for name in plain if name in tables and _differs(source, checkpoint, name)]  # never rescaled
    for prefix, names in zip([None, *ends], [outside, *sections], strict=True):
        changed = [name for name in names if _differs(source, checkpoint, name)]
        if changed and not _is_rescaled(source, checkpoint, changed, prefix):
            foreign += changed
    return foreign


def _is_numbered(name: str) -> bool:
    return any(part.isdigit() for part in name.split("."))


def _layer_prefixes(source: Weights) -> dict[int, str]:
    return {
        matrix.layer: f"{matrix.name.partition(f'.{matrix.layer}.')[0]}.{matrix.layer}."
        for matrix in source.matrices.values()
        if matrix.part == "text" and matrix.layer is not None
    }


def _is_comparable(source: Weights, checkpoint: Weights, name: str) -> bool:
    original, stored = source.tensors.get(name), checkpoint.tensors[name]
    is_plain = not isinstance(stored, Packed) and stored.dtype.is_floating_point and 1 <= len(stored.shape) <= 2
    return is_plain and original is not None and tuple(original.shape) == tuple(stored.shape)


def _first_rows(weights: Weights, name: str) -> Tensor:
    tensor = weights.tensors[name]
    return (tensor.read() if len(tensor.shape) == 1 else tensor.read(slice(0, min(_ROWS, tensor.shape[0])))).float()


def _differs(source: Weights, checkpoint: Weights, name: str) -> bool:
    """Compare a tensor, allowing for tools that store it in another precision, or add 1 to a norm first."""
    original, stored = _first_rows(source, name), _first_rows(checkpoint, name)
    is_close = torch.allclose(stored, original, rtol=_BFLOAT16_ROUNDING, atol=1e-6, equal_nan=True)
    return not is_close and not any(
        torch.allclose(stored, (original + 1).to(dtype).float() - 1, rtol=0, atol=1e-6)
        for dtype in (torch.bfloat16, torch.float16)
    )


def _is_rotated(checkpoint: Weights) -> bool:
    """Detect a rotation, which folds each norm's weights into the matrices and so leaves them all alike."""
    norms = [name for name in checkpoint.tensors if name.endswith("norm.weight") and not _is_numbered(name)]
    return bool(norms) and all(len(_first_rows(checkpoint, name).unique()) == 1 for name in norms)


def _is_rescaled(source: Weights, checkpoint: Weights, changed: list[str], prefix: str | None) -> bool:
    """Return whether a matrix's columns grew as a changed norm shrank, in the layer at `prefix` or in the head."""
    norms = [
        (_first_rows(source, name), _first_rows(checkpoint, name))
        for name in changed
        if len(source.tensors[name].shape) == 1
    ]
    shrinkage = [(before + offset) / (after + offset) for before, after in norms for offset in (0, 1)]
    for growth in _column_growth(source, checkpoint, prefix) if norms else ():
        for ratios in (ratios for ratios in shrinkage if ratios.shape == growth.shape):
            both = torch.stack([ratios, growth]).log()
            if both[:, both.isfinite().all(0)].corrcoef()[0, 1] > _LEAST_CORRELATION:
                return True
    return False


def _column_growth(source: Weights, checkpoint: Weights, prefix: str | None) -> Iterator[Tensor]:
    """Yield, for each matrix, the factor on each column that best fits the checkpoint. One expert stands for all."""
    for name, matrix in source.matrices.items():
        is_here = name.startswith(prefix) if prefix else matrix.role == "lm_head"
        stored = checkpoint.matrices.get(name)
        if is_here and stored and len(matrix.shape) == 2 and not (matrix.expert and matrix.expert.index):
            before, after = source.read(matrix)[:_ROWS].float(), checkpoint.read(stored)[:_ROWS].float()
            if before.shape == after.shape:
                yield (before * after).sum(0) / before.square().sum(0)
