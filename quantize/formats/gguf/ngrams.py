"""Qwen4's table of n-grams, which transformers has in parts, and the constants of its hash, which are keys here."""

import math
from collections.abc import Iterator
from functools import partial

import torch

from quantize.errors import some
from quantize.formats.gguf.families import LOOKUP_TABLE, GgufFamily
from quantize.formats.gguf.header import GgufTensor
from quantize.formats.gguf.traits.qwen4 import HASH_KEYS, NGRAM_LAYERS, NGRAM_PARTS, USUAL_PARTS
from quantize.jsonfile import Json
from quantize.planning.plan import Draft
from quantize.source.tensors import Computed, Lazy
from quantize.source.weights import Weights

_MODULE = "ple.ple_embedding"


def key_of(tensor: str) -> str | None:
    """Name the key that holds one of the source's tensors, if one does."""
    module, _, leaf = tensor.rpartition(".")
    return HASH_KEYS.get(leaf) if module.endswith(_MODULE) else None


def keys(source: Weights, reads_values: bool) -> Json:
    """Return the keys that come from the source's tensors. Without `reads_values` they are only of the right size."""
    constants = {key: tensor for name, tensor in source.tensors.items() if (key := key_of(name))}
    if not constants:
        return {}
    count = sum(matrix.is_lookup_table for matrix in source.matrices.values())
    values = {key: tensor.read().tolist() for key, tensor in constants.items()} if reads_values else {}
    return values | ({} if count == USUAL_PARTS else {NGRAM_PARTS: count})


def problems(draft: Draft) -> Iterator[str]:
    tables = [matrix.name for matrix in draft.source.matrices.values() if matrix.is_lookup_table]
    if len({(choice := draft.choices.get(name)) and choice.scheme for name in tables}) > 1:
        yield f"{LOOKUP_TABLE} holds all parts of the n-gram table in one tensor. Give them all one scheme."
    absent = set(HASH_KEYS.values()) - set(map(key_of, draft.source.tensors))
    if absent and any(_MODULE in name for name in tables):
        names = [f"{_MODULE}.{leaf}" for leaf, key in HASH_KEYS.items() if key in absent]
        yield f"it needs the hash of the n-grams, and {draft.source.files.name} lacks {some(names)}."


def on_hub(family: GgufFamily, given: Json, table: GgufTensor) -> tuple[dict[str, GgufTensor], dict[str, Lazy]]:
    """Return the table's parts and the hash's constants, by their names on the hub."""
    module, rows = f"{family.graph.layers}.{given[NGRAM_LAYERS][0]}.{_MODULE}", table.shape[0]
    step = math.ceil(rows / min(given.get(NGRAM_PARTS) or USUAL_PARTS, 64 * USUAL_PARTS))
    parts = {
        f"{module}.ngram_embedding.shard_{index}.weight": table.rows(start, min(start + step, rows), LOOKUP_TABLE)
        for index, start in enumerate(range(0, rows, step))
    }
    constants: dict[str, Lazy] = {
        f"{module}.{leaf}": Computed(torch.int64, (len(given[key]),), partial(torch.tensor, given[key]))
        for leaf, key in HASH_KEYS.items()
    }
    return parts, constants
