"""How a tensor's values differ between transformers and llama.cpp. Each change stands beside its inverse."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantize.engine.model.architecture import head_size
from quantize.formats.gguf.families import GgufFamily, module_of

_BY_VALUE_HEAD = ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt")


@dataclass(frozen=True)
class Transforms:
    """The changes for one model. Tensors go by their GGUF names."""

    family: GgufFamily
    config: Any  # transformers' settings

    def heads(self, name: str) -> tuple[int, int] | None:
        """Return the key heads and the value heads of each, if llama.cpp orders the columns by value head first."""
        return self._value_heads if self.family.graph.tiles_value_heads and module_of(name) == "ssm_out" else None

    @property
    def _value_heads(self) -> tuple[int, int]:
        keys = self.config.linear_num_key_heads
        return keys, self.config.linear_num_value_heads // keys

    def row_order(self, name: str, rows: int) -> Tensor | None:
        """Return the source's row for each row in the file, or None if the order is the same."""
        module = module_of(name)
        if self.family.graph.pairs_rotary and module in ("attn_q", "attn_k"):
            return torch.arange(rows).view(-1, 2, head_size(self.config) // 2).transpose(1, 2).flatten()
        if not self.family.graph.tiles_value_heads or module not in (*_BY_VALUE_HEAD, "attn_qkv", "ssm_conv1d"):
            return None
        queries_and_keys = 2 * self.config.linear_num_key_heads * self.config.linear_key_head_dim
        start, order = 0 if module in _BY_VALUE_HEAD else queries_and_keys, torch.arange(rows)
        return torch.cat([order[:start], order[start:].view(*self._value_heads, -1).transpose(0, 1).flatten()])

    def rows_of_pieces(self, name: str, rows: int) -> tuple[Tensor, Tensor]:
        """Return the source's rows for each of the two `pieces` that the file has in this matrix's place."""
        order, config = torch.arange(rows), self.config
        if module_of(name) == "ssm_in":  # for each key head in turn: its query, key, values and gate
            by_head, size = order.view(config.linear_num_key_heads, -1), config.linear_key_head_dim
            values = (by_head.shape[1] - 2 * size) // 2
            *mixed, gate = (part.flatten() for part in by_head.split([size, size, values, values], 1))
            return torch.cat(mixed), gate
        first = rows - config.indexer_head_dim if module_of(name) == "indexer.qk_proj" else rows // 2
        return order[:first], order[first:]

    def is_plain(self, name: str, rows: int) -> bool:
        """Say whether the values are the same on both sides, and in the same order."""
        is_changed = self._is_shifted(name) or module_of(name) == "ssm_a"
        return not is_changed and self.row_order(name, rows) is None and self.heads(name) is None

    def to_gguf(self, name: str, values: Tensor) -> Tensor:
        """Return the file's values for a tensor that is not quantized."""
        if (order := self.row_order(name, len(values))) is not None:
            values = values[order]
        if heads := self.heads(name):
            values = values.unflatten(1, (*heads, -1)).transpose(1, 2).flatten(1)
        if self._is_shifted(name):
            return values.float() + 1
        if module_of(name) == "ssm_a":
            values = -values.float().exp()
        return values.reshape(self.stored_shape(name, values.shape))

    def to_hub(self, name: str, values: Tensor) -> Tensor:
        if (order := self.row_order(name, len(values))) is not None:
            values = values[order.argsort()]
        if heads := self.heads(name):
            values = values.unflatten(1, (*heads[::-1], -1)).transpose(1, 2).flatten(1)
        if self._is_shifted(name):
            return values - 1
        values = (-values).log() if module_of(name) == "ssm_a" else values
        return values.reshape(self.hub_shape(name, values.shape))

    def stored_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        if is_convolution(name):
            return shape[0], shape[-1]
        if not self._is_mambas_vector(name):
            return tuple(shape)
        groups = getattr(self.config, str(self.family.graph.keys["ssm.group_count"]))
        return (groups, shape[0] // groups) if module_of(name) == "ssm_norm" else (shape[0], 1)

    def hub_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        if is_convolution(name):
            return shape[0], 1, shape[-1]
        if self._is_mambas_vector(name):
            return (math.prod(shape),)
        return (1, shape[-1]) if module_of(name) == "ffn_gate_inp_shexp" else tuple(shape)

    def _is_mambas_vector(self, name: str) -> bool:
        return "mamba2" in self.family.graph.traits and module_of(name) in ("ssm_a", "ssm_d", "ssm_norm")

    def _is_shifted(self, name: str) -> bool:
        is_norm = name.endswith("norm.weight") or module_of(name).startswith("ple_norm")
        return self.family.graph.shifts_norms and is_norm and module_of(name) != "ssm_norm"

    def split(self, name: str, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values of the two `halves` that the file has in this tensor's place."""
        if module_of(name) == "ffn_gate_up_exps":
            return values[:, 0::2], values[:, 1::2]
        by_head = values.unflatten(0, (self.config.num_attention_heads, -1))
        return by_head[:, : self.config.qk_nope_head_dim].mT, by_head[:, self.config.qk_nope_head_dim :]

    def join(self, name: str, first: Tensor, second: Tensor) -> Tensor:
        if module_of(name) == "ffn_gate_up_exps":
            return torch.stack((first, second), -1).flatten(1)
        return torch.cat([first.mT, second], 1).flatten(0, 1)


_HALVES = {"attn_kv_b": ("attn_k_b", "attn_v_b"), "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}


def is_convolution(name: str) -> bool:
    return name.endswith(("conv1d.weight", "shortconv.conv.weight"))


def halves(name: str) -> tuple[str, ...]:
    """Name the two tensors that the file has in this one's place, or none if it is stored whole."""
    return tuple(name.replace(module_of(name), half) for half in _HALVES.get(module_of(name), ()))


def joined_name(name: str) -> str | None:
    """Name the tensor that this one is a half of, if it is."""
    names = (name.replace(module_of(name), joined) for joined, both in _HALVES.items() if module_of(name) in both)
    return None if name.endswith("_exps.weight") else next(names, None)
