"""How a tensor's values differ between transformers and llama.cpp. Each change stands beside its inverse."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantize.engine.model.architecture import head_size
from quantize.formats.gguf.families import GgufFamily

_BY_VALUE_HEAD = ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt")


@dataclass(frozen=True)
class Transforms:
    """The changes for one model. Tensors go by their GGUF names."""

    family: GgufFamily
    config: Any  # transformers' settings

    def heads(self, name: str) -> tuple[int, int] | None:
        """Return the key heads and the value heads of each, if llama.cpp orders the columns by value head first."""
        return self._value_heads if _module(name) == "ssm_out" else None

    @property
    def _value_heads(self) -> tuple[int, int]:
        keys = self.config.linear_num_key_heads
        return keys, self.config.linear_num_value_heads // keys

    def row_order(self, name: str, rows: int) -> Tensor | None:
        """Return the source's row for each row in the file, or None if the order is the same."""
        module, order = _module(name), torch.arange(rows)
        if self.family.graph.pairs_rotary and module in ("attn_q", "attn_k"):
            return order.view(-1, 2, head_size(self.config) // 2).transpose(1, 2).flatten()
        if module not in (*_BY_VALUE_HEAD, "attn_qkv", "ssm_conv1d"):
            return None
        queries_and_keys = 2 * self.config.linear_num_key_heads * self.config.linear_key_head_dim
        start = 0 if module in _BY_VALUE_HEAD else queries_and_keys
        return torch.cat([order[:start], order[start:].view(*self._value_heads, -1).transpose(0, 1).flatten()])

    def is_plain(self, name: str, rows: int) -> bool:
        return self.row_order(name, rows) is None and self.heads(name) is None and not self._is_shifted(name)

    def to_gguf(self, name: str, values: Tensor) -> Tensor:
        """Return the file's values for a tensor that is not quantized."""
        if (order := self.row_order(name, len(values))) is not None:
            values = values[order]
        if heads := self.heads(name):
            values = values.unflatten(1, (*heads, -1)).transpose(1, 2).flatten(1)
        if self._is_shifted(name):
            return values.float() + 1
        if _module(name) == "ssm_a":
            return -values.float().exp()
        return values.reshape(self.stored_shape(name, values.shape))

    def to_hub(self, name: str, values: Tensor) -> Tensor:
        if (order := self.row_order(name, len(values))) is not None:
            values = values[order.argsort()]
        if heads := self.heads(name):
            values = values.unflatten(1, (*heads[::-1], -1)).transpose(1, 2).flatten(1)
        if self._is_shifted(name):
            return values - 1
        return (-values).log() if _module(name) == "ssm_a" else values.reshape(self.hub_shape(name, values.shape))

    def stored_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[0], shape[-1]) if _module(name) == "ssm_conv1d" else tuple(shape)

    def hub_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        if _module(name) == "ssm_conv1d":
            return shape[0], 1, shape[-1]
        return (1, shape[-1]) if _module(name) == "ffn_gate_inp_shexp" else tuple(shape)

    def _is_shifted(self, name: str) -> bool:
        return self.family.graph.shifts_norms and name.endswith("norm.weight") and _module(name) != "ssm_norm"

    def split(self, name: str, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values of the two `halves` that the file has in this tensor's place."""
        if _module(name) == "ffn_gate_up_exps":
            return values[:, 0::2], values[:, 1::2]
        by_head = values.unflatten(0, (self.config.num_attention_heads, -1))
        return by_head[:, : self.config.qk_nope_head_dim].mT, by_head[:, self.config.qk_nope_head_dim :]

    def join(self, name: str, first: Tensor, second: Tensor) -> Tensor:
        if _module(name) == "ffn_gate_up_exps":
            return torch.stack((first, second), -1).flatten(1)
        return torch.cat([first.mT, second], 1).flatten(0, 1)


_HALVES = {"attn_kv_b": ("attn_k_b", "attn_v_b"), "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}


def halves(name: str) -> tuple[str, ...]:
    """Name the two tensors that the file has in this one's place, or none if it is stored whole."""
    return tuple(name.replace(_module(name), half) for half in _HALVES.get(_module(name), ()))


def joined_name(name: str) -> str | None:
    """Name the tensor that this one is a half of, if it is."""
    names = (name.replace(_module(name), joined) for joined, both in _HALVES.items() if _module(name) in both)
    return None if name.endswith("_exps.weight") else next(names, None)


def _module(name: str) -> str:
    return name.split(".")[2 if name.startswith("blk.") else 0]
