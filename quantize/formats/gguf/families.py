"""The families that llama.cpp is known to run as transformers does, and its names for their tensors."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from quantize.formats.gguf.graphs import GRAPHS, Graph
from quantize.jsonfile import Json
from quantize.source.matrices import family

_ENDS = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{side}_proj": f"attn_{side}" for side in "qkv"},
    **{f"self_attn.{side}_norm": f"attn_{side}_norm" for side in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{side}_proj": f"ffn_{side}" for side in ("gate", "up", "down")},
}
_SIDES = ("gate", "up", "down")
_POST_NORM = {"post_attention_layernorm": "post_attention_norm"}
_GEMMA = _POST_NORM | {"pre_feedforward_layernorm": "ffn_norm", "post_feedforward_layernorm": "post_ffw_norm"}
_QWEN_SHARED = {f"mlp.shared_expert.{side}_proj": f"ffn_{side}_shexp" for side in _SIDES}
_QWEN_SHARED |= {"mlp.shared_expert_gate": "ffn_gate_inp_shexp"}
_LINEAR_ATTENTION = _POST_NORM | {
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
}
_DEEPSEEK = {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
} | {f"mlp.shared_experts.{side}_proj": f"ffn_{side}_shexp" for side in _SIDES}
_GPT_OSS = _POST_NORM | {
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
}
_WRAPPERS = re.compile(r"^(model\.language_model\.|language_model\.model\.)|^language_model\.(?=lm_head)")
_IN_LAYER, _IN_BLOCK = re.compile(r"model\.layers\.(\d+)\.(.+)"), re.compile(r"blk\.(\d{1,4})\.(.+)")


@dataclass(frozen=True)
class Family:
    model_type: str  # of the text model
    architecture: str  # llama.cpp's
    names: dict[str, str] = field(default_factory=dict)  # within a layer, beside the usual ones
    moe: str | None = None  # the module that holds the experts
    router: str = "gate"
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    pairs_rotary: bool = False  # llama.cpp rotates neighbours, where transformers rotates halves
    shifts_norms: bool = False  # transformers adds 1 to their weights as it runs
    windows_every_layer: bool = False  # transformers applies `sliding_window` without asking `layer_types`

    @property
    def graph(self) -> Graph:
        return GRAPHS[self.architecture]

    @cached_property
    def _theirs(self) -> dict[str, str]:
        return _LAYER | self.names | ({f"{self.moe}.{self.router}": "ffn_gate_inp"} if self.moe else {})

    @cached_property
    def _ours(self) -> dict[str, str]:
        return {theirs: ours for ours, theirs in self._theirs.items()}

    def to_gguf(self, tensor: str) -> str | None:
        """An expert's matrix gets the name of its stack."""
        tensor = _WRAPPERS.sub(lambda match: "model." if match[1] else "", tensor)
        if not (match := _IN_LAYER.fullmatch(tensor)):
            return _renamed(tensor, _ENDS)
        if (expert := re.fullmatch(rf"{self.moe}\.experts\.\d+\.(\w+)\.weight", match[2])) and expert[
            1
        ] in self.projections:
            return f"blk.{match[1]}.ffn_{_SIDES[self.projections.index(expert[1])]}_exps.weight"
        name = _renamed(match[2], self._theirs)
        return name and f"blk.{match[1]}.{name}"

    def to_hub(self, tensor: str) -> str | None:
        """A stack of experts has `{}` for the expert's number."""
        if not (match := _IN_BLOCK.fullmatch(tensor)):
            return _renamed(tensor, {theirs: ours for ours, theirs in _ENDS.items()})
        if self.moe and (stack := re.fullmatch(r"ffn_(gate|up|down)_exps\.weight", match[2])):
            return f"model.layers.{match[1]}.{self.moe}.experts.{{}}.{self.projections[_SIDES.index(stack[1])]}.weight"
        return (name := _renamed(match[2], self._ours)) and f"model.layers.{match[1]}.{name}"


def _renamed(tensor: str, names: dict[str, str]) -> str | None:
    module, _, leaf = tensor.rpartition(".")
    return names.get(tensor) or (f"{names[module]}.{leaf}" if module in names and leaf in ("weight", "bias") else None)


_KNOWN = (
    Family("llama", "llama", pairs_rotary=True),
    Family("mistral", "llama", pairs_rotary=True, windows_every_layer=True),
    Family(
        "mixtral",
        "llama",
        moe="block_sparse_moe",
        projections=("w1", "w3", "w2"),
        pairs_rotary=True,
        windows_every_layer=True,
    ),
    Family("qwen2", "qwen2"),
    Family("qwen2_moe", "qwen2moe", _QWEN_SHARED, "mlp"),
    Family("qwen3", "qwen3"),
    Family("qwen3_moe", "qwen3moe", moe="mlp", windows_every_layer=True),
    Family("qwen3_5_text", "qwen35", _LINEAR_ATTENTION, shifts_norms=True),
    Family("qwen3_5_moe_text", "qwen35moe", _LINEAR_ATTENTION | _QWEN_SHARED, "mlp", shifts_norms=True),
    Family("gemma3_text", "gemma3", _GEMMA, shifts_norms=True),
    Family("granite", "granite", pairs_rotary=True),
    Family("granitemoe", "granitemoe", moe="block_sparse_moe", router="router.layer", pairs_rotary=True),
    Family("gpt_oss", "gpt-oss", _GPT_OSS, "mlp", "router"),
    Family("deepseek_v3", "deepseek2", _DEEPSEEK, "mlp"),
)
FAMILIES = {one.model_type: one for one in _KNOWN}
FAMILIES |= {name: FAMILIES[f"{name}_text"] for name in ("qwen3_5", "qwen3_5_moe", "gemma3")}


def family_of(config: Json) -> Family | None:
    return FAMILIES.get(family(config))


def family_in(architecture: object, has_experts: bool) -> Family | None:
    return next((one for one in _KNOWN if one.architecture == architecture and bool(one.moe) == has_experts), None)


def is_stack(tensor: str) -> bool:
    return tensor.endswith("_exps.weight")
