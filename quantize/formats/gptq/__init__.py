"""AutoGPTQ's and GPTQModel's checkpoints, which are read and never written.

`qweight` is [in * bits / 32, out], `qzeros` [groups, out * bits / 32], `scales` [groups, out] and `g_idx` [in].
"""

import torch
from torch import Tensor

from calibrators.formats.elements import unpack_bits
from quantize.formats.grouped_integers import GroupedIntegerFormat, as_bytes, code_bits
from quantize.formats.reading import ModuleTensors
from quantize.jsonfile import Json

_FIRST_LAYOUT, _SECOND_LAYOUT = "gptq", "gptq_v2"  # The first stores each zero point less one.
# GPTQModel takes the ones off a whole word at once, so a zero point of 0 borrows from its neighbour.
_ONES_IN_A_WORD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}
# What its earlier releases take off each three words of 3-bit zero points. These are not ones.
_EARLIER_3_BIT_OFFSETS = (0x24924924, 0x92492492, 0x49249249)
_CHANGES_THE_MODEL = ("is_marlin_format", "rotation", "adapter")


class GptqFormat(GroupedIntegerFormat):
    name = "gptq"
    settings_file = "quantize_config.json"
    symmetry_advice = "sym is true in the config. Correct sym, or checkpoint_format (gptq or gptq_v2)"

    def unread_setting(self, settings: Json) -> str | None:
        if _layout(settings) not in (_FIRST_LAYOUT, _SECOND_LAYOUT):
            return f"checkpoint_format {_layout(settings)}"
        return next((key for key in _CHANGES_THE_MODEL if settings.get(key)), None)

    def is_symmetric(self, settings: Json) -> bool:
        """Go by `sym`, unless GPTQModel's `dynamic` or AutoRound's `extra_config` exempts some modules."""
        sections = (settings.get(key) for key in ("dynamic", "extra_config"))
        entries = [entry for section in sections if isinstance(section, dict) for entry in section.values()]
        return settings.get("sym") is True and not any(isinstance(e, dict) and e.get("sym") is False for e in entries)

    def bits_and_columns(self, settings: Json, module: ModuleTensors) -> tuple[int, int]:
        if settings.get("desc_act") and "g_idx" not in module:
            raise ValueError("desc_act needs g_idx, which is missing")
        bits, (words, rows) = code_bits(module, "GPTQ"), module["qweight"].shape
        columns, rest = divmod(32 * words, bits)
        if rest or rows != module["scales"].shape[1]:
            raise ValueError("its qweight does not fit its scales")
        if "g_idx" in module and module["g_idx"].shape != (columns,):
            raise ValueError("its g_idx does not fit its qweight")
        return bits, columns

    def codes_and_zeros(self, settings: Json, module: ModuleTensors, bits: int) -> tuple[Tensor, Tensor]:
        words, is_first = module["qzeros"].read(), _layout(settings) == _FIRST_LAYOUT
        zeros = _first_layout_zeros(settings, words, bits) if is_first else _unpack(words, bits)
        return as_bytes(module["qweight"].read().T), zeros


def _layout(settings: Json) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or _FIRST_LAYOUT).lower()


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Unpack zero points from `[groups, words]` to `[out, groups]`."""
    return unpack_bits(as_bytes(words), bits).T.short()


def _plus(words: Tensor, offsets: Tensor | int) -> Tensor:
    """Add to int32 words, and drop what is carried out of each."""
    return (words.long() + offsets).int()


def _first_layout_zeros(settings: Json, words: Tensor, bits: int) -> Tensor:
    if bits in _ONES_IN_A_WORD:
        return _unpack(_plus(words, _ONES_IN_A_WORD[bits]), bits)
    zeros = (_unpack(words, bits) + 1) % 2**bits
    if "gptqmodel" not in str(settings.get("meta")).lower():
        return zeros
    # Nothing says which offsets were used. Real zero points gather in the middle, and the wrong offsets move them out.
    earlier = _unpack(_plus(words, torch.tensor(_EARLIER_3_BIT_OFFSETS).repeat(words.shape[1] // 3)), bits)
    return min(zeros, earlier, key=lambda points: (points.float() - 2 ** (bits - 1)).square().mean().item())
