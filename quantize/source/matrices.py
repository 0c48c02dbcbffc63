"""Finds the matrices in a checkpoint's tensors, and the role of each, by general patterns and the family's record."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

from quantize.config.recipe import Part, Role
from quantize.families import family_named, table
from quantize.families.family import Family, KeepRow
from quantize.jsonfile import Json
from quantize.source.tensors import Lazy

_LAYER = re.compile(r"(.+?)\.(\d+)\.")
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True, slots=True)
class Expert:
    block: str  # <moe>.experts
    index: int
    projection: str | None  # gate, up or down


@dataclass(frozen=True, slots=True)
class Matrix:
    name: str  # the module's name in an export
    tensor: str  # the tensor that holds it
    shape: tuple[int, ...]  # [out, in]; a convolution keeps its own shape
    role: Role | None
    part: Part | None
    layer: int | None
    group: str  # the name of the matrix that engines fuse it into; its own name if they do not
    expert: Expert | None = None
    transposed: bool = False  # stored as [in, out]
    stacked: tuple[int, int, int] | None = None  # its rows (start, stop, step) in its expert's slice of a 3-D tensor
    tied: bool = False  # an lm_head that is the embedding table
    keep: KeepRow | None = None

    @property
    def parent(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def must_leave_stack(self) -> bool:
        """vLLM does not load transformers' stacks where a family calls an expert's matrices w1, w2 and w3."""
        return self.stacked is not None and not self.name.endswith("_proj")

    @property
    def is_lookup_table(self) -> bool:
        """A token reads only a few rows of such a table, which has no role and may outweigh the rest of the model."""
        return self.role is None and self.name.partition(".shard_")[0].endswith(table.LOOKUP_TABLES)

    @property
    def is_absorbed(self) -> bool:
        """Engines fold kv_b_proj into the attention when they decode, and never form its input."""
        return self.part == "text" and self.leaf == "kv_b_proj"


def is_latent(attention: Iterable[Matrix]) -> bool:
    """Say whether an attention block caches one latent vector, in place of keys and values."""
    return any(".kv_a_proj" in matrix.name for matrix in attention)


def natural(name: str) -> list[int | str]:
    """Return a sort key that puts layer 2 before layer 10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", name))]


def family(config: Json) -> str:
    """Return the model_type under which the model is built."""
    declared = str(config.get("model_type"))
    return family_named(declared).built_as or declared


def model_family(config: Json) -> Family:
    """Return the record of the whole model."""
    return family_named(family(config))


def decoder_family(config: Json) -> Family:
    """Return the record of the part of the model that reads and writes text."""
    return model_family(text_config(config) if "model_type" in text_config(config) else config)


def _thinker(config: Json) -> Json:
    return config[table.THINKER] if isinstance(config.get(table.THINKER), dict) else config


def text_config(config: Json) -> Json:
    config = _thinker(config)
    return next((config[key] for key in table.TEXT_CONFIG_KEYS if isinstance(config.get(key), dict)), config)


def tie_setting(config: Json) -> bool | None:
    """Return whether config.json ties the head to the embeddings, or None if it leaves that to the architecture."""
    flags = [section.get("tie_word_embeddings") for section in (_thinker(config), text_config(config))]
    return any(flags) if any(flag is not None for flag in flags) else None


def layer_count(config: Json) -> int | None:
    return next((text_config(config)[key] for key in table.LAYER_COUNT_KEYS if text_config(config).get(key)), None)


def context_length(config: Json) -> int | None:
    return text_config(config).get("max_position_embeddings") or text_config(config).get("n_positions")


def kv_owners(config: Json) -> dict[int, int]:
    """Map each layer that has no KV cache of its own to the last layer of its type that has one."""
    shared, types = (text_config(config).get(key) for key in ("num_kv_shared_layers", "layer_types"))
    if not isinstance(shared, int) or not isinstance(types, list) or not 0 < shared < len(types):
        return {}
    last = {str(kind): layer for layer, kind in enumerate(types[:-shared])}
    readers = range(len(types) - shared, len(types))
    return {layer: last[str(types[layer])] for layer in readers if str(types[layer]) in last}


def placer(config: Json) -> Callable[[str], tuple[Part | None, int | None]]:
    """Return a function that gives the part of the model and the layer that a tensor or module lies in."""
    vision, layers = model_family(config).vision, layer_count(config)

    def place(name: str) -> tuple[Part | None, int | None]:
        part = _part(_NUMBER.sub("0", name), vision)
        match = _LAYER.match(name)
        layer = int(match[2]) if match else None
        if part == "text" and layer is not None and layers is not None and layer >= layers:
            part = "mtp"  # GLM and DeepSeek number it after the decoder's last layer
        return part, layer

    return place


def find_matrices(tensors: Mapping[str, Lazy], config: Json) -> dict[str, Matrix]:
    """Return an entry for each weight of two or more axes. A weight that no pattern explains has the role None."""
    finder = _Finder(tensors, config)
    unsorted = [
        matrix
        for name, tensor in tensors.items()
        if len(tensor.shape) > 1 and tensor.dtype.is_floating_point and not name.endswith("bias")
        for matrix in finder.unstacked(name) or [finder.single(name, tensor.shape)]
    ]
    matrices = {matrix.name: matrix for matrix in sorted(unsorted, key=lambda matrix: natural(matrix.name))}
    return matrices | {head.name: head for head in _tied_head(matrices, config)}


