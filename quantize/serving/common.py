"""Rules that hold for more than one engine."""

from collections.abc import Iterable

from quantize.serving.assignment import Assignment, Findings, Layer, find, no, unknown
from quantize.serving.schemes import SUPPORT
from quantize.source.matrices import model_family, text_config
from quantize.source.weights import Weights

MARLIN_GROUPS = (32, 64, 128)
ZERO_POINT_ROWS = 8  # of 4 bits, which share a word
NO_PACKED_SCALES = "it cannot read packed block scales (scale_encoding)"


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
    """Return the blocks whose experts are stored one by one, under names that this family's loaders skip."""
    family = model_family(weights.config)
    endings = tuple(f".{name}" for name in family.expert_names)
    blocks = weights.expert_blocks.items() if family.engines_skip_other_expert_names else ()
    return [block for block, members in blocks if not all(m.stacked or m.name.endswith(endings) for m in members)]


def expert_names(assignment: Assignment) -> Findings:
    names = ", ".join(assignment.family.expert_names)
    yield from no(f"it skips the matrices of {{}}, which are not called {names}", misnamed_experts(assignment.weights))


def scheme_caveats(assignment: Assignment, engine: str) -> Findings:
    """Yield what the rows of the assignment's schemes say about one engine."""
    for scheme, row in SUPPORT.items():
        for caveat in row.caveats:
            has_dtype = not caveat.only_in_float16 or is_float16(assignment)
            if caveat.engine == engine and caveat.export in (None, assignment.export) and has_dtype:
                layers = assignment.having(scheme)
                names = (layer.name for layer in layers if caveat.layers in ("all", layer.kind))
                yield from find(caveat.kind, caveat.text, names)


def unheard_of(assignment: Assignment) -> Findings:
    for name in sorted({layer.scheme.name for layer in assignment.layers} - set(SUPPORT)):
        yield from unknown(f"the scheme {name} was not checked")


def mtp(assignment: Assignment) -> Findings:
    layers = (layer.name for layer in assignment.layers if layer.first.part == "mtp")
    yield from unknown("its loader for speculative decoding was not checked with quantized MTP layers: {}", layers)


def is_float16(assignment: Assignment) -> bool:
    """Say whether engines run the model in float16. They run a float32 model in bfloat16."""
    sections = (assignment.weights.config, text_config(assignment.weights.config))
    return any(section.get(key) == "float16" for section in sections for key in ("dtype", "torch_dtype"))
