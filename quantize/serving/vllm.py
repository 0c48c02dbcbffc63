"""What vLLM 0.35.0 serves. `make test-engines` holds these rules to the engine itself."""

from calibrators.formats.integer import AsymmetricInt
from quantize.families import family_named
from quantize.families.table import fused_rows
from quantize.serving import common
from quantize.serving.assignment import Assignment, Findings, Layer, is_passed_over, no, note, unknown
from quantize.serving.attention import kinds_in
from quantize.serving.backends import cache_gaps, model_gaps
from quantize.serving.routing import missing_routing_keys, routing_keys
from quantize.serving.schemes import SUPPORT, row_of
from quantize.source.matrices import decoder_family, text_config

_TILE = 128


def findings(assignment: Assignment) -> Findings:
    yield from _architecture(assignment)
    yield from _routing(assignment)
    yield from common.one_scheme_a_layer(layer for layer in assignment.layers if not _is_split(assignment, layer))
    yield from common.expert_names(assignment)
    yield from _roles(assignment)
    yield from _parts(assignment)
    yield from _latent_attention(assignment)
    yield from common.scheme_caveats(assignment, "vllm")
    yield from _attention_by_gpu(assignment)
    yield from _block_fp8(assignment)
    yield from _nvfp4_cache(assignment)
    yield from _modelopt(assignment) if assignment.export == "modelopt" else _integers(assignment)
    yield from _multiples(assignment)


def is_checked(model_type: str) -> bool:
    """Say whether vLLM's loader was seen to fill the exports of this model_type rightly."""
    family = family_named(model_type)
    return family.vllm.loads == "yes" or (family.vllm.loads == "text only" and model_type == family.model_type)


def _architecture(assignment: Assignment) -> Findings:
    name, family = assignment.model_type, assignment.family
    if family.vllm.loads == "no":  # and its fallback on transformers refuses the family
        yield from no(f"it has no model for {name}")
    elif not is_checked(name):
        yield from unknown(f"its loader for {name} was not checked")

    def is_packed(layer: Layer) -> bool:
        return assignment.export == "compressed_tensors" and (layer.scheme.bits != 8 or layer.scheme.name == "int")

    # It transposes whatever ends in `.weight`, which spares compressed-tensors' `weight_packed`.
    if family.stores_in_out:
        yield from no(
            "it transposes the quantized Conv1D weights of {}, which only compressed_tensors' packed schemes escape",
            (layer.name for layer in assignment.layers if layer.first.transposed and not is_packed(layer)),
        )
    if family.vllm.needs_stacked_experts:
        experts = (layer.name for layer in assignment.layers if layer.first.expert)
        yield from no(f"it takes {name} experts only as stacks, and {{}} would be one matrix for each expert", experts)


def _routing(assignment: Assignment) -> Findings:
    weights = assignment.weights
    config = text_config(weights.config) | ({} if weights.packed else missing_routing_keys(weights))
    for key, value in routing_keys(weights).items():
        if config.get(key) != value:
            yield from no(f"it picks other experts than the scores do unless config.json has {key}: {value}")


def _is_split(assignment: Assignment, layer: Layer) -> bool:
    """Say whether this is Bailing's fused layer with only b_proj left out of block FP8, which vLLM then runs apart."""
    unquantized = [matrix.leaf for matrix in layer.members if matrix.name not in assignment.schemes]
    return assignment.export == "fp8" and layer.name.endswith(".qkvb_proj") and unquantized == ["b_proj"]


def _attention_by_gpu(assignment: Assignment) -> Findings:
    weights, kv_format = assignment.weights, assignment.kv_format if assignment.kv_cache else "none"
    for gap in (*model_gaps(weights), *cache_gaps(weights, kv_format)):
        yield from note(gap.reason)
    if kv_format != "none":
        return
    if "compressed" in kinds_in(weights):
        yield from note("it keeps this model's KV cache in FP8, and the scores do not")
    elif "sparse latent" in kinds_in(weights):
        yield from note("on RTX Blackwell it keeps sparse latent attention's cache in FP8, and the scores do not")
    if decoder_family(weights.config).vllm.fp8_cache_on_b200:
        yield from note("on B200 and B300 its KV cache is in FP8 unless it is given --kv-cache-dtype bfloat16")


