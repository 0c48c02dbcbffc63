"""The engine's results: quantized matrices go to a writer, and what it has measured goes into a record."""

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from calibrators import Quantized
from quantize.jsonfile import Json
from quantize.planning.plan import Choice
from quantize.source.matrices import Matrix

KEPT = "kept"  # in place of a calibrator's name: the matrix has the source's codes
NOT_KEPT = "the source's codes are not kept, because "
NO_ENTRY = "the importance matrix has no entry for it"
ENERGY = "energy/"  # with a rank and a matrix, names a tensor that is for the importance matrix and not the checkpoint
NO_DRIFT = "its rows lie behind a router, so it could not make up for the errors before it"


class TensorWriter(Protocol):
    def weight(self, matrix: Matrix, choice: Choice, quantized: Quantized) -> None: ...

    def input_amax(self, matrix: Matrix, choice: Choice, amax: float) -> None: ...

    def tensor(self, name: str, values: Tensor) -> None:
        """Store new values for a source tensor that is not quantized."""

    def kv_amax(self, block: str, keys: float, values: float) -> None: ...

    def write_to(self, file: str) -> None:
        """Name the file, within the writer's folder, that the following tensors go to."""

    def take_index(self) -> Json:
        """Return where the tensors that have come since the last call lie."""

    def adopt(self, index: Json) -> None:
        """Count in the tensors of another rank, or of an earlier attempt."""


@dataclass
class ModuleRecord:
    calibrator: str  # the one that made it, which after a fallback is not the rule's
    weight_amax: float  # of its fused group, where the group shares a tensor scale
    error: float  # |decoded - weight| / |weight|, in the Frobenius norm
    input_amax: float | None = None
    tokens: dict[str, int] | None = None  # by task; None if no calibration ran
    fallback: str | None = None
    rounded_blocks: int | None = None  # where the source's codes are kept: its blocks that had to be rounded again
    tuned: bool | None = None  # its scales were trained afterwards; `error` is the fit's


@dataclass
class TuningRecord:
    sha256: str  # of its text
    text_tokens: int  # that it may train on
    held_out_tokens: int
    tokens: int  # that it trained on. With more than `text_tokens`, it went over the text again
    steps: int
    resumed_steps: int
    checks: list[Json]  # the "kl" on the held-out text, after so many "tokens"
    kept_tokens: int  # that the state which was kept had trained on; 0 is the start
    start_kl: float
    kept_kl: float
    tensors: list[str]  # that the state which was kept has changed


@dataclass
class Record:
    tasks: list[str] = field(default_factory=list)
    modules: dict[str, ModuleRecord] = field(default_factory=dict)
    kv_amax: dict[str, tuple[float, float]] = field(default_factory=dict)
    rescaled: list[str] = field(default_factory=list)  # unquantized tensors that AWQ's factors went into
    warnings: list[str] = field(default_factory=list)
    resumed_layers: int = 0
    spilled_bytes: int = 0
    statistics: Json | None = None  # ranges and token counts
    tuning: TuningRecord | None = None
