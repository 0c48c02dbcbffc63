"""Writes what a calibration has seen of each matrix's inputs, as the GGUF file that `llama-quantize` takes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
from gguf import GGUFWriter, Keys
from torch import Tensor

from quantize.errors import QuantizeError
from quantize.formats.gguf.families import EMBEDDINGS, HEAD
from quantize.formats.gguf.header import read_gguf
from quantize.formats.gguf.imatrix.matching import Tensors
from quantize.formats.gguf.imatrix.reader import COUNTS, SUMS
from quantize.formats.gguf.transforms import halves
from quantize.source.files import Files
from quantize.source.matrices import Matrix
from quantize.source.tensors import Computed, Lazy
from quantize.source.weights import Weights

# By matrix, each rank's part: the sum of squares of each input, and last the count of tokens.
Energies = Mapping[str, Sequence[Lazy]]
_DATASETS = ["calibration text"]  # where llama-imatrix puts the paths of its text


def write_imatrix(path: Path, source: Weights, energies: Energies, chunk_size: int, chunks: int) -> None:
    """Write the file a tensor at a time. It names no text or model."""
    entries = dict(sorted(_entries(Tensors(source), energies)))
    with closing(GGUFWriter(path, "unset")) as writer:
        writer.kv_data = [{}]
        writer.add_type("imatrix")
        writer.add_array(Keys.IMatrix.DATASETS, _DATASETS)
        writer.add_uint32(Keys.IMatrix.CHUNK_COUNT, chunks)
        writer.add_uint32(Keys.IMatrix.CHUNK_SIZE, chunk_size)
        for name, entry in entries.items():
            rows, width = entry.shape[0], entry.shape[1] - 1
            writer.add_tensor_info(name + SUMS, (rows, width), np.dtype(np.float32), 4 * rows * width)
            writer.add_tensor_info(name + COUNTS, (rows, 1), np.dtype(np.float32), 4 * rows)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for entry in entries.values():
            for part in entry.read().tensor_split([-1], dim=1):
                writer.write_tensor_data(part.contiguous().numpy())


def is_ours(path: Path) -> bool:
    """Tell whether the file is whole and as `write_imatrix` writes one, and so names no text."""
    try:
        header = read_gguf(Files(str(path.parent), {path.name: path.stat().st_size}), path.name)
    except (QuantizeError, OSError):
        return False
    return header.metadata.get(Keys.IMatrix.DATASETS) == _DATASETS


def _entries(tensors: Tensors, energies: Energies) -> Iterator[tuple[str, Lazy]]:
    """Yield `[experts, in + 1]` for each tensor that some token reached, with the counts in the last column."""
    for name, stack in tensors.matrices.items():
        if name in (EMBEDDINGS, HEAD) and tensors.has_tied_head:  # its inputs were recorded under either name
            both = (matrix for end in (EMBEDDINGS, HEAD) for matrix in tensors.matrices.get(end, ()))
            stack = [matrix for matrix in both if matrix.name in energies][:1]
        if not any(matrix.name in energies for matrix in stack):
            continue
        names, columns = tensors.pieces(name), tensors.columns(name)
        if halves(name):
            # The second half reads each head's average of these inputs. The first reads queries, which we do not see.
            names, columns = halves(name)[1:], columns.repeat(tensors.transforms.config.num_attention_heads)
        summed = Computed(torch.float32, (len(stack), len(columns) + 1), partial(_summed, stack, columns, energies))
        yield from ((piece, summed) for piece in names)


def _summed(stack: Sequence[Matrix], columns: Tensor, energies: Energies) -> Tensor:
    totals = torch.zeros(len(stack), stack[0].shape[1] + 1)
    for total, matrix in zip(totals, stack, strict=True):
        for part in energies.get(matrix.name, ()):
            total += part.read()
    return torch.cat([totals[:, columns], totals[:, -1:]], 1).nan_to_num_()  # llama.cpp refuses what is not finite
