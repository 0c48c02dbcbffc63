"""The question put to an engine's rules, what each rule finds, and the verdict that the findings add up to."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, NamedTuple

from calibrators.formats import Scheme
from quantize.errors import some
from quantize.families.family import Family
from quantize.jsonfile import Json
from quantize.module_names import condense
from quantize.source.matrices import Matrix, family, model_family
from quantize.source.weights import Weights

# Outside a mixed checkpoint, vLLM never quantizes a module whose name contains one of these.
_VISION_NAMES = ("vision_tower", "vision_model", "vit_large_projector")


def layer_of(matrix: Matrix) -> str:
    """Name the layer that an engine runs the matrix in: its block of experts, its fused group, or itself."""
    return matrix.expert.block if matrix.expert else matrix.group


def is_passed_over(name: str) -> bool:
    return any(word in name for word in _VISION_NAMES)


@dataclass(frozen=True)
class Layer:
    """An engine's layer that holds at least one quantized matrix."""

    name: str
    members: tuple[Matrix, ...]  # the unquantized ones too
    first: Matrix  # of the quantized ones
    scheme: Scheme  # of `first`
    is_uniform: bool  # all members have that scheme

    @property
    def kind(self) -> Literal["dense", "experts"]:
        return "experts" if self.first.expert else "dense"

    @property
    def is_fused(self) -> bool:
        return not self.first.expert and len(self.members) > 1


@dataclass(frozen=True)
class Assignment:
    """A checkpoint that is planned (`weights` is its source) or written (`weights` is itself)."""

    export: str
    weights: Weights
    schemes: Mapping[str, Scheme]  # by matrix name; a matrix that is absent is not quantized
    encoded: frozenset[str]  # matrices whose block scales are packed
    kv_cache: bool
    kv_scales: bool = False  # the cache's scales are calibrated, and not 1
    kv_format: str = "fp8"

    @property
    def model_type(self) -> str:
        return family(self.weights.config)

    @property
    def family(self) -> Family:
        return model_family(self.weights.config)

    @cached_property
    def layers(self) -> list[Layer]:
        """The rules read layers, of which there are hundreds where there are a hundred thousand matrices."""
        members = defaultdict(list)
        for matrix in self.weights.matrices.values():
            members[layer_of(matrix)].append(matrix)
        layers = []
        for name, matrices in members.items():
            if first := next((matrix for matrix in matrices if matrix.name in self.schemes), None):
                scheme = self.schemes[first.name]
                others = (self.schemes.get(matrix.name) for matrix in matrices)
                is_uniform = all(other is scheme or other == scheme for other in others)
                layers.append(Layer(name, tuple(matrices), first, scheme, is_uniform))
        return layers

    def having(self, scheme: str) -> list[Layer]:
        return [layer for layer in self.layers if layer.scheme.name == scheme]

    @cached_property
    def is_mixed(self) -> bool:
        """Say whether a config in ModelOpt's format gives each layer its algorithm, instead of one for all."""
        if self.weights.packed and (declared := self.weights.config.get("quantization_config")):
            return declared.get("quant_algo") == "MIXED_PRECISION"
        return (
            len({scheme.name for scheme in self.schemes.values()}) > 1
            or bool(self.encoded)  # an entry of quantized_layers names the encoding
            or any(layer.first.expert for layer in self.having("fp8_block"))  # vLLM loads these only as mixed
            or any(is_passed_over(layer.name) for layer in self.layers)
        )


@dataclass(frozen=True)
class Verdict:
    status: Literal["yes", "no", "unknown"]
    reasons: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # where it depends on the GPU
    tp: int | None = None  # the tensor-parallel size that was asked about
    tp_sizes: tuple[int, ...] = ()  # those at which every rank's share of every matrix fits
    arguments: tuple[str, ...] = ()  # for the engine's command, so that it serves what is scored

    def as_json(self) -> Json:
        return {key: list(value) if isinstance(value, tuple) else value for key, value in vars(self).items()}


Kind = Literal["no", "unknown", "note", "argument"]


class Finding(NamedTuple):
    kind: Kind
    text: str


Findings = Iterator[Finding]


def find(kind: Kind, text: str, names: Iterable[str] | None = None) -> Findings:
    """Yield one finding. If `names` are given they fill the `{}` in the text, and if they are none, yield nothing."""
    if names is None:
        yield Finding(kind, text)
    elif condensed := condense(names):
        yield Finding(kind, text.replace("{}", some(condensed), 1))


no, unknown, note = partial(find, "no"), partial(find, "unknown"), partial(find, "note")


def verdict(findings: Iterable[Finding]) -> Verdict:
    """Add up the findings. Doubts and notes are left out once there is a certain obstacle."""
    distinct = list(dict.fromkeys(findings))

    def texts(kind: Kind) -> tuple[str, ...]:
        return tuple(finding.text for finding in distinct if finding.kind == kind)

    if texts("no"):
        return Verdict("no", texts("no"))
    status: Literal["unknown", "yes"] = "unknown" if texts("unknown") else "yes"
    return Verdict(status, texts("unknown"), texts("note"), arguments=texts("argument"))
