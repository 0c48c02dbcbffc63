"""Matches the entries of an importance matrix with the matrices of a source, and refuses one of another model."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from quantize.engine.model.architecture import decoder_settings
from quantize.errors import QuantizeError, some
from quantize.formats.gguf.families import EMBEDDINGS, HEAD, family_of
from quantize.formats.gguf.imatrix.reader import Entry, read_imatrix
from quantize.formats.gguf.transforms import Transforms, halves
from quantize.source.matrices import Matrix
from quantize.source.weights import Weights

_BLOCK = re.compile(r"blk\.(\d{1,9})\.(nextn\.)?")
# Tensors that read one input. Converters differ in which of them they join, so an entry of one serves all.
_SAME_INPUT = (
    ("attn_q", "attn_k", "attn_v", "attn_qkv"),
    ("ffn_gate", "ffn_up"),
    ("ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps"),
    ("ssm_alpha", "ssm_beta", "ssm_ba"),
)


class Tensors:
    """The GGUF tensors that a source's matrices become, and the order of their columns."""

    def __init__(self, source: Weights) -> None:
        if (family := family_of(source.config)) is None:
            raise QuantizeError(
                f"An importance matrix has llama.cpp's names for tensors, and model_type "
                f"{source.config.get('model_type')} has no tested mapping to those. Leave out calib.imatrix."
            )
        self.transforms = Transforms(family, decoder_settings(source.config))
        self.matrices: dict[str, list[Matrix]] = defaultdict(list)  # a stack's, in the order of its experts
        for matrix in (matrix for matrix in source.matrices.values() if matrix.part == "text"):
            if len(matrix.shape) == 2 and (name := family.to_gguf(f"{matrix.name}.weight")):
                self.matrices[name].append(matrix)
        for stack in self.matrices.values():
            stack.sort(key=lambda matrix: matrix.expert.index if matrix.expert else 0)
        self.has_tied_head = all(matrix.tied for matrix in self.matrices.get(HEAD, ()))

    def columns(self, name: str) -> Tensor:
        """Return the source's column for each column of a tensor."""
        order = torch.arange(self.matrices[name][0].shape[1])
        return order.view(*heads, -1).transpose(0, 1).flatten() if (heads := self.transforms.heads(name)) else order

    def stand_ins(self, name: str) -> Iterator[str]:
        """Name the entries that describe a tensor's input, its own first."""
        if name in (EMBEDDINGS, HEAD):  # a table has inputs only as the head
            yield from (HEAD, EMBEDDINGS) if self.has_tied_head else [HEAD] * (name == HEAD)
        elif not halves(name):
            for piece in self.pieces(name):
                module = piece.removesuffix(".weight").rpartition(".")[2]
                others = next((modules for modules in _SAME_INPUT if module in modules), ())
                yield from (piece.replace(module, other) for other in (module, *others))

    def pieces(self, name: str) -> tuple[str, ...]:
        """Name the tensors in a file that hold this one's rows, and so share its input."""
        return self.transforms.family.pieces(name)


@dataclass(frozen=True)
class Matched:
    """Implements a plan's `Importance`."""

    sha256: str
    tensors: Tensors
    entries: Mapping[str, tuple[str, Entry]]  # by matrix, with the name of its tensor

    def has(self, matrix: Matrix) -> bool:
        return matrix.name in self.entries

    def energy(self, matrix: Matrix) -> tuple[float, Tensor]:
        name, entry = self.entries[matrix.name]
        tokens, energy = entry.energy(matrix.expert.index if matrix.expert else 0, matrix.shape[1])
        return tokens, energy[self.tensors.columns(name).argsort()]


def match(path: Path, source: Weights) -> Matched:
    tensors, (entries, sha256) = Tensors(source), read_imatrix(path)
    found = {
        name: entry
        for name in tensors.matrices
        if (entry := next((entries[other] for other in tensors.stand_ins(name) if other in entries), None))
    }
    if difference := next(_differences(entries, found, tensors, source.layers), None):
        raise QuantizeError(
            f"calib.imatrix={path} is of another model than {source.files.name}: {difference}. "
            "Give one that was made from this model."
        )
    by_matrix = {matrix.name: (name, entry) for name, entry in found.items() for matrix in tensors.matrices[name]}
    return Matched(sha256, tensors, by_matrix)


def _differences(names: Iterable[str], found: Mapping[str, Entry], tensors: Tensors, layers: int) -> Iterator[str]:
    """Yield what shows that the entries are of a model of another shape. Another fine-tune of this one passes."""
    blocks = list(filter(None, map(_BLOCK.match, names)))
    theirs = {int(block[1]) for block in blocks} - {int(block[1]) for block in blocks if block[2]}  # MTP layers aside
    if (count := max(theirs, default=-1) + 1) != layers:
        yield f"it has {count} layers, and the model has {layers}"
    for name, entry in found.items():
        stack = tensors.matrices[name]
        if entry.size != len(stack) * stack[0].shape[1] or len(entry.tokens) not in (1, len(stack)):
            experts = f"{len(stack)} experts of " if stack[0].expert else ""
            yield f"it has {entry.size:,} values for {name}, which has {experts}{stack[0].shape[1]:,} inputs"
    if 2 * len(missing := [name for name in tensors.matrices if name not in found]) > len(tensors.matrices):
        yield f"it has no entry for most of the model's tensors ({some(missing, 3)})"