def _latent_attention(assignment: Assignment) -> Findings:
    absorbed = [layer for layer in assignment.layers if layer.first.is_absorbed]
    yield from no(
        "to decode, it recovers {} by passing an identity through it, which a static input scale rounds or clips",
        (layer.name for layer in absorbed if layer.scheme.activations == "static"),
    )
    dynamic = (layer.name for layer in absorbed if layer.scheme.activations == "dynamic")
    yield from note("it rounds the inputs of {} only in a prompt, and the scores round them for every token", dynamic)
    if assignment.kv_cache and text_config(assignment.weights.config).get("kv_lora_rank"):
        if assignment.kv_scales and assignment.export == "modelopt" and assignment.is_mixed:
            yield from no("in a MIXED_PRECISION checkpoint it drops latent attention's KV scales; fp8_cast has none")
        yield from unknown("an FP8 KV cache was not checked with latent attention")


def _roles(assignment: Assignment) -> Findings:
    def named(role: str) -> list[Layer]:
        return [layer for layer in assignment.layers if layer.first.role == role]

    routers = (layer.name for layer in named("router"))
    if assignment.family.vllm.quantizes_router is False:
        yield from no("it never quantizes this family's routers, such as {}", routers)
    else:
        yield from unknown("a quantized router was not checked: {}", routers)
    yield from no(
        "it keeps an indexer's weights_proj unquantized, and takes its wk only in an 8-bit float scheme: {}",
        (layer.name for layer in named("indexer") if is_plain_in_indexer(layer.name, layer.scheme.name)),
    )
    built_plain = (layer.name for layer in assignment.layers if layer.first.keep and layer.first.keep.kind == "plain")
    yield from no("it builds {} unquantized", built_plain)
    tables = (layer.name for layer in named("embedding"))
    yield from unknown("a quantized embedding table was not checked: {}", tables)
    roleless = (layer.name for layer in assignment.layers if not layer.first.role)
    yield from unknown("it may not treat {} as a linear layer", roleless)


def is_plain_in_indexer(layer: str, scheme: str) -> bool:
    """Say whether vLLM keeps this layer of an indexer unquantized, and so cannot load it in that scheme."""
    return layer.endswith(".weights_proj") or (layer.endswith(".wk") and not row_of(scheme).is_fp8)


def _parts(assignment: Assignment) -> Findings:
    yield from common.mtp(assignment)
    if not assignment.family.vllm.quantizes_vision:
        vision = (layer.name for layer in assignment.layers if layer.first.part == "vision")
        yield from no("it never quantizes this family's vision tower: {}", vision)


def _modelopt(assignment: Assignment) -> Findings:
    if not assignment.is_mixed:
        passed_over = (layer.name for layer in assignment.layers if is_passed_over(layer.name))
        yield from no("it quantizes {} only in a MIXED_PRECISION checkpoint", passed_over)
        if not assignment.family.vllm.excludes_head:
            yield from no("outside a MIXED_PRECISION checkpoint it takes this family's head or pooler for quantized")
    if assignment.having("mxfp8") and common.is_float16(assignment):
        if assignment.is_mixed:
            yield from unknown("its MXFP8 kernels are meant for bfloat16, and this model is float16")
        else:
            yield from no("it runs MXFP8 only in bfloat16, and this model is float16")
    weights, experts = assignment.weights, (layer for layer in assignment.having("fp8_block") if layer.first.expert)
    yield from no(
        "it takes the block-FP8 experts of {} only in a MIXED_PRECISION checkpoint, with a weight_scale_inv",
        (
            layer.name
            for layer in experts
            if not assignment.is_mixed or (weights.packed and f"{layer.first.name}.weight_scale" in weights.stored)
        ),
    )


