"""Mistakes in a ModelOpt-format checkpoint that an engine would load without an error."""

from collections import defaultdict
from collections.abc import Iterator

from quantize.errors import some
from quantize.formats.description import NONE, fault_at
from quantize.formats.exclusions import Modules
from quantize.formats.modelopt import configs
from quantize.formats.modelopt.configs import MIXED, Declared
from quantize.formats.reading import unequal_tensor_scales
from quantize.serving import common, vllm
from quantize.serving.assignment import is_passed_over, layer_of
from quantize.source.matrices import Matrix, family, model_family
from quantize.source.weights import Weights

_LINEAR = ("attention", "linear_attention", "mlp", "routed_expert", "shared_expert", "projector", "lm_head")


def mistakes(weights: Weights) -> Iterator[str]:
    """Yield each mistake. A missing tensor is not among them, since the reader reports that."""
    places = configs.declarations(weights.files, weights.config)
    file, declared = next(iter(places.items()))
    yield from _disagreements(places)
    yield from _unlisted(weights, declared)
    yield from _wide_exclusions(weights, declared)
    yield from _entries(weights, declared)
    yield from _kv_cache(weights, file, declared)
    names = ", ".join(model_family(weights.config).expert_names)
    yield from fault_at(common.misnamed_experts(weights), f"engines skip an expert's matrices unless they are {names}")
    yield from unequal_tensor_scales(weights, "weight_scale_2")


def _disagreements(places: dict[str, Declared]) -> Iterator[str]:
    """Yield where the two configs differ. vLLM reads config.json first, and TensorRT-LLM the other file."""
    if len(places) < 2:
        return
    first, second = places.values()
    differing = {
        "quant_algo": first.quant_algo != second.quant_algo,
        "quantized_layers": bool(first.layers and second.layers) and _algorithms(first) != _algorithms(second),
        "the excluded modules": set(first.excluded) != set(second.excluded),
        "the KV cache": first.kv_cache != second.kv_cache,
    }
    if keys := [key for key, differs in differing.items() if differs]:
        yield f"config.json and {configs.FILE} disagree about {', '.join(keys)}, and engines differ in which they read"


def _algorithms(declared: Declared) -> dict[str, object]:
    return {name: entry.quant_algo for name, entry in declared.layers.items()}


def _unlisted(weights: Weights, declared: Declared) -> Iterator[str]:
    """Yield the unquantized matrices that vLLM would cast to a quantized layer's dtype, leaving its scales unfilled."""
    plain = [matrix for matrix in weights.matrices.values() if _is_plain_linear(matrix, weights)]
    modules = Modules(plain)
    covered = {name for entry in declared.excluded for name in modules.in_vllm(entry)}
    covered |= {entry.partition(".experts.")[0] + ".experts" for entry in declared.excluded if ".experts." in entry}
    exact = set(declared.excluded)
    quantized = {layer_of(weights.matrices[name]) for name in weights.packed}
    # An unlisted block of experts takes the algorithm of any entry beside it.
    parents = {name[:end] for name in declared.layers for end, sign in enumerate(name) if sign == "."}
    by_reason = defaultdict(list)
    for matrix in plain:
        layer = layer_of(matrix)
        # Only an exact name excludes the layer that its matrix is fused into. A divided layer is the engines' to judge.
        if layer in covered or matrix.name in (covered if layer in quantized else exact):
            continue
        if algorithm := declared.entry_of(matrix.name).quant_algo:
            by_reason[f"the config gives it {algorithm}"].append(matrix)
        elif layer in quantized:
            by_reason["it takes the algorithm of the matrices that it is fused with"].append(matrix)
        elif matrix.expert and layer.rpartition(".")[0] in parents:
            by_reason["it takes the algorithm of the shared expert beside it"].append(matrix)
    for why, matrices in by_reason.items():
        listed = dict.fromkeys(matrix.expert.block if matrix.expert else matrix.name for matrix in matrices)
        yield from fault_at(listed, f"not quantized, yet {why}. List it under ignore and exclude_modules")


def _is_plain_linear(matrix: Matrix, weights: Weights) -> bool:
    """Say whether the matrix is unquantized, and in a layer that vLLM hands its quantization config."""
    if matrix.name in weights.packed or matrix.tied or is_passed_over(matrix.name):
        return False
    if matrix.part == "vision" and not vllm.is_checked(family(weights.config)):
        return False
    if matrix.role == "router":
        return bool(model_family(weights.config).vllm.quantizes_router)
    return matrix.role in _LINEAR


def _wide_exclusions(weights: Weights, declared: Declared) -> Iterator[str]:
    packed = Modules(weights.matrices[name] for name in weights.packed)
    covered = {entry: names for entry in declared.excluded if (names := list(packed.in_any_engine(entry)))}
    hit = dict.fromkeys(name for names in covered.values() for name in names)
    entries = some(map(repr, covered), 3)
    yield from fault_at(hit, f"quantized, yet an engine reads the exclusion {entries} as covering it")


def _entries(weights: Weights, declared: Declared) -> Iterator[str]:
    known = {name.rpartition(".")[0] for name in weights.tensors}
    known |= {name for matrix in weights.matrices.values() for name in (matrix.name, layer_of(matrix))}
    unknown = (name for name in declared.layers if name not in known)
    strays = [name for name in unknown if not any(module.startswith(f"{name}.") for module in known)]
    yield from fault_at(strays, "listed in quantized_layers, but the checkpoint has no such module")
    encodings = {name: module.scale_encoding for name, module in weights.packed.items() if module.scale_encoding}
    untold = (name for name, used in encodings.items() if declared.entry_of(name).weight_scale_encoding != used)
    yield from fault_at(untold, "its block scales are packed, but the config gives it no such weight_scale_encoding")


def _kv_cache(weights: Weights, file: str, declared: Declared) -> Iterator[str]:
    scales = [name for name in weights.stored if name.endswith((".k_scale", ".v_scale"))]
    if declared.kv_cache == NONE:
        yield from fault_at(scales, "a KV scale, but the config declares no quantized KV cache")
        return
    is_flat = file != configs.FILE or configs.is_flat(weights.files)
    if scales and is_flat and declared.quant_algo == MIXED and not declared.kv_cache_scheme:
        yield f"{file} has kv_cache_quant_algo where a flat config needs kv_cache_scheme, so vLLM drops the KV scales"
