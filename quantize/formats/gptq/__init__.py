"""AutoGPTQ's and GPTQModel's checkpoints, which are read and never written.

`qweight` is [in * bits / 32, out], `qzeros` [groups, out * bits / 32], `scales` [groups, out] and `g_idx` [in].
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from calibrators.formats import Scheme
from calibrators.formats.elements import unpack_bits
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

_FIRST_LAYOUT, _SECOND_LAYOUT = "gptq", "gptq_v2"  # The first stores each zero point less one.
# GPTQModel takes the ones off a whole word at once, so a zero point of 0 borrows from its neighbour.
_ONES_IN_A_WORD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}
# What its earlier releases take off each three words of 3-bit zero points. These are not ones.
_EARLIER_3_BIT_OFFSETS = (0x24924924, 0x92492492, 0x49249249)
_CHANGES_THE_MODEL = ("is_marlin_format", "rotation", "adapter")


class GptqFormat(GroupedIntegerFormat):
    name = "gptq"
    settings_file = "quantize_config.json"

    def read(self, files: Files, config: Json) -> Checkpoint:
        settings = self.settings(files, config)
        layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        if layout not in (_FIRST_LAYOUT, _SECOND_LAYOUT):
            raise self.unread(files, f"checkpoint_format {layout}")
        if key := next((key for key in _CHANGES_THE_MODEL if settings.get(key)), None):
            raise self.unread(files, key)
        is_by_gptqmodel = "gptqmodel" in str(settings.get("meta")).lower()
        read_zeros = partial(_first_layout_zeros, is_by_gptqmodel) if layout == _FIRST_LAYOUT else _unpack
        is_symmetric = _is_all_symmetric(settings)

        def read_module(name: str, module: ModuleTensors) -> Packed:
            if settings.get("desc_act") and "g_idx" not in module:
                raise ValueError("desc_act needs g_idx, which is missing")
            bits = code_bits(module, "GPTQ")
            (words, rows), (groups, scaled_rows) = module["qweight"].shape, module["scales"].shape
            if rows != scaled_rows or 32 * words % bits:
                raise ValueError("its qweight does not fit its scales")
            shape = rows, 32 * words // bits
            scheme = grouped_scheme(bits, shape[1], groups, settings.get("group_size"), is_symmetric)
            load = partial(_load, scheme, shape, module, read_zeros, is_symmetric)
            if "g_idx" in module and module["g_idx"].shape != shape[1:]:
                raise ValueError("its g_idx does not fit its qweight")
            return Packed(scheme, shape, load)

        return read_modules(self, files, config, (*LEAVES, "g_idx"), read_module)


def _is_all_symmetric(settings: Json) -> bool:
    """Tell whether every module is symmetric. GPTQModel's `dynamic` and AutoRound's `extra_config` may exempt some."""
    sections = (settings.get(key) for key in ("dynamic", "extra_config"))
    overrides = [entry for section in sections if isinstance(section, dict) for entry in section.values()]
    return settings.get("sym") is True and not any(isinstance(o, dict) and o.get("sym") is False for o in overrides)


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Unpack zero points from `[groups, words]` to `[out, groups]`."""
    return unpack_bits(as_bytes(words), bits).T.short()


def _plus(words: Tensor, offsets: Tensor | int) -> Tensor:
    """Add to int32 words, and drop what is carried out of each."""
    return (words.long() + offsets).int()


def _first_layout_zeros(is_by_gptqmodel: bool, words: Tensor, bits: int) -> Tensor:
    if bits in _ONES_IN_A_WORD:
        return _unpack(_plus(words, _ONES_IN_A_WORD[bits]), bits)
    zeros = (_unpack(words, bits) + 1) % 2**bits
    if not is_by_gptqmodel:
        return zeros
    # Nothing says which offsets were used. Real zero points gather in the middle, and the wrong offsets move them out.
    earlier = _unpack(_plus(words, torch.tensor(_EARLIER_3_BIT_OFFSETS).repeat(words.shape[1] // 3)), bits)
    return min(zeros, earlier, key=lambda points: (points.float() - 2 ** (bits - 1)).square().mean().item())


def _load(
    scheme: Scheme,
    shape: tuple[int, int],
    module: ModuleTensors,
    read_zeros: Callable[[Tensor, int], Tensor],
    is_symmetric: bool,
) -> Grouped:
    zeros = read_zeros(module["qzeros"].read(), scheme.bits)
    if is_symmetric:
        require_middle(zeros, scheme.bits, "sym is true", "Correct sym, or checkpoint_format (gptq or gptq_v2)")
    groups = module["g_idx"].read().long() if "g_idx" in module else in_order(scheme, shape[1])
    codes, scales = as_bytes(module["qweight"].read().T), module["scales"].read().T
    return Grouped(scheme, shape, codes, scales, offsets=zeros, groups=groups)
