"""AutoAWQ's checkpoints, in its GEMM layout. They are read, and never written.

`qweight` is [in, out / 8], `qzeros` [groups, out / 8] and `scales` [groups, out].
"""

from torch import Tensor

from calibrators.formats.elements import pack_bits, unpack_bits
from quantize.formats.grouped_integers import GroupedIntegerFormat, as_bytes, code_bits
from quantize.formats.reading import ModuleTensors
from quantize.jsonfile import Json

_BITS = 4


class AwqFormat(GroupedIntegerFormat):
    name = "awq"
    settings_file = "quant_config.json"
    symmetry_advice = "zero_point is false in the config. Correct zero_point"

    def unread_setting(self, settings: Json) -> str | None:
        if (layout := str(settings.get("version") or settings.get("format") or "gemm").lower()) != "gemm":
            return f"version {layout}"
        return "backend llm-awq" if str(settings.get("backend")).lower() == "llm-awq" else None

    def is_symmetric(self, settings: Json) -> bool:
        return settings.get("zero_point") is False

    def bits_and_columns(self, settings: Json, module: ModuleTensors) -> tuple[int, int]:
        if module.keys() == {"scales"}:
            raise ValueError("AWQ rescaled this activation function, which is not undone here")
        if code_bits(module, "AWQ") != _BITS or module["qweight"].shape[1] != module["qzeros"].shape[1]:
            raise ValueError("its qweight is not 4-bit codes that fit its scales")
        return _BITS, module["qweight"].shape[0]

    def codes_and_zeros(self, settings: Json, module: ModuleTensors, bits: int) -> tuple[Tensor, Tensor]:
        return pack_bits(_unpack(module["qweight"].read()), bits), _unpack(module["qzeros"].read())


def _unpack(words: Tensor) -> Tensor:
    """Unpack `[n, out / 8]` to `[out, n]`. A word holds the four even outputs, and then the four odd ones."""
    return unpack_bits(as_bytes(words), _BITS).unflatten(1, (-1, 2, 4)).mT.flatten(1).T.contiguous()
