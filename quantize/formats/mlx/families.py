"""Translates between a family's names on the hub and in mlx-lm."""

import re
from dataclasses import dataclass

from quantize import families
from quantize.families.family import Mlx
from quantize.families.table import PROJECTIONS
from quantize.jsonfile import Json

_EXPERT = re.compile(r"\.experts\.(\d+)\.(\w+)")
STACK = ".switch_mlp."
_LAYER = re.compile(r"model\.layers\.\d+\.(.+)")
_OUTSIDE_LAYERS = ("model.embed_tokens.weight", "model.norm.weight", "lm_head.weight")
_WRAPPER = "language_model."
_SHIFTED = re.compile(r"(\.(input_layernorm|post_attention_layernorm|q_norm|k_norm)|model\.norm)\.weight$")
_USUAL = r"(input|post_attention)_layernorm\.weight|self_attn\.[qkvo]_proj\.weight"


@dataclass(frozen=True)
class MlxFamily:
    """A family that mlx-lm is known to run as transformers does."""

    model_type: str  # mlx-lm's
    model: Mlx
    expert_names: tuple[str, str, str]  # on the hub

    @property
    def wrapped(self) -> bool:
        return self.model.wrapped

    def to_mlx(self, name: str) -> str:
        """Return MLX's name for a tensor or a module. An expert gets the name of its stack."""
        name = _EXPERT.sub(lambda match: f"{STACK}{PROJECTIONS.get(match[2])}_proj", name)
        if not self.wrapped:
            return name
        return _WRAPPER + name.replace("model.language_model.", "model.", 1).removeprefix(_WRAPPER)

    def from_mlx(self, name: str) -> str:
        if not self.wrapped:
            return name
        return re.sub(r"^model\.", "model.language_model.", name.removeprefix(_WRAPPER))

    def to_hub(self, module: str) -> str:
        """Return what the reader calls a module of the source."""
        stored, expert = self.to_mlx(module), _EXPERT.search(module)
        return self.expert_name(stored, int(expert[1])) if expert else self.from_mlx(stored)

    def expert_name(self, stack: str, index: int) -> str:
        """Return the hub's name for one matrix of an MLX stack."""
        block, _, projection = self.from_mlx(stack).partition(STACK)
        leaves = dict(zip(("gate_proj", "up_proj", "down_proj"), self.expert_names, strict=True))
        return f"{block}.experts.{index}.{leaves.get(projection, projection)}"

    def has_place_for(self, tensor: str) -> bool:
        """Say whether mlx-lm has a tensor of this MLX name. It rejects a checkpoint that holds any other."""
        name = tensor.removeprefix(_WRAPPER) if self.wrapped else tensor
        if match := _LAYER.fullmatch(name):
            return re.fullmatch("|".join((_USUAL, *self.model.layer)), match[1]) is not None
        return name in _OUTSIDE_LAYERS

    def is_shifted(self, tensor: str) -> bool:
        return self.wrapped and _SHIFTED.search(tensor) is not None

    def is_convolution(self, tensor: str) -> bool:
        return self.wrapped and tensor.endswith(".conv1d.weight")


FAMILIES = {
    name: MlxFamily(record.mlx.model_type or record.model_type, record.mlx, record.expert_names)
    for name, record in families.FAMILIES.items()
    if record.mlx
}


def family_of(config: Json) -> MlxFamily | None:
    return FAMILIES.get(str(config.get("model_type")))
