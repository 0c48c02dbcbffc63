"""Changes a transferred assignment where this model's shapes, or the engines that will serve it, cannot take it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from calibrators.formats import SCHEMES
from quantize.errors import some
from quantize.formats.description import Storage
from quantize.inspection.assignment import Assignment
from quantize.module_names import condense
from quantize.serving.assignment import layer_of
from quantize.serving.common import MARLIN_GROUPS
from quantize.serving.kernels import ENGINE_EXPORTS
from quantize.serving.schemes import export_row, row_of
from quantize.serving.vllm import is_plain_in_indexer
from quantize.source.matrices import Matrix, is_latent, model_family
from quantize.source.weights import Weights


def bits_of(storage: Storage | None) -> int:
    return storage.bits or SCHEMES[storage.scheme].bits if storage else 16


def fitted(wanted: Assignment, source: Weights, export: str) -> tuple[Assignment, list[str]]:
    """Return the assignment that can be stored and served, and a note on each kind of change."""
    stored = _with_one_table(wanted, source)
    changes: dict[tuple[Storage | None, str], list[str]] = defaultdict(list)  # by what they got, and why
    if untouched := [name for name in wanted if name not in stored]:
        changes[None, "it is tied to the embedding table"] = untouched
    for matrices in _units(source, export):
        storage, why = _shared(matrices, stored), "vLLM runs them as one layer with others, which have that"
        if storage and export in ENGINE_EXPORTS and (obstacle := _never_served(matrices[0], storage, source)):
            storage, why = None, obstacle
        elif storage and export != "gguf" and not _fits(storage, matrices):  # GGUF has fallbacks of its own
            why = f"the blocks of {storage.format} do not fit their shape"
            storage = next(
                (other for other in _substitutes(storage, matrices[0], export) if _fits(other, matrices)), None
            )
        for matrix in matrices:
            if stored.pop(matrix.name, None) != storage:
                changes[storage, why].append(matrix.name)
            stored |= {matrix.name: storage} if storage else {}
    return stored, [
        f"{f'Stored as {storage.format}' if storage else 'Not quantized'}, unlike the published ones, because {why}: "
        f"{some(condense(names))}"
        for (storage, why), names in changes.items()
    ]


def _with_one_table(wanted: Assignment, source: Weights) -> Assignment:
    """Keep a tied head tied: the table gets the wider of the two schemes."""
    text = {matrix.role: matrix for matrix in source.matrices.values() if matrix.part == "text"}
    stored, table, head = dict(wanted), text.get("embedding"), text.get("lm_head")
    if table and head and head.tied:
        of_head = stored.pop(head.name, None)
        if table.name in stored:
            stored[table.name] = stored[head.name] = max(of_head or stored[table.name], stored[table.name], key=bits_of)
    return stored


def _units(source: Weights, export: str) -> Iterable[list[Matrix]]:
    """Group the matrices that must share a scheme."""
    units = defaultdict(list)
    for matrix in source.matrices.values():
        if matrix.part and len(matrix.shape) == 2:
            units[layer_of(matrix) if export in ENGINE_EXPORTS else matrix.name].append(matrix)
    return units.values()


def _shared(matrices: list[Matrix], stored: Assignment) -> Storage | None:
    """Return the scheme of most of the weights, or the wider of two that have as many."""
    weights = Counter[Storage | None]()
    for matrix in matrices:
        weights[stored.get(matrix.name)] += math.prod(matrix.shape)
    return max(weights, key=lambda storage: (weights[storage], bits_of(storage)))


def _never_served(matrix: Matrix, storage: Storage, source: Weights) -> str | None:
    if matrix.keep:
        return matrix.keep.reason
    if matrix.is_absorbed and SCHEMES[storage.scheme].inputs:
        return "engines absorb it into the attention, where its input cannot be rounded"
    if matrix.role == "indexer" and is_plain_in_indexer(layer_of(matrix), storage.scheme):
        return "vLLM keeps it unquantized"
    if matrix.part == "vision" and not model_family(source.config).vllm.quantizes_vision:
        return "vLLM never quantizes this family's vision tower"
    return None


def _fits(storage: Storage, matrices: list[Matrix]) -> bool:
    weights = SCHEMES[storage.scheme].weights
    block = storage.group_size or weights.block
    # vLLM stacks the tiles of fused matrices. Latent attention's ragged part comes last, where that does no harm.
    stacked = [matrix for matrix in matrices if len(matrices) > 1 and not is_latent([matrix])]
    return not any(m.shape[1] % block for m in matrices) and not any(m.shape[0] % weights.tile_rows for m in stacked)


def _substitutes(storage: Storage, matrix: Matrix, export: str) -> Iterator[Storage]:
    """Yield the schemes of the same bits that have smaller blocks, nearest first."""
    if storage.group_size:
        yield from (replace(storage, group_size=size) for size in reversed(MARLIN_GROUPS) if size < storage.group_size)
    elif row_of(storage.scheme).is_fp8 and matrix.part == "text":  # other parts get no data for a static scale
        yield from map(Storage, export_row(export).eight_bits[:1])
