"""The base of the formats whose weights are in the shared layouts, and whose configs add the schemes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from calibrators import Quantized
from calibrators.formats import Scheme
from quantize.errors import QuantizeError
from quantize.formats.base import Checkpoint, Format
from quantize.formats.layouts.decoding import LaidOut, decoded_source, find_quantized
from quantize.formats.layouts.foreign import ForeignWeights, decodable
from quantize.formats.reading import ModuleTensors, naming_faults
from quantize.jsonfile import Json
from quantize.source.files import Files
from quantize.source.matrices import Matrix
from quantize.source.tensors import Lazy, Stored, dtype_name
from quantize.source.weights import Packed, Weights


class SharedLayoutFormat(Format):
    def read_source(self, files: Files, config: Json) -> Weights:
        """Decode the weights alone. A source need not have activations or a cache that we can score."""
        return decoded_source(files, config)


def module_weight(module: ModuleTensors, what: str, int_bits: Iterable[int], tile: object) -> LaidOut:
    """Return the weight that one module's tensors hold, or raise ValueError. `what` is the scheme that was expected."""
    try:
        weight = find_quantized({f".{leaf}": tensor for leaf, tensor in module.items()}, [*int_bits], [tile])[".weight"]
    except (QuantizeError, KeyError):
        weight = None
    if weight is None or len(weight.shape) != 2:
        tensors = (f"{leaf} is {dtype_name(t.dtype)} {list(t.shape)}" for leaf, t in module.items() if "weight" in leaf)
        raise ValueError(f"its codes and scales do not fit {what}, which the config gives it: {', '.join(tensors)}")
    return weight


def packed_in(scheme: Scheme, module: ModuleTensors, input_scale: float | None = None) -> Packed:
    """Read a module in one of our schemes. Tensors that do not fit it raise ValueError, here or on loading."""
    weight = module_weight(module, scheme.label, [scheme.bits], (scheme.weights.tile_rows, scheme.block))
    if weight.bits != scheme.bits:
        raise ValueError(f"the config says {scheme.label}, but its weight is {weight.origin}")
    scheme.weights.check_shape(weight.shape)
    return Packed(scheme, weight.shape, partial(weight.in_scheme, scheme), input_scale)


def with_stacks_split(
    checkpoint: Checkpoint, scheme_of: Callable[[LaidOut], Scheme], tile: object = None
) -> Checkpoint:
    """Give each expert's matrices modules of their own, where the checkpoint has them in quantized stacks."""
    weights = checkpoint.weights
    unread = {name: tensor for name, tensor in weights.tensors.items() if isinstance(tensor, Stored)}
    if not (stacks := find_quantized(unread, tiles=[tile])):
        return checkpoint
    used = {part for stack in stacks.values() for part in stack.parts}
    tensors: dict[str, Lazy] = {name: tensor for name, tensor in weights.tensors.items() if name not in used}
    stacked = replace(weights, tensors=tensors | stacks)
    experts = [matrix for matrix in stacked.matrices.values() if matrix.tensor in stacks and matrix.stacked]
    for matrix in experts:
        scheme = scheme_of(stacks[matrix.tensor])
        load = partial(_load_expert, stacked, stacks, matrix, scheme)
        tensors[f"{matrix.name}.weight"] = naming_faults(matrix.name, Packed(scheme, matrix.shape, load))
    strangers = sorted(stacks.keys() - {matrix.tensor for matrix in experts})
    problems = (*checkpoint.problems, *(f"{name}: quantized, but no known stack of experts" for name in strangers))
    return replace(checkpoint, weights=replace(weights, tensors=tensors), problems=problems)


def _load_expert(weights: Weights, stacks: Mapping[str, LaidOut], matrix: Matrix, scheme: Scheme) -> Quantized:
    if isinstance(scheme.weights, ForeignWeights):
        return decodable(scheme, matrix.shape, weights.fetch(matrix))
    if (quantized := stacks[matrix.tensor].quantized(matrix)) is None:
        raise ValueError(f"its part of the stack is not whole tiles of {scheme.label}")
    return replace(quantized, scheme=scheme)
