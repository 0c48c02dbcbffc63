"""manifest.json: what a checkpoint was made from, how, and what became of each tensor."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from quantize.config.recipe import Part
from quantize.formats.registry import EXPORTS
from quantize.jsonfile import Json
from quantize.records.section import Section
from quantize.source.side_files import is_side_file


class Origin(Section):
    model: str
    revision: str | None  # only a repository on the hub has one

    @field_validator("model")
    @classmethod
    def _is_named(cls, model: str) -> str:
        if not model:  # pydantic's min_length would refuse a path that is not valid Unicode
            raise ValueError("it is empty")
        return model


class Source(Origin):
    files: dict[str, str]  # SHA-256 by name; empty for a custom model
    base: Origin | None = None  # the model that an adapter was merged into


class RecordedRecipe(Section):
    """This is no `Recipe`, because a checkpoint must open even if its recipe could not be run here."""

    description: str
    demo_model: str
    export: str
    calibrator: list[str]
    kv_cache: str
    rules: dict[str, Json]


class RecordedTask(Section):
    path: str | None
    hub: str | None
    written_by: str | None


class RecordedData(Section):
    tasks: dict[str, RecordedTask]


class RecordedEval(Section):
    data: str | None
    tasks: list[str]


class RecordedSettings(Section):
    model: str | None
    base_model: str | None
    eval: RecordedEval
    device: str
    data: RecordedData
    calib: Json
    export: Json
    shard_size: int
    seed: int
    tp: PositiveInt | None
    hardware: str | None


class TokenCounts(Section):
    used: int
    cut: int | None = None
    dropped: int | None = None


class CalibrationTask(Section):
    """A custom model's task is a forward loop, of which only the tokens are known."""

    tokens: TokenCounts
    source: Json | str
    sha256: str | None = None
    samples: int | None = None
    unused: dict[str, dict[str, int]] | None = None


class Calibration(Section):
    sha256: str | None = None
    tasks: dict[str, CalibrationTask]
    matrices: int
    matrices_reached: dict[str, int]  # by task
    experts: int
    experts_with_few_tokens: dict[str, int]
    openings: int = 0  # samples of one token that `recipe.openings` added
    fell_back: bool = False  # the built-in text stood in for the hub's mix, which could not be read

    @model_validator(mode="after")
    def _tasks_agree(self) -> Self:
        if self.tasks.keys() != self.matrices_reached.keys():
            raise ValueError("tasks and matrices_reached name different tasks")
        return self


class Tuning(Section):
    """The engine's `TuningRecord` explains the figures."""

    sha256: str
    tokens: int
    held_out_tokens: int
    kept_tokens: int
    start_kl: float
    kept_kl: float


class Machine(Section):
    device: str
    threads: PositiveInt


class Module(Section):
    """A quantized matrix. The engine's `ModuleRecord` explains the figures."""

    tensor: str
    role: str | None = None
    part: Part | None = None
    layer: int | None = None
    rule: str
    scheme: str
    calibrator: str
    error: float
    input_amax: float | None = None
    tokens: dict[str, int] | None = None


class Manifest(Section):
    format_version: PositiveInt
    upgraded_from: int | None = None  # the version of the file, where that is an earlier one
    recipe_name: str
    export: Annotated[str, Field(pattern=f"^({'|'.join(EXPORTS)})$")]
    serve: list[str]
    run_options: list[Literal["--embeddings", "--reranking"]] = Field(default_factory=list)  # for llama.cpp
    recipe: RecordedRecipe
    settings: RecordedSettings
    custom: str | None  # the factory of a custom model
    source: Source
    calibration: Calibration | None
    imatrix_sha256: str | None = None  # of the file that stood in for calibration text
    tuning: Tuning | None = None
    versions: dict[str, str | None]
    machine: Machine
    resumed_layers: int
    parameters: int
    warnings: list[str]
    files: Annotated[dict[str, str], Field(min_length=1)]  # SHA-256 by name
    kv_amax: dict[str, dict[str, float]]  # by attention block, of its "keys" and "values"
    tensors: dict[str, Json]
    modules: dict[str, Module]

    @property
    def is_custom(self) -> bool:
        """Whether the source was a torch module, which has no files."""
        return not self.source.files

    @property
    def tuned_tensors(self) -> list[str]:
        """The unquantized tensors that `recipe.tune` has trained."""
        return [name for name, entry in self.tensors.items() if entry.get("fate") == "tuned"]

    @property
    def model_files(self) -> list[str]:
        """The weights, and the configs and code that give them their meaning. Not the tokenizer or the licence."""
        return [file for file in self.files if not is_side_file(file) and not file.endswith(".txt")]

    @property
    def shard_hashes(self) -> dict[str, str]:
        return {file: self.files[file] for file in self.model_files if not file.endswith((".json", ".py"))}
