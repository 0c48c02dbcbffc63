"""AutoAWQ's checkpoints, in its GEMM layout.

`qweight` is [in, out / 8], `qzeros` [groups, out / 8] and `scales` [groups, out].
"""

from functools import partial

from torch import Tensor

from calibrators.formats import Scheme
from calibrators.formats.elements import pack_bits, unpack_bits
from quantize.formats.base import Checkpoint
from quantize.formats.foreign.base import Reader
from quantize.formats.foreign.groups import LEAVES, Grouped, as_bytes, grouped_scheme, in_order, require_middle, width
from quantize.formats.reading import Own, read_packed
from quantize.jsonfile import Json
from quantize.source.files import Files
from quantize.source.weights import Packed

_BITS = 4


class AwqReader(Reader):
    name = "awq"
    own_file = "quant_config.json"

    def read(self, files: Files, content: Json) -> Checkpoint:
        declared = self.declared(files, content) or {}
        if (layout := str(declared.get("version") or declared.get("format") or "gemm").lower()) != "gemm":
            raise self.unread(files, f"version {layout}")
        if str(declared.get("backend")).lower() == "llm-awq":
            raise self.unread(files, "backend llm-awq")

        def packed(module: str, own: Own) -> Packed:
            if own.keys() == {"scales"}:
                raise ValueError("AWQ rescaled this activation function, which is not undone here")
            if width(own, "AWQ") != _BITS or own["qweight"].shape[1] != own["qzeros"].shape[1]:
                raise ValueError("its qweight is not 4-bit codes that fit its scales")
            columns, (groups, rows) = own["qweight"].shape[0], own["scales"].shape
            scheme = grouped_scheme(_BITS, columns, groups, declared.get("group_size", declared.get("q_group_size")))
            is_symmetric = declared.get("zero_point") is False
            return Packed(scheme, (rows, columns), partial(_load, scheme, (rows, columns), own, is_symmetric))

        return Checkpoint(self, *read_packed(self.container, files, content, LEAVES, packed, None))


def _load(scheme: Scheme, shape: tuple[int, int], own: Own, is_symmetric: bool) -> Grouped:
    codes, zeros = pack_bits(_unpack(own["qweight"].read()), _BITS), _unpack(own["qzeros"].read())
    if is_symmetric:
        require_middle(zeros, _BITS, "zero_point is false", "Correct zero_point")
    return Grouped(scheme, shape, codes, own["scales"].read().T, offsets=zeros, groups=in_order(scheme, shape[1]))


def _unpack(words: Tensor) -> Tensor:
    """[n, out / 8] -> [out, n]. A word holds the four even outputs, and then the four odd ones."""
    return unpack_bits(as_bytes(words), _BITS).unflatten(1, (-1, 2, 4)).mT.flatten(1).T.contiguous()
