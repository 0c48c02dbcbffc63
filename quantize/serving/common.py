"""Rules that hold for more than one engine."""

from collections.abc import Iterable

from calibrators.formats.integer import AsymmetricInt
from quantize.serving.assignment import Assignment, Layer
from quantize.serving.findings import Findings, no, unknown
from quantize.source.matrices import family, text_config
from quantize.source.weights import Weights

MARLIN_GROUPS = (32, 64, 128)
ZERO_POINT_ROWS = 8  # of 4 bits, which share a word
NO_PACKED_SCALES = "it cannot read packed block scales (scale_encoding)"
_JUDGED = (
    *("nvfp4", "nvfp4_w4a16", "fp8", "fp8_block", "fp8_dynamic", "mxfp8"),
    *("mxfp4", "mxfp4_w4a4", "int", "int8", "w4a8"),
)
_PROJ = ("gate_proj", "up_proj", "down_proj")
# By model_type: what the loaders call an expert's matrices. They skip other names without a word.
EXPERT_NAMES = {
    "deepseek_v3": _PROJ,
    "granitemoe": _PROJ,
    "mixtral": ("w1", "w3", "w2"),
    "qwen3_5_moe": _PROJ,
    "qwen3_5_moe_text": _PROJ,
    "qwen3_moe": _PROJ,
}


def one_scheme_a_layer(layers: Iterable[Layer]) -> Findings:
    divided = [layer for layer in layers if not layer.is_uniform]
    yield from no(
        "it fuses matrices into {}, whose parts must all have the same scheme or all stay unquantized",
        (layer.name for layer in divided if not layer.first.expert),
    )
    yield from no(
        "it runs {} as one layer, whose experts and projections must all have the same scheme",
        (layer.name for layer in divided if layer.first.expert),
    )


def misnamed_experts(weights: Weights) -> list[str]:
    """The blocks whose experts are stored one by one, under names that this family's loaders do not take."""
    if not (names := EXPERT_NAMES.get(family(weights.config))):
        return []
    endings = tuple(f".{name}" for name in names)
    blocks = weights.expert_blocks.items()
    return [block for block, members in blocks if not all(m.stacked or m.name.endswith(endings) for m in members)]


def expert_names(assignment: Assignment) -> Findings:
    names = ", ".join(EXPERT_NAMES.get(assignment.model_type, ()))
    yield from no(f"it skips the matrices of {{}}, which are not called {names}", misnamed_experts(assignment.weights))


def unheard_of(assignment: Assignment) -> Findings:
    """A scheme that was registered later is never vouched for by rules that do not know it."""
    for name in sorted({layer.scheme.name for layer in assignment.layers} - set(_JUDGED)):
        yield from unknown(f"the scheme {name} was not checked")


def mtp(assignment: Assignment) -> Findings:
    yield from unknown(
        "its loader for speculative decoding was not checked with quantized MTP layers: {}",
        (layer.name for layer in assignment.layers if layer.first.part == "mtp"),
    )


def with_zero_points(assignment: Assignment) -> list[Layer]:
    return [layer for layer in assignment.layers if isinstance(layer.scheme.weights, AsymmetricInt)]


def is_float16(assignment: Assignment) -> bool:
    """Engines run a float32 model in bfloat16, but a float16 one as it is."""
    sections = (assignment.weights.config, text_config(assignment.weights.config))
    return any(section.get(key) == "float16" for section in sections for key in ("dtype", "torch_dtype"))