def _nvfp4_cache(assignment: Assignment) -> Findings:
    if not assignment.kv_cache or assignment.kv_format != "nvfp4":
        return
    if assignment.kv_scales and assignment.is_mixed:
        yield from no("in a MIXED_PRECISION checkpoint it drops the scales of an NVFP4 cache; nvfp4_cast has none")
    yield from unknown("its NVFP4 KV cache needs FlashInfer on an NVIDIA GPU, and has not been run")


def _block_fp8(assignment: Assignment) -> Findings:
    layers = assignment.having("fp8_block")
    ragged_inputs = (layer.name for layer in layers if any(matrix.shape[1] % _TILE for matrix in layer.members))
    yield from no(f"block FP8 needs an input width that is a multiple of {_TILE}, unlike that of {{}}", ragged_inputs)
    ragged_parts = (layer.name for layer in layers if any(rows % _TILE for rows in _inner_rows(assignment, layer)))
    yield from no(f"it stacks the parts of {{}}, so in block FP8 each needs a multiple of {_TILE} rows", ragged_parts)
    heads = (layer.name for layer in layers if layer.first.role == "lm_head")
    yield from no("it splits a head's scales by vocabulary row, which does not fit the block FP8 of {}", heads)
    if assignment.family.vllm.reorders_qkv:
        reordered = (layer.name for layer in layers if layer.name.endswith(".qkv_proj") and layer.first.part == "text")
        yield from no("it reorders the rows of {}, which it cannot do in block FP8", reordered)


def _inner_rows(assignment: Assignment, layer: Layer) -> list[int]:
    """Return the heights of the parts of a fused layer that another part follows. The last may be ragged."""
    if not layer.is_fused:
        return []
    leaves = {matrix.leaf for matrix in layer.members}
    fused = fused_rows(decoder_family(assignment.weights.config))
    order = next(row.members for row in fused if layer.name.endswith(f".{row.name}") and leaves <= {*row.members})
    members = sorted(layer.members, key=lambda matrix: order.index(matrix.name.rpartition(".")[2]))
    rows = [matrix.shape[0] for matrix in members[:-1]]
    if layer.name.endswith(".in_proj_qkvz"):  # it splits in_proj_qkv into q, k and v
        config = text_config(assignment.weights.config)
        rows.append(config.get("linear_num_key_heads", 0) * config.get("linear_key_head_dim", 0))
    return rows


def _integers(assignment: Assignment) -> Findings:
    asymmetric = [layer for layer in assignment.layers if isinstance(layer.scheme.weights, AsymmetricInt)]
    yield from unknown(
        "its Marlin kernel takes integer groups of 32, 64 or 128, and no other kernel was checked for {}",
        (layer.name for layer in assignment.having("int") if layer.scheme.block not in common.MARLIN_GROUPS),
    )
    yield from unknown(
        "its Marlin kernel takes zero points only at 4 bits, and no other kernel was checked for {}",
        (layer.name for layer in asymmetric if layer.scheme.bits != 4),
    )
    fused, rows = [layer for layer in asymmetric if layer.is_fused], common.ZERO_POINT_ROWS
    yield from no(
        f"it stacks the packed zero points of the parts of {{}}, and silently drops some unless each has a multiple of "
        f"{rows} rows",
        (layer.name for layer in fused if any(matrix.shape[0] % rows for matrix in layer.members)),
    )


def _multiples(assignment: Assignment) -> Findings:
    for scheme, row in SUPPORT.items():
        for_dense, for_experts = row.dense_multiple or 1, row.expert_multiple or 1
        dense = (layer for layer in assignment.having(scheme) if layer.kind == "dense")
        misfits = (layer.name for layer in dense if sum(matrix.shape[0] for matrix in layer.members) % for_dense)
        yield from no(f"{scheme} needs a multiple of {for_dense} outputs, unlike those of {{}}", misfits)
        experts = (layer for layer in assignment.having(scheme) if layer.kind == "experts")
        yield from no(
            f"{scheme} needs experts whose sides are multiples of {for_experts}, unlike those of {{}}",
            (layer.name for layer in experts if any(side % for_experts for side in layer.first.shape)),
        )
