"""AutoAWQ's checkpoints, in its GEMM layout. They are read, and never written.

`qweight` is [in, out / 8], `qzeros` [groups, out / 8] and `scales` [groups, out].
"""

from functools import partial

from torch import Tensor

from calibrators.formats import Scheme
from calibrators.formats.elements import pack_bits, unpack_bits
from quantize.formats.base import Checkpoint
from quantize.formats.grouped_integers import (
    LEAVES,
    Grouped,
    GroupedIntegerFormat,
    as_bytes,
    code_bits,
    grouped_scheme,
    in_order,
    require_middle,
)
from quantize.formats.reading import ModuleTensors, read_modules
from quantize.jsonfile import Json
from quantize.source.files import Files
from quantize.source.weights import Packed

_BITS = 4


class AwqFormat(GroupedIntegerFormat):
    name = "awq"
    settings_file = "quant_config.json"

    def read(self, files: Files, config: Json) -> Checkpoint:
        settings = self.settings(files, config)
        if (layout := str(settings.get("version") or settings.get("format") or "gemm").lower()) != "gemm":
            raise self.unread(files, f"version {layout}")
        if str(settings.get("backend")).lower() == "llm-awq":
            raise self.unread(files, "backend llm-awq")

        def read_module(name: str, module: ModuleTensors) -> Packed:
            if module.keys() == {"scales"}:
                raise ValueError("AWQ rescaled this activation function, which is not undone here")
            if code_bits(module, "AWQ") != _BITS or module["qweight"].shape[1] != module["qzeros"].shape[1]:
                raise ValueError("its qweight is not 4-bit codes that fit its scales")
            columns, (groups, rows) = module["qweight"].shape[0], module["scales"].shape
            size, is_symmetric = (
                settings.get("group_size", settings.get("q_group_size")),
                settings.get("zero_point") is False,
            )
            scheme = grouped_scheme(_BITS, columns, groups, size, is_symmetric)
            return Packed(scheme, (rows, columns), partial(_load, scheme, (rows, columns), module, is_symmetric))

        return read_modules(self, files, config, LEAVES, read_module)


def _load(scheme: Scheme, shape: tuple[int, int], module: ModuleTensors, is_symmetric: bool) -> Grouped:
    codes, zeros = pack_bits(_unpack(module["qweight"].read()), _BITS), _unpack(module["qzeros"].read())
    if is_symmetric:
        require_middle(zeros, _BITS, "zero_point is false", "Correct zero_point")
    return Grouped(scheme, shape, codes, module["scales"].read().T, offsets=zeros, groups=in_order(scheme, shape[1]))


def _unpack(words: Tensor) -> Tensor:
    """Unpack `[n, out / 8]` to `[out, n]`. A word holds the four even outputs, and then the four odd ones."""
    return unpack_bits(as_bytes(words), _BITS).unflatten(1, (-1, 2, 4)).mT.flatten(1).T.contiguous()
