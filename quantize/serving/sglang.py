"""What SGLang 1.0.1 loads, as read in its source. None of it was run."""

from quantize.serving import common
from quantize.serving.assignment import Assignment
from quantize.serving.findings import Findings, no, note, unknown

# By model_type.
_DENSE = ("llama", "qwen2", "qwen3")
_READ = (*_DENSE, "granitemoe", "mixtral", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_moe")
_NO_FUSED_NAMES = ("llama", "mixtral", "qwen3")  # their classes have no packed_modules_mapping
_NO_KV_NAMES = ("granitemoe", "mixtral", "qwen2")  # their loaders do not call maybe_remap_kv_scale_name
_FUSED_ONLY_IN_VLLM = (".in_proj_qkvbfg_a", ".qkvb_proj", ".qkg_proj", ".qkv_indexer_proj")  # as far as is known
_ROLES = ("attention", "linear_attention", "mlp", "routed_expert", "shared_expert")


def findings(assignment: Assignment) -> Findings:
    family, layers = assignment.model_type, assignment.layers
    if family not in _READ:
        yield from unknown(f"its loader for {family} was not checked")
    if assignment.kv_cache and family in _NO_KV_NAMES:
        yield from unknown(f"its loader for {family} may not find KV scales")
    yield from common.one_scheme_a_layer(layer for layer in layers if not layer.name.endswith(_FUSED_ONLY_IN_VLLM))
    yield from common.expert_names(assignment)
    yield from common.mtp(assignment)
    yield from unknown(
        "it was not checked whether it quantizes {}",
        (layer.name for layer in layers if layer.first.part == "vision" or layer.first.role not in _ROLES),
    )
    if assignment.kv_cache and assignment.kv_format == "nvfp4":
        yield from no("it reads the scales of an NVFP4 cache as six times smaller than ModelOpt writes them")
    if assignment.export != "fp8":
        yield from _modelopt(assignment) if assignment.export == "modelopt" else _compressed_tensors(assignment)


def _named(assignment: Assignment, scheme: str, experts: bool) -> list[str]:
    return [layer.name for layer in assignment.having(scheme) if bool(layer.first.expert) == experts]


def _modelopt(assignment: Assignment) -> Findings:
    if assignment.encoded:
        yield from no(common.NO_PACKED_SCALES)
    if assignment.is_mixed:
        yield from _mixed(assignment)
    elif any(assignment.having("fp8_block")):
        yield from no("it has no loader for a checkpoint that is all block FP8 in ModelOpt's format")
    elif any(assignment.having("mxfp8")):
        if assignment.model_type == "llama":
            yield from unknown("it renames MXFP8 scales for its kernels, and its llama loader renames them back")
        if common.is_float16(assignment):
            yield from unknown("MXFP8 was not checked in float16")


def _mixed(assignment: Assignment) -> Findings:
    if not any(assignment.having("nvfp4", "nvfp4_w4a16")):
        yield from no("it takes a MIXED_PRECISION checkpoint with no NVFP4 layer for another format, w4afp8")
    if assignment.model_type in _NO_FUSED_NAMES:
        yield from no(
            f"in a MIXED_PRECISION {assignment.model_type} it finds no algorithm for the fused {{}}",
            (layer.name for layer in assignment.layers if layer.is_fused),
        )
    # Only a few families' own loaders rename these scales.
    judge = no if assignment.model_type in _READ else unknown
    tiled = assignment.having("mxfp8", "fp8_block")
    yield from judge(
        "in a MIXED_PRECISION checkpoint it looks for a weight_scale_inv in {}",
        (layer.name for layer in tiled if layer.scheme.name == "mxfp8" or not layer.first.expert),
    )
    yield from unknown("block-FP8 experts were not checked: {}", (one.name for one in assignment.having("fp8_block")))


def _compressed_tensors(assignment: Assignment) -> Findings:
    yield from no(
        "it takes integers of only 4 and 8 bits, unlike those of {}",
        (layer.name for layer in assignment.having("int") if layer.scheme.bits not in (4, 8)),
    )
    yield from no("it takes int8 only outside experts, unlike {}", _named(assignment, "int8", experts=True))
    yield from no("it takes w4a8 only in experts, unlike {}", _named(assignment, "w4a8", experts=False))
    if any(assignment.having("mxfp4_w4a4")):
        yield from note("it serves the weights of mxfp4_w4a4, and leaves the inputs exact")
    is_plain = len({layer.scheme for layer in assignment.layers}) == 1 and not assignment.kv_cache
    if assignment.model_type not in _DENSE or not is_plain:
        yield from unknown("compressed-tensors was checked only for dense models in one scheme, with no KV scales")
    yield from unknown(
        "integer groups other than 32, 64 and 128 were not checked: {}",
        (layer.name for layer in assignment.having("int") if layer.scheme.block not in common.MARLIN_GROUPS),
    )
