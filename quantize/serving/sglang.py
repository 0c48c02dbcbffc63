"""What SGLang 1.0.1 loads, as read in its source. None of it was run."""

from quantize.serving import common
from quantize.serving.assignment import Assignment, Findings, no, unknown

_FUSED_ONLY_IN_VLLM = (".in_proj_qkvbfg_a", ".qkvb_proj", ".qkg_proj", ".qkv_indexer_proj")  # as far as is known
_ROLES = ("attention", "linear_attention", "mlp", "routed_expert", "shared_expert")


def findings(assignment: Assignment) -> Findings:
    loader, layers = assignment.family.sglang, assignment.layers
    if loader is None:
        yield from unknown(f"its loader for {assignment.model_type} was not checked")
    elif assignment.kv_cache and not loader.finds_kv_scales:
        yield from unknown(f"its loader for {assignment.model_type} may not find KV scales")
    yield from common.one_scheme_a_layer(layer for layer in layers if not layer.name.endswith(_FUSED_ONLY_IN_VLLM))
    yield from common.expert_names(assignment)
    yield from common.mtp(assignment)
    unchecked = (layer.name for layer in layers if layer.first.part == "vision" or layer.first.role not in _ROLES)
    yield from unknown("it was not checked whether it quantizes {}", unchecked)
    if assignment.kv_cache and assignment.kv_format == "nvfp4":
        yield from no("it reads the scales of an NVFP4 cache as six times smaller than ModelOpt writes them")
    if assignment.export != "fp8":
        yield from _modelopt(assignment) if assignment.export == "modelopt" else _compressed_tensors(assignment)
    yield from common.scheme_caveats(assignment, "sglang")


def _modelopt(assignment: Assignment) -> Findings:
    if assignment.encoded:
        yield from no(common.NO_PACKED_SCALES)
    if assignment.is_mixed:
        yield from _mixed(assignment)
    elif assignment.having("fp8_block"):
        yield from no("it has no loader for a checkpoint that is all block FP8 in ModelOpt's format")
    elif assignment.having("mxfp8"):
        if (loader := assignment.family.sglang) and loader.renames_mxfp8_scales:
            name = assignment.model_type
            yield from unknown(f"it renames MXFP8 scales for its kernels, and its {name} loader renames them back")
        if common.is_float16(assignment):
            yield from unknown("MXFP8 was not checked in float16")


def _mixed(assignment: Assignment) -> Findings:
    loader = assignment.family.sglang
    if not any(layer.scheme.weights.name == "nvfp4" for layer in assignment.layers):
        yield from no("it takes a MIXED_PRECISION checkpoint with no NVFP4 layer for another format, w4afp8")
    if loader and not loader.finds_fused_names:
        fused = (layer.name for layer in assignment.layers if layer.is_fused)
        yield from no(f"in a MIXED_PRECISION {assignment.model_type} it finds no algorithm for the fused {{}}", fused)
    # Only a few families' own loaders rename these scales.
    judge = no if loader else unknown
    in_blocks = assignment.having("fp8_block")
    yield from judge(
        "in a MIXED_PRECISION checkpoint it looks for a weight_scale_inv in {}",
        (
            layer.name
            for layer in assignment.layers
            if layer.scheme.name == "mxfp8" or (layer.scheme.name, layer.kind) == ("fp8_block", "dense")
        ),
    )
    yield from unknown("block-FP8 experts were not checked: {}", (layer.name for layer in in_blocks))


def _compressed_tensors(assignment: Assignment) -> Findings:
    odd_bits = (layer.name for layer in assignment.having("int") if layer.scheme.bits not in (4, 8))
    yield from no("it takes integers of only 4 and 8 bits, unlike those of {}", odd_bits)
    is_plain = len({layer.scheme for layer in assignment.layers}) == 1 and not assignment.kv_cache
    if not (is_plain and (loader := assignment.family.sglang) and loader.takes_compressed_tensors):
        yield from unknown("compressed-tensors was checked only for dense models in one scheme, with no KV scales")
    odd_groups = (layer.name for layer in assignment.having("int") if layer.scheme.block not in common.MARLIN_GROUPS)
    yield from unknown("integer groups other than 32, 64 and 128 were not checked: {}", odd_groups)
