"""What a run will do, known before any weight is read."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Protocol

from torch import Tensor

from calibrators.formats import Scheme
from calibrators.formats.carrying import can_carry
from calibrators.registry import Chain
from quantize.config.recipe import Recipe
from quantize.serving import Verdict
from quantize.source.matrices import Matrix
from quantize.source.weights import Weights


@dataclass(frozen=True)
class Choice:
    """How a rule stores the matrices that it takes."""

    rule: str
    scheme: Scheme
    chain: Chain
    scale_encoding: str | None = None
    input_amax: float | None = None  # what a static input scale covers, if that is given
    is_best: bool = False  # the rule left the chain to us

    @property
    def calibrates_input(self) -> bool:
        return self.scheme.activations == "static" and self.input_amax is None

    @property
    def needs_data(self) -> bool:
        return self.calibrates_input or self.chain.needs_data


@dataclass(frozen=True)
class Fate:
    """What happens to one tensor. A `converted` one is not quantized, but decoded or merged on its way."""

    kind: Literal["quantized", "copied", "converted", "dropped"]
    reason: str | None = None


@dataclass(frozen=True)
class Invocation:
    """What the command that runs a checkpoint needs beside the model's own file."""

    files: tuple[str, ...] = ()
    options: tuple[str, ...] = ()


@dataclass(frozen=True)
class RuleSummary:
    name: str
    scheme: str
    calibrator: str
    matrices: tuple[Matrix, ...]  # what it takes in the end, after later rules
    weights: int
    nbytes: int


class Importance(Protocol):
    """An importance matrix, which stands in for calibration text."""

    @property
    def sha256(self) -> str: ...

    def has(self, matrix: Matrix) -> bool: ...

    def energy(self, matrix: Matrix) -> tuple[float, Tensor]:
        """Return how many tokens the matrix saw, and the mean square of each of its inputs."""


@dataclass(frozen=True)
class Draft:
    """The assignment alone, which an export's limits are checked against."""

    source: Weights
    recipe: Recipe
    choices: Mapping[str, Choice]  # by matrix name
    kept: Mapping[str, str]  # matrices that a rule selects but that stay as they are, and why
    convolutions: Mapping[str, Choice]  # those among `kept` that still get quantizers in ModelOpt's state
    importance: Importance | None = field(default=None, kw_only=True)  # from `calib.imatrix`

    @cached_property
    def groups(self) -> dict[str, list[Matrix]]:
        """Gather the matrices to quantize as engines fuse them."""
        groups = defaultdict(list)
        for name in self.choices:
            groups[self.source.matrices[name].group].append(self.source.matrices[name])
        return dict(groups)

    @cached_property
    def distinct_choices(self) -> set[Choice]:
        """A large model has tens of thousands of matrices, and only a few of these."""
        return set(self.choices.values())

    @cached_property
    def unstacked(self) -> list[Matrix]:
        """Return the unquantized matrices that leave their stack, because one in their block is quantized or has to."""
        blocks = self.source.expert_blocks.values()
        touched = (block for block in blocks if any(m.name in self.choices or m.must_leave_stack for m in block))
        return [matrix for block in touched for matrix in block if matrix.stacked and matrix.name not in self.choices]

    def unquantized_bytes(self, matrix: Matrix) -> int:
        return math.prod(matrix.shape) * self.source.tensors[matrix.tensor].dtype.itemsize

    def may_keep_codes(self, group: Sequence[Matrix]) -> bool:
        """Say whether each matrix's scheme can take over its codes in the source."""
        pairs = {(self._source_format(matrix), self.choices[matrix.name].scheme) for matrix in group}
        shares_a_scale = any(target.weights.shares_tensor_scale or target.weights.has_one_scale for _, target in pairs)
        if not self.recipe.keep_codes or (len(pairs) > 1 and shares_a_scale):
            return False
        return all(source is not None and can_carry(source.weights, target.weights) for source, target in pairs)

    def _source_format(self, matrix: Matrix) -> Scheme | None:
        encoded = self.source.encoded(matrix)
        return encoded.scheme if encoded else None

    @property
    def unties(self) -> bool:
        return any(self.source.matrices[name].tied for name in self.choices)

    @cached_property
    def needs_data(self) -> bool:
        if self.importance:
            return False
        measures = self.recipe.calibrates_kv or self.recipe.has_budget or bool(self.recipe.tune)
        return measures or any(choice.needs_data for choice in self.distinct_choices)

    @property
    def feeds_errors_forward(self) -> bool:
        """Tell whether any matrix is fitted by a calibrator with error feedback, such as `gptq`."""
        return any(choice.chain.last.has_feedback for choice in self.distinct_choices)

    @cached_property
    def takes_openings(self) -> bool:
        """Tell whether `recipe.openings` applies. Layers that work in chunks would pad each such token to a chunk."""
        is_chunked = any(
            m.role in ("linear_attention", "conv", "indexer") for m in self.source.matrices.values() if m.part == "text"
        )
        return self.recipe.openings and self.feeds_errors_forward and not is_chunked


@dataclass(frozen=True)
class Plan(Draft):
    """What `quantize.plan` returns. Its `source_bytes`, `output_bytes` and `bits_per_weight` are public."""

    export: str
    fates: Mapping[str, Fate]  # by the name of a tensor, as it is stored or as it is decoded
    rules: tuple[RuleSummary, ...]
    serve: tuple[str, ...]
    verdicts: Mapping[str, Verdict]
    warnings: tuple[str, ...]
    parameters: int
    source_bytes: int
    output_bytes: int
    overhead_bytes: int = 0  # the part of `output_bytes` that is no tensor of the source's, such as a vocabulary
    invocation: Invocation = Invocation()

    @property
    def keeps_importance(self) -> bool:
        """Say whether a calibration also writes an importance matrix, which only llama.cpp's tools take."""
        return self.export == "gguf"

    def noting(self, *warnings: str) -> "Plan":
        return replace(self, warnings=(*self.warnings, *warnings)) if warnings else self

    @property
    def unquantized_tensors(self) -> list[str]:
        """Name the stored tensors that no quantized one is made from."""
        quantized = (name for name, fate in self.fates.items() if fate.kind == "quantized")
        used = {part for name in quantized for part in self.source.parts(name)}
        return [name for name in self.source.originals if name not in used]

    @property
    def bits_per_weight(self) -> float:
        """Return the mean over the whole model, scales and untouched tensors included."""
        return 8 * (self.output_bytes - self.overhead_bytes) / self.parameters
