"""AutoGPTQ's and GPTQModel's checkpoints.

`qweight` is [in * bits / 32, out], `qzeros` [groups, out * bits / 32], `scales` [groups, out] and `g_idx` [in].
"""

from functools import partial

from calibrators.formats import Scheme
from calibrators.formats.elements import unpack_bits
from quantize.export.base import Checkpoint
from quantize.export.foreign.base import Reader
from quantize.export.foreign.groups import LEAVES, Grouped, as_bytes, grouped_scheme, in_order, width
from quantize.export.reading import Own, read_packed
from quantize.jsonfile import Json
from quantize.source.files import Files
from quantize.source.weights import Packed

_ADDED_TO_ZEROS = {"gptq": 1, "gptq_v2": 0}  # The first format stores each zero point less one.
_CHANGES_THE_MODEL = ("is_marlin_format", "rotation", "adapter")


class GptqReader(Reader):
    name = "gptq"
    own_file = "quantize_config.json"

    def read(self, files: Files, content: Json) -> Checkpoint:
        declared = self.declared(files, content) or {}
        layout = str(declared.get("checkpoint_format") or declared.get("format") or "gptq").lower()
        if layout not in _ADDED_TO_ZEROS:
            raise self.unread(files, f"checkpoint_format {layout}")
        if key := next((key for key in _CHANGES_THE_MODEL if declared.get(key)), None):
            raise self.unread(files, key)

        def packed(module: str, own: Own) -> Packed:
            if declared.get("desc_act") and "g_idx" not in own:
                raise ValueError("desc_act needs g_idx, which is missing")
            bits = width(own, "GPTQ")
            (words, rows), (groups, scaled_rows) = own["qweight"].shape, own["scales"].shape
            if rows != scaled_rows or 32 * words % bits:
                raise ValueError("its qweight does not fit its scales")
            shape = rows, 32 * words // bits
            scheme = grouped_scheme(bits, shape[1], groups, declared.get("group_size"))
            load = partial(_load, scheme, shape, own, _ADDED_TO_ZEROS[layout])
            if "g_idx" in own and own["g_idx"].shape != shape[1:]:
                raise ValueError("its g_idx does not fit its qweight")
            return Packed(scheme, shape, load)

        return Checkpoint(self, *read_packed(self.container, files, content, (*LEAVES, "g_idx"), packed, None))


def _load(scheme: Scheme, shape: tuple[int, int], own: Own, added: int) -> Grouped:
    zeros = unpack_bits(as_bytes(own["qzeros"].read()), scheme.bits).T.short() + added
    groups = own["g_idx"].read().long() if "g_idx" in own else in_order(scheme, shape[1])
    return Grouped(
        scheme, shape, as_bytes(own["qweight"].read().T), own["scales"].read().T, offsets=zeros, groups=groups
    )
