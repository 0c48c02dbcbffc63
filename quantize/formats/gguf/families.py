"""Translates between a family's tensor names on the hub and in llama.cpp."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property

from quantize import families
from quantize.families.family import LlamaCpp
from quantize.jsonfile import Json
from quantize.source.matrices import family, layer_count, model_family, text_config
from quantize.source.naming import in_decoder

EMBEDDINGS, HEAD, RANKING_HEAD = "token_embd.weight", "output.weight", "cls.output.weight"
LOOKUP_TABLE = "per_layer_token_embd.weight"
MODEL_TYPE = "quantize.model_type"  # the key in which a file names its family, where nothing else would tell
_SIDES = ("gate", "up", "down")
_ENDS = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output", "score": "cls.output"}
_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{side}_proj": f"attn_{side}" for side in "qkv"},
    **{f"self_attn.{side}_norm": f"attn_{side}_norm" for side in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{side}_proj": f"ffn_{side}" for side in _SIDES},
}
# transformers saves Kimi K2.5's layers as blocks.
_IN_LAYER = re.compile(r"(?:model\.|backbone\.)?(?:layers|blocks)\.(\d+)\.(.+)")
_IN_BLOCK = re.compile(r"blk\.(\d{1,4})\.(.+)")
_NGRAMS = re.compile(r"ple\.ple_embedding\.ngram_embedding(\.shard_\d+)?\.weight")


@dataclass(frozen=True)
class GgufFamily:
    """A family that llama.cpp is known to run as transformers does."""

    model_type: str  # the decoder's
    graph: LlamaCpp
    expert_names: tuple[str, str, str]  # on the hub
    layers: int = 0  # of one model's decoder, which an MTP layer is numbered after

    @property
    def architecture(self) -> str:
        return self.graph.architecture

    @property
    def has_drafter(self) -> bool:
        """Tell whether its MTP layer is in a file of its own."""
        return bool(self.graph.mtp and self.graph.mtp.is_apart)

    def without_mtp(self) -> "GgufFamily":
        return replace(self, graph=replace(self.graph, mtp=None))

    def to_gguf(self, tensor: str) -> str | None:
        """Return llama.cpp's name for a tensor, if it has one. An expert's matrix gets the name of its stack."""
        tensor = _unwrapped(tensor)
        if self.graph.mtp and self.is_in_mtp(tensor):
            name = _renamed(tensor, self._mtp_names) or self._in_layer(_after(self._mtp_layers, tensor))
            return name and f"blk.{self.layers}.{name}"
        if not (match := _IN_LAYER.fullmatch(tensor)):
            return _renamed(tensor, self._ends)
        if self.layers and int(match[1]) >= self.layers:
            return None
        if name := self._in_layer(match[2]):
            return f"blk.{match[1]}.{name}"
        return LOOKUP_TABLE if _NGRAMS.fullmatch(match[2]) else None

    def to_hub(self, tensor: str) -> str | None:
        """Return the hub's name for a tensor, if it has one. That of a stack has `{}` for the expert's number."""
        if not (match := _IN_BLOCK.fullmatch(tensor)):
            return _renamed(tensor, _inverse(self._ends))
        layer = f"{self.graph.layers}.{match[1]}."
        if self.graph.mtp and int(match[1]) == self.layers:
            if name := _renamed(match[2], _inverse(self._mtp_names)):
                return name
            layer = self._mtp_layers[-1 if match[2].startswith(("ffn_", "exp_")) else 0]
        if self.graph.moe is not None and (stack := re.fullmatch(r"ffn_(gate|up|down)_exps\.weight", match[2])):
            return f"{layer}{self._in_moe('experts')}.{{}}.{self.expert_names[_SIDES.index(stack[1])]}.weight"
        name = _renamed(match[2], self._hub_names)
        return name and layer + name

    def is_in_mtp(self, tensor: str) -> bool:
        """Say whether a tensor on the hub belongs to the MTP layer that llama.cpp takes, which is the first."""
        tensor = _unwrapped(tensor)
        is_within = tensor.startswith(self._mtp_layers) or tensor.rpartition(".")[0] in self._mtp_names
        return is_within and not self.is_mtp_copy(tensor)

    def is_mtp_copy(self, tensor: str) -> bool:
        return bool(self.graph.mtp and tensor.rpartition(".")[0] in self.graph.mtp.copies)

    def drafts_with(self, tensors: Iterable[str]) -> bool:
        """Tell whether tensors on the hub hold an MTP layer. Other kinds of drafter may have its place, as DSpark."""
        names = (self.to_gguf(tensor) or "" for tensor in tensors if self.is_in_mtp(tensor))
        return bool(self.layers) and any(module_of(name) in ("nextn.eh_proj", "nextn.e_proj") for name in names)

    def pieces(self, tensor: str) -> tuple[str, ...]:
        """Name the tensors that hold the rows of one that `to_gguf` has named. As a rule that is the tensor itself."""
        module = module_of(tensor)
        return tuple(tensor.replace(module, piece) for piece in self.graph.split_rows.get(module, (module,)))

    def whole_of(self, tensor: str) -> str:
        """Name the tensor that this is one of the `pieces` of."""
        module = module_of(tensor)
        wholes = (whole for whole, pieces in self.graph.split_rows.items() if module in pieces)
        return tensor.replace(module, next(wholes, module))

    def _in_layer(self, name: str) -> str | None:
        if self.graph.moe is not None and (expert := self._expert.fullmatch(name)):
            return f"ffn_{_SIDES[self.expert_names.index(expert[1])]}_exps.weight"
        return _renamed(name, self._gguf_names)

    def _in_moe(self, name: str) -> str:
        return f"{self.graph.moe}.{name}".lstrip(".")

    @cached_property
    def _expert(self) -> re.Pattern[str]:
        return re.compile(rf"{self._in_moe('experts')}\.\d+\.({'|'.join(self.expert_names)})\.weight")

    @cached_property
    def _gguf_names(self) -> dict[str, str]:
        router = {} if self.graph.moe is None else {self._in_moe(self.graph.router): "ffn_gate_inp"}
        return {**_LAYER, **self.graph.names, **router}

    @cached_property
    def _hub_names(self) -> dict[str, str]:
        return _inverse(self._gguf_names)

    @cached_property
    def _ends(self) -> dict[str, str]:
        return {**_ENDS, **self.graph.ends}

    @cached_property
    def _mtp_names(self) -> dict[str, str]:
        names = self.graph.mtp.names if self.graph.mtp else {}
        return {ours.format(self.layers): theirs for ours, theirs in names.items()}

    @cached_property
    def _mtp_layers(self) -> tuple[str, ...]:
        layers = (self.graph.mtp.layer, self.graph.mtp.mlp_layer) if self.graph.mtp else ()
        return tuple(f"{layer.format(self.layers)}." for layer in layers if layer)


def _unwrapped(tensor: str) -> str:
    return in_decoder(tensor) if "_model." in tensor else tensor


def _after(prefixes: tuple[str, ...], name: str) -> str:
    return next((name.removeprefix(prefix) for prefix in prefixes if name.startswith(prefix)), "")


def _inverse(names: Mapping[str, str]) -> dict[str, str]:
    return {new: old for old, new in names.items()}


def _renamed(tensor: str, names: Mapping[str, str]) -> str | None:
    module, _, leaf = tensor.rpartition(".")
    return names.get(tensor) or (f"{names[module]}.{leaf}" if module in names and leaf in ("weight", "bias") else None)


def module_of(tensor: str) -> str:
    """Return a GGUF tensor's name without its block and its ending, such as `attn_q` or `shortconv.conv`."""
    name = tensor.split(".", 2)[-1] if tensor.startswith("blk.") else tensor
    return name.removesuffix(".weight").removesuffix(".bias")


