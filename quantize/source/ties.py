"""Settles whether a source's head is its embedding table, as transformers does when it loads the two."""

import copy
from dataclasses import replace

import torch

from quantize.families.table import EMBEDDINGS
from quantize.source.matrices import Matrix, model_family, text_config, tie_setting
from quantize.source.tensors import Stored, nbytes
from quantize.source.weights import Weights

_ROWS_AT_ONCE = 1024
_SAMPLED_BYTES = 2**18


def settle_ties(source: Weights) -> Weights:
    """Name a table that is stored only as the head, and untie a head that differs from the table."""
    if tie_setting(source.config) is False:
        return source
    ends = {matrix.role: matrix for matrix in source.matrices.values() if matrix.part == "text"}
    table, head = ends.get("embedding"), ends.get("lm_head")
    if head is None or f"{head.name}.weight" not in source.tensors:
        return source
    if table is None:
        return _head_as_table(source, head)
    if head.shape != table.shape or _are_equal(source, f"{head.name}.weight", table.tensor):
        return source
    config = copy.deepcopy(source.config)
    config["tie_word_embeddings"] = text_config(config)["tie_word_embeddings"] = False
    note = f"config.json ties {head.name} to the embeddings, but they differ. Both are kept, as in transformers."
    return replace(source, config=config, notes=(*source.notes, note) if head.tied else source.notes)


def _head_as_table(source: Weights, head: Matrix) -> Weights:
    outside_layers = (matrix for matrix in source.matrices.values() if matrix.layer is None and matrix is not head)
    if any(matrix.shape == head.shape for matrix in outside_layers):
        return source  # the table is there, under a name that has no role
    in_layers = (matrix for matrix in source.matrices.values() if matrix.part == "text" and matrix.layer is not None)
    if (layers := next((matrix.name.partition(f".{matrix.layer}.")[0] for matrix in in_layers), None)) is None:
        return source
    beside = f"{layers.removesuffix('layers')}embed_tokens" if layers.endswith(".layers") else None
    module = model_family(source.config).embedding or EMBEDDINGS.get(layers) or beside
    return source.renaming({head.tensor: f"{module}.weight"}) if module else source


def _are_equal(source: Weights, head_name: str, table_name: str) -> bool:
    """Compare the two tensors. Of a model on the hub only their ends are compared, since planning fetches no shard."""
    head, table = source.tensors[head_name], source.tensors[table_name]
    parts = (*source.parts(head_name), *source.parts(table_name))
    if source.files.missing_bytes({source.stored[part].file for part in parts}):
        return isinstance(head, Stored) and isinstance(table, Stored) and _have_equal_ends(head, table)
    pieces = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, head.shape[0], _ROWS_AT_ONCE))
    return all(torch.equal(head.read(rows).float(), table.read(rows).float()) for rows in pieces)


def _have_equal_ends(head: Stored, table: Stored) -> bool:
    """Compare the first bytes and the last, where added tokens lie. Tensors of two dtypes count as different."""
    if head.dtype != table.dtype:
        return False
    count = min(_SAMPLED_BYTES, nbytes(head))
    return all(head.peek(start, count) == table.peek(start, count) for start in (0, nbytes(head) - count))
