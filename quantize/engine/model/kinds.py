"""How the engine finds a model's layers, experts and caches. `ModelKind` does so for most families."""

import copy
import inspect
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from quantize.families.family import Family

_STACKS = ("gate_up_proj", "up_proj", "down_proj")
_CACHE_ARGUMENTS = ("cache", "past_key_values", "layer_past", "past_key_value")


@dataclass(frozen=True)
class Routing:
    """A routing describes one call to a block of experts. A *pick* sends one row of `x` to one expert."""

    shape: torch.Size  # of the call's input and output
    x: Tensor  # [rows, in]
    positions: Tensor  # [rows], rising: where each lies in the flattened input. The output is zero elsewhere
    rows: Tensor  # [picks]
    experts: Tensor  # [picks]
    weights: Tensor  # [picks]


class ModelKind:
    routing_arguments = 2  # the experts picked, and their weights

    def layers(self, model: Any, count: int) -> list[nn.Module]:
        """Return the decoder's layers, or none if the model has no list of `count`."""
        in_decoder = set(model.get_decoder().modules())
        fitting = [layers for layers in layer_lists(model).values() if len(layers) == count]
        return list(max(fitting, key=in_decoder.__contains__, default=()))

    def ends(self, model: Any) -> tuple[Any, Any]:
        """Return the embedding table and the head. Some wrappers leave them to the language model within."""
        whole = model if model.get_output_embeddings() is not None else getattr(model, "language_model", model)
        return whole.get_input_embeddings(), whole.get_output_embeddings()

    def expert_stacks(self, module: nn.Module) -> list[str]:
        """Name the module's own stacked weights, if it is a block of experts that can be run one by one."""
        names = [name for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3]
        if len(names) != 2 or not set(names) < set(_STACKS):
            return []
        is_routed = len(inspect.signature(module.forward).parameters) > self.routing_arguments
        return names if is_routed and (hasattr(module, "_apply_gate") or hasattr(module, "act_fn")) else []

    def expert_shape(self, module: Any) -> tuple[int, int, int]:
        """Return the number of experts, the model's width and an expert's width."""
        count, hidden, width = module.down_proj.shape
        is_transposed = getattr(module, "is_transposed", not hasattr(module, "_apply_gate"))
        return (count, width, hidden) if is_transposed else (count, hidden, width)

    def routing(self, arguments: Sequence[Tensor], count: int) -> Routing:
        """Read the routing from the arguments of a call to a block of `count` experts."""
        inputs, experts, weights = arguments[:3]
        x, picks = inputs.flatten(0, -2), torch.arange(experts.numel(), device=inputs.device)
        positions, rows = picks[: len(x)], picks // experts.shape[-1]
        return Routing(inputs.shape, x, positions, rows, experts.flatten(), weights.flatten())

    def cache_argument(self, attention: nn.Module) -> str | None:
        parameters = inspect.signature(attention.forward).parameters
        return next((name for name in _CACHE_ARGUMENTS if name in parameters), None)

    def side_state(self, arguments: Sequence[Any]) -> dict[int, Any]:
        """Copy, by position, the arguments that a layer may write to for later ones, as Gemma 4's do to share keys."""
        containers = {i: copy.copy(arg) for i, arg in enumerate(arguments) if isinstance(arg, MutableMapping | list)}
        caches = {i: copy.deepcopy(arg) for i, arg in enumerate(arguments) if hasattr(arg, "get_seq_length")}
        return containers | caches

    def restore_side_state(self, arguments: Sequence[Any], state: Mapping[int, Any]) -> None:
        for position, written in state.items():
            if isinstance(original := arguments[position], list):
                original[:] = written
            elif isinstance(original, MutableMapping):
                original.clear()
                original.update(written)
            else:
                vars(original).update(vars(written))


class CopiedTokens(ModelKind):
    routing_arguments = 0

    def routing(self, arguments: Sequence[Tensor], count: int) -> Routing:
        """Llama 4 gives every expert a scaled copy of every token, which is zero where the token is not routed."""
        (inputs,) = arguments
        positions = inputs.any(dim=-1).nonzero()[:, 0]
        rows = torch.arange(len(positions), device=inputs.device)
        experts = positions // (len(inputs) // count)
        return Routing(inputs.shape, inputs[positions], positions, rows, experts, inputs.new_ones(len(rows)))


def kind_of(family: Family) -> ModelKind:
    return CopiedTokens() if family.copies_tokens else ModelKind()


def layer_lists(module: nn.Module, prefix: str = "") -> dict[str, nn.ModuleList]:
    """Return the outermost lists of modules, such as the decoder's layers and a vision tower's blocks."""
    lists = {}
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            lists[prefix + name] = child
        else:
            lists |= layer_lists(child, f"{prefix}{name}.")
    return lists


def reads_in_out(module: nn.Module) -> bool:
    """Tell whether a module keeps its weight as `[in, out]`, as GPT-2's layers do."""
    return type(module).__name__ == "Conv1D"
