"""The mixes of llama.cpp's quantizer: which type each tensor gets in Q4_K_M, IQ2_XS and the rest."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from calibrators.formats import SCHEMES
from quantize.config.recipe import Rule

# Each mix, and the type that most of its tensors have. A type's first mix is the one that `mix: true` stands for.
MIXES = {name: name for name in ("q8_0", "q6_k", "q5_1", "q5_0", "q4_1", "q4_0", "q2_k", "q2_0")}
MIXES |= {name: name for name in ("iq4_nl", "iq4_xs", "iq3_s", "iq3_xxs", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s")}
MIXES |= {name: name[:4] for name in ("q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_m", "q3_k_s", "q3_k_l", "q2_k_s")}
MIXES |= {"iq3_m": "iq3_s", "iq3_xs": "iq3_s", "iq2_m": "iq2_s", "iq2_s": "iq2_xs"}

# The type that stands in where a type's blocks do not divide the width.
_FALLBACKS = {"q2_0": "q4_0", "q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
_FALLBACKS |= {kind: "iq4_nl" for kind in MIXES.values() if kind.startswith("iq")}
# The six smallest mixes follow rules of their own. Each raises some tensors to this type.
_SMALLEST = dict.fromkeys(("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs"), "q2_k") | {"iq2_s": "iq3_s", "iq2_m": "iq3_s"}
_EMBEDDINGS = _SMALLEST | {"iq3_xxs": "iq3_s", "q2_0": "q4_k"}
_QUERIES_AND_KEYS = {"iq3_xs": "iq3_xxs", "iq3_xxs": "iq2_s"}
_OUTPUTS = {"q2_k": "q3_k", "iq3_xxs": "iq3_s", "q3_k_m": "q4_k", "q3_k_l": "q5_k", "iq3_m": "q4_k"}
_OUTPUTS |= {"iq1_s": "iq2_xxs", "iq1_m": "iq2_xxs", "iq2_s": "iq3_s", "iq2_m": "iq3_s"}
_OUTPUTS_OF_EIGHT = ("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m")  # Q5_K with 8 experts, as in every IQ mix
_VALUES = {"q2_k": "q3_k", "iq3_m": "q4_k", "q3_k_l": "q5_k"}
_FEW_VALUES = dict.fromkeys(("q2_k", "q2_k_s", "iq3_xxs", "iq3_xs", "iq3_s"), "q4_k")  # where four heads share them
_FEW_VALUES |= {"iq4_nl": "q5_k", "iq4_xs": "q5_k"}
_DOWNS = {"q2_k": "q3_k", "q3_k_m": "q4_k", "q3_k_l": "q5_k"}
_EARLY_DOWNS = {"q2_k_s": "q4_k", "iq3_m": "q4_k", "q4_k_s": "q5_k"}
_VALUE_TENSOR = re.compile(r"blk\.\d+\.attn_(v|qkv|kv_b)\.weight")
_DOWN_TENSOR = re.compile(r"blk\.\d+\.ffn_down.*")


def mix_of(rule: Rule) -> str | None:
    """Name the mix that a rule asks for, if any. One that does not fit the rule's scheme raises ValueError."""
    if not rule.mix:
        return None
    if not (fitting := [name for name, kind in MIXES.items() if kind == rule.scheme]):
        raise ValueError(f"mix is for {', '.join(dict.fromkeys(MIXES.values()))}, and not {rule.scheme}")
    if isinstance(rule.mix, bool):
        return fitting[0]
    if rule.mix not in fitting:
        other = f", whose scheme is {MIXES[rule.mix]}" if rule.mix in MIXES else ""
        raise ValueError(f"scheme {rule.scheme} has the mixes {', '.join(fitting)}, and not {rule.mix}{other}")
    return rule.mix


def fitting_type(kind: str, width: int) -> str:
    """Return the type that llama.cpp takes in place of `kind` for rows of this width."""
    if width % SCHEMES[kind].block:
        kind = _FALLBACKS.get(kind, kind)
    return "f16" if width % 32 else kind