class _Finder:
    def __init__(self, tensors: Mapping[str, Lazy], config: Json) -> None:
        self.tensors = tensors
        self._place = placer(config)
        self.family, self.decoder = model_family(config), decoder_family(config)
        self.kv_owners = kv_owners(config)
        self.fused = table.fused_rows(self.decoder)

    def single(self, tensor: str, shape: tuple[int, ...]) -> Matrix:
        name = tensor.removesuffix(".weight")
        part, layer = self._place(name)
        role: Role | None = None
        if len(shape) > 2:
            role = "conv" if re.search(r"conv|patch_embed|downsample", name) else None
        elif part and name != tensor and not name.endswith("norm"):
            role = self._role(name, layer is not None)
        expert = None
        if role == "routed_expert" and (match := _EXPERT.fullmatch(name)):
            expert = Expert(match[1], int(match[2]), table.PROJECTIONS.get(match[3]))
        transposed = self.family.stores_in_out and role in ("attention", "mlp")
        shape = shape[::-1] if transposed else shape
        in_decoder = part == "text" and layer is not None and not expert
        reads_cache = in_decoder and layer in self.kv_owners and role == "attention"
        keep = self._keep(name, reads_cache) if in_decoder else None
        group = name if reads_cache else self._group(name)
        return Matrix(name, tensor, shape, role, part, layer, group, expert, transposed, keep=keep)

    def unstacked(self, tensor: str) -> list[Matrix]:
        """Return the matrices of each expert, if `tensor` is one of a block's stacks."""
        for row in table.STACKS if len(self.tensors[tensor].shape) == 3 else ():
            suffixes = list(filter(None, (row.gate_up, row.down, row.up)))
            for moe in map(tensor.removesuffix, suffixes):
                if moe.endswith(".") and all(moe + suffix in self.tensors for suffix in suffixes):
                    return [matrix for matrix in self._experts(moe, row) if matrix.tensor == tensor]
        return []

    def _experts(self, moe: str, row: table.StackRow) -> Iterator[Matrix]:
        block, gate, up, down = moe + "experts", moe + row.gate_up, moe + (row.up or row.gate_up), moe + row.down
        first, second = self.tensors[gate].shape, self.tensors[down].shape
        if len(second) != 3 or 0 in second or self.tensors[up].shape != first:
            return
        count, hidden, width = second
        transposed = first != (count, width if row.up else 2 * width, hidden)
        if transposed:
            hidden, width = width, hidden
            if row.up or first != (count, hidden, 2 * width):
                return
        gate_rows, up_rows = (0, width, 1), (0, width, 1) if row.up else (width, 2 * width, 1)
        if row.interleaved or self.family.interleaves_gate_up:
            gate_rows, up_rows = (0, 2 * width, 2), (1, 2 * width, 2)
        pieces = (
            ("gate", gate, (width, hidden), gate_rows),
            ("up", up, (width, hidden), up_rows),
            ("down", down, (hidden, width), (0, hidden, 1)),
        )
        part, layer = self._place(block)
        for index in range(count):
            for leaf, (projection, tensor, shape, rows) in zip(self.decoder.expert_names, pieces, strict=True):
                name = f"{block}.{index}.{leaf}"
                group, expert = self._group(name), Expert(block, index, projection)
                yield Matrix(name, tensor, shape, "routed_expert", part, layer, group, expert, transposed, rows)

    def _keep(self, name: str, reads_cache: bool) -> KeepRow | None:
        parent, layer = name.rpartition(".")[0], ".".join(_LAYER.findall(name)[0])
        rows = (*table.KEPT, *self.decoder.kept)
        for row in (table.SHARED_KV, *rows) if reads_cache else rows:
            has_neighbours = self._has(parent, row.sibling) and self._has(layer, row.in_layer_with)
            if has_neighbours and re.search(row.pattern, f".{name}"):
                return row
        return None

    def _role(self, name: str, in_layer: bool) -> Role | None:
        parent = name.rpartition(".")[0]
        for row in _role_rows(_NUMBER.sub("0", name)):
            if (in_layer or not row.in_layer) and self._has(parent, row.sibling):
                return row.role
        return None

    def _group(self, name: str) -> str:
        parent, _, leaf = name.rpartition(".")
        row = next((row for row in self.fused if leaf in row.members and self._has(parent, row.sibling)), None)
        return f"{parent}.{row.name}" if row else name

    def _has(self, parent: str, sibling: str | None) -> bool:
        return sibling is None or f"{parent}.{sibling}" in self.tensors


# A large model has a hundred thousand names but only dozens of patterns, once the numbers are zeroed.
@cache
def _part(name: str, vision: str | None) -> Part | None:
    if vision and re.search(vision, f".{name}."):
        return "vision"
    return next((part for pattern, part in table.PARTS if re.search(pattern, f".{name}.")), "text")


@cache
def _role_rows(name: str) -> list[table.RoleRow]:
    return [row for row in table.ROLES if re.search(row.pattern, f".{name}")]


def _tied_head(matrices: Mapping[str, Matrix], config: Json) -> list[Matrix]:
    text = {matrix.role: matrix for matrix in matrices.values() if matrix.part == "text"}
    embedding, head = text.get("embedding"), text.get("lm_head")
    flag = _thinker(config).get("tie_word_embeddings", text_config(config).get("tie_word_embeddings"))
    if embedding and head and flag and head.shape == embedding.shape:
        return [replace(head, tensor=embedding.tensor, tied=True)]
    if embedding and not head and tie_setting(config) is not False:
        name = "language_model.lm_head" if embedding.name.startswith("language_model.model.") else "lm_head"
        return [replace(embedding, name=name, group=name, role="lm_head", tied=True)]
    return []
