"""The model families whose mapping to mlx-lm has been tested, and their names on each side."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from quantize.families.table import PROJECTIONS
from quantize.jsonfile import Json

_EXPERT = re.compile(r"\.experts\.(\d+)\.(\w+)")
STACK = ".switch_mlp."
_LAYER = re.compile(r"model\.layers\.\d+\.(.+)")
_OUTSIDE_LAYERS = ("model.embed_tokens.weight", "model.norm.weight", "lm_head.weight")
_WRAPPER = "language_model."
_SHIFTED = re.compile(r"(\.(input_layernorm|post_attention_layernorm|q_norm|k_norm)|model\.norm)\.weight$")

# Patterns for a layer's tensors, under MLX's names.
_COMMON = r"(input|post_attention)_layernorm\.weight|self_attn\.[qkvo]_proj\.weight"
_THREE = r"(gate|up|down)_proj\.weight"
_QK_NORMS = r"self_attn\.[qk]_norm\.weight"
_ATTENTION_BIASES = r"self_attn\.[qkvo]_proj\.bias"
_LINEAR_ATTENTION = r"linear_attn\.(A_log|dt_bias|(conv1d|norm|out_proj|in_proj_(qkv|z|a|b))\.weight)"


@dataclass(frozen=True)
class Family:
    model_type: str  # mlx-lm's
    layer: tuple[str, ...]  # the tensors that a layer may hold, beside the common ones
    keys: tuple[str, ...] = ()  # of config.json, that mlx-lm reads, beside the common ones
    scales_rope: bool = True
    renames: Mapping[str, str] = field(default_factory=dict)  # transformers' in-memory names, to the hub's
    experts: Mapping[str, str] = field(default_factory=dict)  # a stack's name, to its matrices' on the hub
    # Qwen3.5: the decoder lies under `language_model`, convolutions are [C, K, 1], and norms hold 1 + w.
    wrapped: bool = False

    def to_mlx(self, name: str) -> str:
        """A tensor's or module's name. An expert's gives its stack's."""
        for old, new in self.renames.items():
            name = f"{name}.".replace(old, new).removesuffix(".")
        name = _EXPERT.sub(lambda match: f"{STACK}{PROJECTIONS.get(match[2])}_proj", name)
        if not self.wrapped:
            return name
        return _WRAPPER + name.replace("model.language_model.", "model.", 1).removeprefix(_WRAPPER)

    def from_mlx(self, name: str) -> str:
        if not self.wrapped:
            return name
        return re.sub(r"^model\.", "model.language_model.", name.removeprefix(_WRAPPER))

    def to_hub(self, module: str) -> str:
        """What the reader calls a module of the source."""
        stored, expert = self.to_mlx(module), _EXPERT.search(module)
        return self.expert_name(stored, int(expert[1])) if expert else self.from_mlx(stored)

    def expert_name(self, stack: str, index: int) -> str:
        """The hub's name for one matrix of an MLX module."""
        block, _, projection = self.from_mlx(stack).partition(STACK)
        return f"{block}.experts.{index}.{self.experts.get(projection, projection)}"

    def has_place_for(self, tensor: str) -> bool:
        """By its MLX name. The stock loader rejects a checkpoint that holds any other."""
        name = tensor.removeprefix(_WRAPPER) if self.wrapped else tensor
        if match := _LAYER.fullmatch(name):
            return re.fullmatch("|".join((_COMMON, *self.layer)), match[1]) is not None
        return name in _OUTSIDE_LAYERS

    def is_shifted(self, tensor: str) -> bool:
        return self.wrapped and _SHIFTED.search(tensor) is not None

    def is_convolution(self, tensor: str) -> bool:
        return self.wrapped and tensor.endswith(".conv1d.weight")


_ROUTING = ("num_experts_per_tok", "num_local_experts")
_QWEN_MOE = ("head_dim", "num_experts", "num_experts_per_tok", "moe_intermediate_size")
_QWEN3_5_MOE = Family(
    "qwen3_5_moe",
    (
        *(_QK_NORMS, _ATTENTION_BIASES, _LINEAR_ATTENTION),
        rf"mlp\.((switch_mlp|shared_expert)\.{_THREE}|(shared_expert_)?gate\.weight)",
    ),
    (
        *_QWEN_MOE,
        *("shared_expert_intermediate_size", "linear_conv_kernel_dim"),
        *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    ),
    wrapped=True,
)
FAMILIES = {
    "llama": Family("llama", (_ATTENTION_BIASES, r"mlp\.(gate|up|down)_proj\.(weight|bias)"), ("head_dim",)),
    "qwen2": Family("qwen2", (r"self_attn\.[qkv]_proj\.bias", rf"mlp\.{_THREE}")),
    "qwen3": Family("qwen3", (_QK_NORMS, rf"mlp\.{_THREE}"), ("head_dim",)),
    "qwen3_moe": Family(
        "qwen3_moe",
        (_QK_NORMS, rf"mlp\.((switch_mlp\.)?{_THREE}|gate\.weight)"),
        (*_QWEN_MOE, "decoder_sparse_step", "mlp_only_layers", "norm_topk_prob"),
        scales_rope=False,
    ),
    "qwen3_5_moe": _QWEN3_5_MOE,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "granitemoe": Family(
        "granitemoe",
        (_ATTENTION_BIASES, rf"block_sparse_moe\.(switch_mlp\.{_THREE}|router\.layer\.weight)"),
        (
            *(*_ROUTING, "attention_bias", "logits_scaling"),
            *("attention_multiplier", "embedding_multiplier", "residual_multiplier"),
        ),
        renames={".router.layer.": ".router.", ".router.": ".router.layer."},
    ),
    "mixtral": Family(
        "mixtral",
        (rf"block_sparse_moe\.(switch_mlp\.{_THREE}|gate\.weight)",),
        _ROUTING,
        scales_rope=False,
        renames={".mlp.": ".block_sparse_moe."},
        experts={"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"},
    ),
}


def family_of(config: Json) -> Family | None:
    return FAMILIES.get(str(config.get("model_type")))
