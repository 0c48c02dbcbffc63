"""The modules that a checkpoint leaves unquantized. Engines must be told of each, or they cast it to the format."""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from torch import nn

from quantize.engine.model.architecture import UnknownArchitectureError
from quantize.engine.model.meta_model import MetaModel
from quantize.planning.plan import Draft
from quantize.serving.assignment import layer_of
from quantize.source.heads import sentence_kinds
from quantize.source.matrices import Matrix, text_config

# In SGLang, an entry that ends in one of these excludes that module in every layer.
_LATENT = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
_EXPERT = re.compile(r"\.experts\.\d+\.")


def is_glob(entry: str) -> bool:
    return any(sign in entry for sign in "*?[")


class Modules:
    """Matrices under their own names and their layers' names, to ask which of them an exclusion would cover."""

    def __init__(self, matrices: Iterable[Matrix]) -> None:
        self._matrices = {matrix.name: matrix for matrix in matrices}
        # Engines ask about a block of experts as a whole, which keeps this list short.
        dense = (name for name, matrix in self._matrices.items() if not matrix.expert)
        self._names = list(dict.fromkeys((*dense, *map(layer_of, self._matrices.values()))))

    def in_vllm(self, entry: str) -> Iterator[str]:
        """Yield the names that vLLM excludes by `entry`, which is a substring or a glob of a whole name."""
        if entry in self._matrices:
            yield entry
        if _EXPERT.search(entry) and not is_glob(entry):
            return
        stem = entry[:-1] if entry.endswith("*") and not entry.endswith(".*") else entry
        if stem in self._text:
            yield from (name for name in self._names if stem in name)
        if is_glob(entry):
            yield from fnmatch.filter(self._names, entry)

    def in_any_engine(self, entry: str) -> Iterator[str]:
        yield from self.in_vllm(entry)
        if is_glob(entry):
            yield from fnmatch.filter(self._names, f"{entry}.*")  # TensorRT-LLM: any ancestor
            if "." not in entry:  # SGLang: any one dotted part
                yield from (name for name in self._names if fnmatch.filter(name.split("."), entry))
        if (tail := entry.rpartition(".")[2]) in _LATENT:
            yield from (name for name in self._names if name.endswith(f".{tail}"))

    @cached_property
    def _text(self) -> str:
        return "\n".join(self._names)


def unquantized(draft: Draft) -> list[str]:
    """Return the full names of the unquantized modules. A block whose experts are all unquantized is named once."""
    blocks = draft.source.expert_blocks
    untouched = {block for block, members in blocks.items() if not any(m.name in draft.choices for m in members)}
    names = (
        matrix.expert.block if matrix.expert and matrix.expert.block in untouched else name
        for name, matrix in draft.source.matrices.items()
        if name not in draft.choices and matrix.tensor != name
    )
    return list(dict.fromkeys(names))


def exclusions(draft: Draft) -> list[str]:
    """Return `unquantized`, spelled for engines that read ModelOpt's format.

    A plain name can cover more than its module: to vLLM, `mlp.gate` also means `mlp.gate_up_proj`. Such an entry is
    written `mlp.gat[e]`: no substring of anything, yet an exact match as a glob and as a regex.
    """
    matrices = draft.source.matrices
    packed = Modules(matrices[name] for name in draft.choices)
    entries = []
    for name in unquantized(draft):
        is_too_wide = any(packed.in_any_engine(name))
        entry = f"{name[:-1]}[{name[-1]}]" if is_too_wide else name
        if is_too_wide and "." not in name and any(packed.in_any_engine(entry)):
            continue  # it has no exact spelling: `output` is also a part of quantized modules' names
        entries.append(entry)
        entries += filled_from(draft, name) + _other_names(draft, name, is_too_wide)
    return list(dict.fromkeys(entries))


def filled_from(draft: Draft, name: str) -> list[str]:
    """Name what engines fill from this matrix and look for in the config, as Gemma 4's v_proj from its k_proj."""
    matrix = draft.source.matrices.get(name)
    if not (matrix and matrix.leaf == "k_proj" and matrix.group.endswith(".qkv_proj")):
        return []
    values, is_shared = f"{matrix.parent}.v_proj", text_config(draft.source.config).get("attention_k_eq_v")
    return [values] if is_shared and values not in draft.source.matrices else []


def _other_names(draft: Draft, name: str, is_bracketed: bool) -> list[str]:
    """Return what else an unquantized module must be listed as."""
    if name == "embed_out":  # GPT-NeoX's head, which transformers renames as it loads
        return ["lm_head"]
    group = draft.source.matrices[name].group if name in draft.source.matrices else name
    if is_bracketed and group.endswith(".fused_qkv_a_proj") and group not in draft.groups:
        attention = draft.source.attention_blocks.get(name.rpartition(".")[0], ())
        if any(matrix.leaf == "g_proj" and matrix.group == group for matrix in attention):
            return [group, group.replace("_a_proj", "_a_g_proj")]  # vLLM's name for Kimi K3's, on NVIDIA GPUs
        return [group, f"{group}_with_mqa"]  # engines hold a glob against the fused name: vLLM's, then SGLang's
    return []


def names_in_transformers(plan: Draft) -> dict[str, list[str]]:
    """Map the modules that transformers renames as it loads to its names, which it matches the config against."""
    try:
        meta_model = MetaModel(plan.source)
    except UnknownArchitectureError:
        return {}
    loaded_as = {
        name: [meta_model.names[m] for m in modules if isinstance(m, nn.Linear)]
        for name, modules in meta_model.modules.items()
    }
    # A source without the `model.` prefix may be loaded without a head, and its modules then have their former names.
    for name, former in plan.source.former_names.items():
        if name == f"model.{former}" and (module := name.removesuffix(".weight")) in loaded_as:
            loaded_as[module].append(former.removesuffix(".weight"))
    # So is an embedder, whatever its tensors are called.
    for name in loaded_as if "Pooling" in dict(sentence_kinds(plan.source.files)) else ():
        loaded_as[name] = list(dict.fromkeys([*loaded_as[name], name.removeprefix("model.")]))
    return {name: others for name, others in loaded_as.items() if others != [name]}
