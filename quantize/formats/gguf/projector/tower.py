"""The record that describes one kind of vision tower, and how its tensors are named in llama.cpp."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from quantize.jsonfile import Json

_ROOTS = re.compile(r"((model|vision_tower|vision_model|visual|encoder|transformer)\.)*")
_IN_LAYER = re.compile(r"(?:layers|blocks)\.(\d+)\.(.+)")
_LEAF = re.compile(r"(.+?)(?:\.linear)?(\.(?:weight|bias|(?:in|out)put_m(?:in|ax)))?")
# By llama.cpp's name for a layer's module: what the towers call it.
_LAYER = {
    **{f"attn_{side}": (f"self_attn.{side}_proj", f"attention.{side}_proj") for side in "qkv"},
    **{f"attn_{side}_norm": (f"self_attn.{side}_norm",) for side in "qk"},
    "attn_qkv": ("attn.qkv",),
    "attn_out": ("self_attn.out_proj", "self_attn.o_proj", "attention.o_proj", "attn.proj"),
    "ln1": ("layer_norm1", "norm1", "input_layernorm", "attention_norm"),
    "ln2": ("layer_norm2", "norm2", "post_attention_layernorm", "ffn_norm"),
    "ffn_gate": ("mlp.gate_proj", "feed_forward.gate_proj"),
    "ffn_up": ("mlp.fc1", "mlp.linear_fc1", "mlp.up_proj", "feed_forward.up_proj"),
    "ffn_down": ("mlp.fc2", "mlp.linear_fc2", "mlp.down_proj", "feed_forward.down_proj"),
}


class Settings(NamedTuple):
    model: Any  # transformers' settings of the whole model
    vision: Any  # those of the tower
    images: Json  # the image processor's


# Gives the file's values for a tensor. Of several, the second has `.1` after its name.
Change = Callable[[Tensor, Settings], Tensor | tuple[Tensor, ...]]


@dataclass(frozen=True)
class Tower:
    """A vision tower and its projector, which llama.cpp is known to run as transformers does."""

    kind: str  # llama.cpp's projector type
    model_types: tuple[str, ...]  # of the whole model
    # llama.cpp's name for each module outside the layers, whose own name here lacks the tower's. A file must have
    # each, unless it is `optional`.
    names: Mapping[str, str]
    # Its keys, without `clip.` or `clip.vision.`, beside or in place of those that the usual settings give.
    keys: Callable[[Settings], Json]
    optional: tuple[str, ...] = ()
    layer: Mapping[str, str] = field(default_factory=dict)  # the names within a layer that are not the usual ones
    more_names: Callable[[Settings], Mapping[str, str]] = lambda settings: {}  # those that the settings decide
    changes: Mapping[str, Change] = field(default_factory=dict)  # by a pattern of llama.cpp's names
    # Settings for which llama.cpp has no key, as in `vision.rope_parameters.rope_theta`, and the values that it suits.
    fixed: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    usual_images: Json = field(default_factory=dict)  # the image processor's settings that a source may leave out
    activation: str | None = "hidden_act"  # the tower's setting that names it
    row_break: str | None = None  # the token whose embedding ends each row of a picture
    transposes_output: bool = False  # its last matrix is [in, out]
    swaps_square_mlp: bool = False  # llama.cpp takes an MLP as wide as the tower for an old file's, with up for down
    caveat: str | None = None  # where llama.cpp departs from transformers, whoever wrote the file

    @cached_property
    def _layer(self) -> dict[str, str]:
        return {ours: theirs for theirs, names in _LAYER.items() for ours in names} | dict(self.layer)

    def to_gguf(self, tensor: str, settings: Settings) -> str | None:
        """Return llama.cpp's name for one of the source's tensors, if it has one."""
        local = within_tower(tensor)
        if in_layer := _IN_LAYER.fullmatch(local):
            name = _renamed(in_layer[2], self._layer)
            return name and f"v.blk.{in_layer[1]}.{name}"
        return _renamed(local, {**self.names, **self.more_names(settings)})

    def change(self, name: str) -> Change | None:
        return next((change for pattern, change in self.changes.items() if re.fullmatch(pattern, name)), None)


def within_tower(tensor: str) -> str:
    """Drop the names of the modules around the tower's own, which differ between releases of transformers."""
    return _ROOTS.sub("", tensor, count=1)


def _renamed(tensor: str, names: Mapping[str, str]) -> str | None:
    match = _LEAF.fullmatch(tensor)
    return names[match[1]] + (match[2] or "") if match and match[1] in names else None
