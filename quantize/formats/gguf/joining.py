"""Tensors that a file divides otherwise than transformers does: in two, side by side, or end to end."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from quantize.formats.gguf.container import Typed
from quantize.formats.gguf.families import module_of
from quantize.formats.gguf.header import GgufTensor, Header
from quantize.formats.gguf.keys import own_keys
from quantize.formats.gguf.transforms import Transforms
from quantize.source.tensors import Computed, Lazy

# Some MTP layers have a matrix for the token's embedding and one for the hidden state, and llama.cpp one for both.
SIDE_BY_SIDE = ("nextn.e_proj", "nextn.h_proj")
_BOTH_SIDES = "nextn.eh_proj"
# Matrices that llama.cpp's converter may join by rows: the two parts, and the key that counts the rows of the second.
_JOINED_ROWS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate", "ssm.inner_size"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", "ssm.time_step_rank"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps", "expert_feed_forward_length"),
    **{f"{hc}_down_inject": (f"{hc}_down", f"{hc}_inject", "hyper_connection.count") for hc in ("hc_attn", "hc_ffn")},
}


@dataclass(frozen=True)
class EndToEnd:
    """Tensors that follow each other on the first axis. Only the rows that are asked for are read."""

    members: Sequence[Lazy]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(member.shape[0] for member in self.members), *self.members[0].shape[1:]

    @property
    def dtype(self) -> torch.dtype:
        return self.members[0].dtype

    def read(self, rows: slice | None = None) -> Tensor:
        start, stop, _ = (rows or slice(None)).indices(self.shape[0])
        spans = zip(self.members, accumulate((member.shape[0] for member in self.members), initial=0), strict=False)
        within = ((member, max(start - first, 0), min(stop - first, member.shape[0])) for member, first in spans)
        return torch.cat([member.read(slice(low, high)) for member, low, high in within if low < high])


def as_in_file(transforms: Transforms, tensors: Mapping[str, Lazy]) -> Iterator[tuple[str, Lazy]]:
    """Yield the tensors, with each that the family's record splits as its two pieces, and two sides as one."""
    for name, tensor in tensors.items():
        left, right = (name.replace(module_of(name), side) for side in SIDE_BY_SIDE)
        if len(pieces := transforms.family.pieces(name)) > 1:
            for piece, rows in zip(pieces, transforms.rows_of_pieces(name, tensor.shape[0]), strict=True):
                some_rows = Computed(tensor.dtype, (len(rows), *tensor.shape[1:]), partial(_picked, tensor, rows))
                yield piece, Typed(some_rows, tensor.dtype, getattr(tensor, "kind", None))
        elif name == left and right in tensors:
            shape = tensor.shape[0], tensor.shape[1] + tensors[right].shape[1]
            both = Computed(tensor.dtype, shape, partial(_beside, tensor, tensors[right]))
            yield name.replace(SIDE_BY_SIDE[0], _BOTH_SIDES), both
        elif name != right or left not in tensors:
            yield name, tensor


def _picked(tensor: Lazy, rows: Tensor) -> Tensor:
    return tensor.read()[rows]


def _beside(left: Lazy, right: Lazy) -> Tensor:
    return torch.cat([left.read(), right.read()], 1)


def with_rows_apart(header: Header) -> Header:
    """Give each part of a matrix that the converter has joined an entry of its own."""
    given, tensors = own_keys(str(header.metadata.get("general.architecture")), header.metadata), {}
    for name, tensor in header.tensors.items():
        module = module_of(name)
        first, second, key = _JOINED_ROWS.get(module, ("", "", ""))
        end = tensor.shape[-2] if name.endswith(".weight") and len(tensor.shape) in (2, 3) else 0
        if isinstance(rows := given.get(key), int) and 0 < rows < end:
            tensors[name.replace(module, first)] = tensor.rows(0, end - rows, name)
            tensors[name.replace(module, second)] = tensor.rows(end - rows, end, name)
        else:
            tensors[name] = tensor
    return replace(header, tensors=tensors)


def as_on_hub(transforms: Transforms, tensors: Mapping[str, GgufTensor]) -> dict[str, GgufTensor]:
    """Undo `as_in_file`. What does not fit together is left as it is, and so has no name on the hub."""
    family, undone = transforms.family, dict(tensors)
    for name, tensor in tensors.items():
        pieces = family.pieces(whole := family.whole_of(name))
        sides = [name.replace(_BOTH_SIDES, side) for side in SIDE_BY_SIDE]
        if name == pieces[0] != whole and (second := tensors.get(pieces[1])):
            if len(tensor.shape) == 2 and tensor.shape[1:] == second.shape[1:]:
                rows = torch.cat(transforms.rows_of_pieces(whole, tensor.shape[0] + second.shape[0]))
                undone[whole] = _joined({piece: undone.pop(piece) for piece in pieces}, rows.argsort())
        elif module_of(name) == _BOTH_SIDES and family.to_hub(sides[0]) and len(undone.pop(name).shape) == 2:
            shape = tensor.shape[0], tensor.shape[1] // 2
            for index, side in enumerate(sides):
                half = Computed(torch.float32, shape, partial(_columns, tensor, index))
                undone[side] = GgufTensor("f32", shape, half, (name,))
    return undone


def _columns(tensor: GgufTensor, half: int) -> Tensor:
    return tensor.values().chunk(2, 1)[half]


def _joined(pieces: Mapping[str, GgufTensor], order: Tensor) -> GgufTensor:
    """Join the pieces' blocks if they have one type, as ours have, and otherwise their values."""
    first, second = pieces.values()
    shape, names = (
        (len(order), first.shape[1]),
        tuple(part for name, one in pieces.items() for part in one.parts or [name]),
    )
    if first.kind != second.kind:
        values = Computed(torch.float32, shape, lambda: torch.cat([first.values(), second.values()])[order])
        return GgufTensor("f32", shape, values, names)
    both = EndToEnd([first.stored, second.stored])
    return GgufTensor(first.kind, shape, Computed(both.dtype, both.shape, partial(_picked, both, order)), names)