def is_stack(tensor: str) -> bool:
    return tensor.endswith("_exps.weight")


FAMILIES = {
    name: GgufFamily(record.model_type, record.llama_cpp, record.llama_cpp.expert_names or record.expert_names)
    for name, record in families.FAMILIES.items()
    if record.llama_cpp and not name.endswith("*")
}
VARIANTS = [
    replace(known, graph=graph)
    for name, known in FAMILIES.items()
    if name == known.model_type
    for graph in (known.graph, *(variant for _, variant in known.graph.variants))
]
GRAPHS = {known.architecture: known.graph for known in reversed(VARIANTS)}  # of each architecture's first family


def family_of(config: Json) -> GgufFamily | None:
    """Return the family of the model that has this config.json, if llama.cpp runs it."""
    decoder = text_config(config)
    if not (known := FAMILIES.get(family(decoder if model_family(config).holds_plain_decoder else config))):
        return None
    variant = next((index for index, (holds, _) in enumerate(known.graph.variants) if holds(decoder)), None)
    kinds = decoder.get("layers_block_type") or decoder.get("hybrid_override_pattern")  # Nemotron-H's only count
    return _of_model(known.model_type, variant, len(kinds) if isinstance(kinds, list | str) else layer_count(config))


@cache
def _of_model(model_type: str, variant: int | None, layers: int | None) -> GgufFamily:
    known = FAMILIES[model_type]
    return replace(
        known, graph=known.graph if variant is None else known.graph.variants[variant][1], layers=layers or 0
    )


def family_in(metadata: Json, tensors: Collection[str], layers: int) -> GgufFamily | None:
    """Return the family of a file: the first of its architecture that knows the most of its tensors and keys."""
    architecture = metadata.get("general.architecture")

    def fit(known: GgufFamily) -> tuple[bool, bool, int, int]:
        named = sum(bool(known.to_hub(known.whole_of(name))) for name in tensors)
        keys = 0 if known.graph.names_itself else sum(f"{architecture}.{key}" in metadata for key in known.graph.keys)
        has_its_experts = (known.graph.moe is not None) == any(map(is_stack, tensors))
        return metadata.get(MODEL_TYPE) == known.model_type, has_its_experts, named, keys

    alike = (replace(known, layers=layers) for known in VARIANTS if known.architecture == architecture)
    return max(alike, key=fit, default=None)