@dataclass(frozen=True)
class Mixer:
    """What llama.cpp's quantizer goes by in one model."""

    tensors: frozenset[str]  # the file's matrices
    layers: int
    group: int  # query heads for each head of keys and values
    experts: int
    is_70b: bool

    def kind(self, mix: str, has_data: bool, tensor: str, is_head: bool) -> str:
        """Return a tensor's type, before any fallback. Some mixes differ a little with an importance matrix."""
        if is_head:
            return "q8_0" if mix == "q8_0" else "q5_k" if mix in (*_SMALLEST, "iq3_xxs") else "q6_k"
        if not tensor.startswith("blk."):
            raised = _EMBEDDINGS.get(mix) if tensor.endswith("token_embd.weight") else None
        elif mix in _SMALLEST:
            raised = self._in_smallest(mix, tensor)
        else:
            raised = self._in_others(mix, has_data, tensor)
        return raised or MIXES[mix]

    def _in_smallest(self, mix: str, tensor: str) -> str | None:
        if tensor in self._values:
            return "q4_k" if self.group >= 4 or self.experts >= 4 else _SMALLEST[mix]
        if tensor in self._downs:  # counted by tensors, so a shared expert's takes a turn
            return _SMALLEST[mix] if self._downs[tensor] < self.layers // 8 else None
        if tensor.endswith(".attn_output.weight"):
            return "q5_k" if self.experts == 8 else _OUTPUTS.get(mix)
        return "q4_k" if self.experts == 8 and tensor.endswith(".attn_k.weight") else None

    def _in_others(self, mix: str, has_data: bool, tensor: str) -> str | None:
        layer, module = _place(tensor)
        if self.experts == 8 and (tensor in self._values or module == "attn_k"):
            return "q8_0"
        if tensor in self._values:
            kind = self._value(mix, has_data, self._values[tensor]) or MIXES[mix]
            return "q5_k" if self.is_70b and kind in ("q3_k", "q4_k") else kind
        if tensor in self._downs:
            return self._down(mix, has_data, layer)
        if module in ("attn_q", "attn_k"):
            return _QUERIES_AND_KEYS.get(mix)
        if module == "attn_output" and self.experts == 8:
            return "q5_k" if mix in _OUTPUTS_OF_EIGHT or mix.startswith("iq") else None
        if module == "attn_output":
            return _OUTPUTS.get(mix)
        is_in_the_middle = self.layers // 8 <= layer < 7 * self.layers // 8
        return "iq3_xxs" if mix == "iq3_xs" and module.startswith(("ffn_gate", "ffn_up")) and is_in_the_middle else None

    def _value(self, mix: str, has_data: bool, index: int) -> str | None:
        if self.group >= 4 and mix in _FEW_VALUES:
            return _FEW_VALUES[mix]
        if mix == "iq3_xxs":
            return None if has_data else "iq3_s"
        if mix == "q3_k_m":
            return "q5_k" if index < 2 else "q4_k"
        if mix in ("q4_k_m", "q5_k_m"):
            return "q6_k" if _is_favoured(index, len(self._values)) else None
        return "q5_k" if mix == "q4_k_s" and index < 4 else _VALUES.get(mix)

    def _down(self, mix: str, has_data: bool, layer: int) -> str | None:
        is_early, is_favoured = layer < self.layers // 8, _is_favoured(layer, self.layers)
        if mix in ("q4_k_m", "q5_k_m"):
            return "q6_k" if is_favoured else None
        if mix == "q3_k_m" and layer < self.layers // 16:
            return "q5_k"
        if mix == "iq3_xxs" and not has_data:
            return "q4_k" if is_early else "q3_k"
        if mix == "iq3_m" and self.experts == 8 and is_favoured:
            return "q4_k"
        early = {"q4_0": "q4_1", "q5_0": "q5_1"} if has_data else {"iq4_nl": "q5_k", "iq4_xs": "q5_k"}
        return (_DOWNS | _EARLY_DOWNS | early if is_early else _DOWNS).get(mix)

    @cached_property
    def _values(self) -> dict[str, int]:
        return _numbered(filter(_VALUE_TENSOR.fullmatch, self.tensors))

    @cached_property
    def _downs(self) -> dict[str, int]:
        return _numbered(filter(_DOWN_TENSOR.fullmatch, self.tensors))


def _place(tensor: str) -> tuple[int, str]:
    _, layer, module = tensor.removesuffix(".weight").split(".", 2)
    return int(layer), module


def _numbered(tensors: Iterable[str]) -> dict[str, int]:
    """Number tensors in the order in which the quantizer meets them."""
    return {name: index for index, name in enumerate(sorted(tensors, key=_place))}


def _is_favoured(index: int, count: int) -> bool:
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2
