"""What stock SINQ's loader can take.

It builds the transformers model, fills each module from the tensors of exactly its name, and swaps any module that
has a `W_q` for a linear layer of its own. So what it can load depends on the modules of the transformers beside it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from quantize.engine.compute import CPU
from quantize.engine.model.architecture import build_on_meta, make_buffers
from quantize.errors import some
from quantize.jsonfile import Json
from quantize.module_names import condense
from quantize.planning.plan import Draft
from quantize.source.matrices import model_family
from quantize.source.weights import Weights


@dataclass(frozen=True)
class Modules:
    """The model as the installed transformers builds it."""

    architecture: str
    buffers: dict[str, Tensor]  # those that no checkpoint holds, of modules that have nothing else
    filled: frozenset[str]  # modules with parameters of their own
    linear: frozenset[str]

    @staticmethod
    def of(weights: Weights) -> "Modules":
        model = build_on_meta(weights)
        make_buffers(model, CPU.device)
        filled = frozenset(name.rpartition(".")[0] for name in model.state_dict())
        unsaved = model.named_non_persistent_buffers(remove_duplicate=False)
        buffers = {name: buffer for name, buffer in unsaved if name.rpartition(".")[0] not in filled}
        linear = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
        return Modules(type(model).__name__, buffers, filled, frozenset(linear))


def for_both_releases(config: Json) -> Json:
    """Add transformers 4's names for the keys that 5 has renamed. Without them, 4 silently takes its defaults."""
    if not (family := model_family(config)).loads_in_sinq:
        return config
    rope = dict(config.get("rope_parameters") or {})
    earlier = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope.get("rope_type", "default") != "default":
        earlier["rope_scaling"] = rope
    earlier |= {name: config[key] for key, name in family.earlier_keys.items() if key in config}
    return config | {key: value for key, value in earlier.items() if config.get(key) is None}


def problems(draft: Draft, modules: Modules) -> Iterator[str]:
    chosen = [draft.source.matrices[name] for name in draft.choices]
    has_linear_routers = model_family(draft.source.config).loads_in_sinq
    refused = {
        "it has no quantized embedding table": [m for m in chosen if m.role == "embedding"],
        "it quantizes only linear layers, and these experts are stored fused": [m for m in chosen if m.stacked],
        "it would swap these routers, which are no plain linear layers, for ones that are": [
            m for m in chosen if m.role == "router" and m.name not in modules.linear and not has_linear_routers
        ],
    }
    for reason, matrices in refused.items():
        if matrices:
            rules = sorted({draft.choices[matrix.name].rule for matrix in matrices})
            yield (
                f"stock SINQ could not load {some(condense(matrix.name for matrix in matrices))}: {reason}. "
                f"Take the role {matrices[0].role} out of the rule {some(map(repr, rules))}, or choose another export. "
                f"If the rule takes nothing else, recipe.rules.{rules[0]}=null removes it."
            )
    for head in (m for m in draft.source.matrices.values() if m.tied and m.name not in draft.choices):
        if head.tensor != "model.embed_tokens.weight":
            yield (
                f"stock SINQ ties lm_head only to model.embed_tokens, and here the table is {head.tensor}. Quantize "
                "the head too, with 'recipe.rules.head={roles:[lm_head],scheme:int,bits:8,group_size:64}'."
            )


def warnings(draft: Draft, modules: Modules) -> Iterator[str]:
    source = draft.source
    tied = [m for m in source.matrices.values() if m.tied and m.name not in draft.choices]
    stored = {name.rpartition(".")[0] for name in source.tensors} | {matrix.name for matrix in tied}
    unfilled = sorted(modules.filled - stored)
    swapped = any(name in modules.filled and name not in modules.linear for name in draft.choices)
    if not model_family(source.config).loads_in_sinq:
        gaps = f" On transformers 5 it will find no weights for {some(condense(unfilled), 2)}." if unfilled else ""
        yield (
            f"Stock SINQ has not been tried with model_type {source.config.get('model_type')}. "
            f"Compare its output with quantize.load's.{gaps}"
        )
    elif unfilled or swapped:
        yield "Stock SINQ loads this with transformers 4.57, but not with 5, whose experts and routers differ."
