"""The type that llama.cpp's quantizer gives each tensor, in the mix that is named after a type."""

from dataclasses import dataclass
from typing import Any

from quantize.formats.gguf.families import GRAPHS

# The type that stands in where a block of 256 does not divide the width.
_FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "iq4_xs": "iq4_nl", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
# By a rule's scheme: llama.cpp's name for its mix.
MIXES = {name: name.upper() for name in ("q8_0", "q6_k", "q5_0", "q5_1", "q4_0", "iq4_nl", "iq4_xs")}
MIXES |= {name: f"{name.upper()}_M" for name in ("q3_k", "q4_k", "q5_k")}
_SEVENTY_B_LAYERS = 80


def fitted(kind: str, width: int) -> str:
    """Return the type that llama.cpp takes in place of `kind` for rows of this width."""
    if kind in _FALLBACKS and width % 256:
        kind = _FALLBACKS[kind]
    return "f16" if width % 32 else kind


@dataclass(frozen=True)
class Mix:
    base: str
    has_data: bool  # llama.cpp's mixes differ a little with an importance matrix
    architecture: str
    config: Any  # transformers' settings
    experts: int

    def kind(self, tensor: str, width: int, is_head: bool) -> str:
        if is_head:
            return "q8_0" if self.base == "q8_0" or width % 256 else "q6_k"
        if not tensor.startswith("blk."):
            return self.base
        _, layer, module, _ = tensor.split(".")
        if module in ("attn_v", "attn_qkv"):
            return self._values(int(layer))
        if module.startswith("ffn_down"):
            return self._down(int(layer))
        if module == "attn_k" and self.experts == 8:
            return "q8_0"
        if module == "attn_output" and self.experts == 8:
            return "q5_k" if self.base in ("q3_k", "q4_k", "iq4_nl", "iq4_xs") else self.base
        return "q4_k" if (module, self.base) == ("attn_output", "q3_k") else self.base

    def _values(self, layer: int) -> str:
        kind, group = self.base, self.config.num_attention_heads // self.config.num_key_value_heads
        if self.base == "q3_k":
            kind = "q5_k" if layer < 2 else "q4_k"
        elif self.base.startswith("iq4") and group >= 4:
            kind = "q5_k"
        elif self.base in ("q4_k", "q5_k") and self._is_favoured(layer):
            kind = "q6_k"
        is_70b = GRAPHS[self.architecture].has_70b_mix and self.config.num_hidden_layers == _SEVENTY_B_LAYERS
        if is_70b and group > 1 and kind in ("q3_k", "q4_k"):
            kind = "q5_k"
        return "q8_0" if self.experts == 8 else kind

    def _down(self, layer: int) -> str:
        layers = self.config.num_hidden_layers
        if self.base == "q3_k":
            return "q5_k" if layer < layers // 16 else "q4_k"
        if self.base in ("q4_k", "q5_k"):
            return "q6_k" if self._is_favoured(layer) else self.base
        early = {"q4_0": "q4_1", "q5_0": "q5_1"} if self.has_data else {"iq4_nl": "q5_k", "iq4_xs": "q5_k"}
        return early.get(self.base, self.base) if layer < layers // 8 else self.base

    def _is_favoured(self, layer: int) -> bool:
        layers = self.config.num_hidden_layers
        return layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
