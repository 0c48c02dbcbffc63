"""Everything that the command line can set."""

from typing import Annotated, Any, Literal, Self

from pydantic import ByteSize, Field, PositiveFloat, PositiveInt, StrictInt, field_validator, model_validator

from quantize.config.base import Schema
from quantize.config.data import CalibSettings, DataSettings
from quantize.config.hardware import Hardware
from quantize.config.recipe import Recipe

Goal = Literal["speed", "quality"]
ADVICE_KEYS = ("model", "revision", "base_model", "hardware", "goal", "context", "tp", "device", "trust_remote_code")


class ExportSettings(Schema):
    name: str | None = None  # None: the recipe's
    config_style: Literal["nested", "flat"] = "nested"
    state: bool = True
    summary: bool = True
    pre_tokenizer: Annotated[str, Field(pattern=r"^[\w.-]{1,40}$")] | None = None  # llama.cpp's name; None: found out
    projector: Literal["f16", "q8_0", "none"] | None = None  # None: f16, if the vision tower can be written
    mtp: bool = True  # whether a GGUF file keeps the layer that llama.cpp drafts tokens with


class EvalSettings(Schema):
    enabled: bool = True
    data: str | None = None  # None: the built-in scoring text
    samples: PositiveInt = 36
    seq_len: Annotated[int, Field(ge=2)] = 128
    tokens: Literal["auto", "assistant", "all"] = "auto"  # auto: the assistant's, in the user's own conversations
    fixtures: bool = True
    long_answers: bool | Literal["auto"] = "auto"  # auto: with the fixtures, if the checkpoint has few bits
    long_tokens: Annotated[int, Field(ge=64)] = 384  # the most in one of those; a loop needs room to show
    losses: bool = True  # trace the KL to its groups
    prompts: str | None = None  # a file of the user's own
    new_tokens: PositiveInt = 64  # the most in an answer to one of those
    tasks: tuple[Annotated[str, Field(min_length=1)], ...] = ()  # lm-eval's
    limit: PositiveInt | None = None  # items of each task; None: all
    max_kl: PositiveFloat | None = None

    @field_validator("tasks", mode="before")
    @classmethod
    def _split(cls, tasks: Any) -> Any:
        return [name.strip() for name in tasks.split(",")] if isinstance(tasks, str) else tasks or ()

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if not self.enabled and (self.prompts or self.tasks):
            raise ValueError("eval=none would skip eval.prompts and eval.tasks. Use eval=quick")
        if not self.enabled and self.long_answers is True:
            raise ValueError("eval=none would skip eval.long_answers. Use eval=quick")
        if self.limit and not self.tasks:
            raise ValueError("eval.limit applies to eval.tasks. For the scoring text, set eval.samples")
        return self


class ScoringSettings(Schema):
    """The keys of the `eval` command, which a run has too."""

    model: str | None = None
    revision: str | None = None
    base_model: str | None = None  # of a LoRA folder; None: the one that it names
    eval: EvalSettings = EvalSettings()
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    memory_limit: Annotated[ByteSize, Field(ge=0)] | None = None  # for activations; None: half of what is free
    keep_source: bool = True  # False: a hub model is fetched shard by shard, and released
    trust_remote_code: bool = False


class Settings(ScoringSettings):
    recipe: Recipe
    data: DataSettings
    calib: CalibSettings = CalibSettings()
    export: ExportSettings = ExportSettings()
    custom: dict[str, Any] | None = None  # a Hydra target that gives a module and its tasks
    out: str | None = None
    overwrite: bool = False
    shard_size: Annotated[ByteSize, Field(gt=0)] = ByteSize(5 * 10**9)
    seed: int = 0
    compute_dtype: Literal["auto", "float32", "tf32", "bfloat16"] = "auto"  # of calibration's forward passes
    tp: Annotated[StrictInt, Field(ge=1, le=4096)] | None = None  # the ranks that it will be served on
    hardware: str | None = None  # what it will be served on
    context: Annotated[StrictInt, Field(ge=1, le=10**9)] | None = None  # the longest sequence that will be served
    recipe_name: str = "recipe"  # for folder names and reports; set from `recipe=`
    recipe_files: tuple[str, ...] = Field(default=(), exclude=True)  # a run never removes them; set from `recipe=`
    recipe_notes: tuple[str, ...] = Field(default=(), exclude=True)  # for the plan's warnings; set from `recipe=`

    @field_validator("hardware")
    @classmethod
    def _known_hardware(cls, text: str | None) -> str | None:
        if text is not None:
            Hardware.parse(text)
        return text

    @model_validator(mode="after")
    def _serving_keys_agree(self) -> "Settings":
        if self.context and not self.served_on:
            raise ValueError("context is for hardware, as in hardware=h100 context=32768")
        if self.tp and self.served_on and self.served_on.count % self.tp:
            raise ValueError(f"tp={self.tp} does not divide the {self.served_on.count} of hardware={self.hardware}")
        return self

    @property
    def served_on(self) -> Hardware | None:
        return Hardware.parse(self.hardware) if self.hardware else None

    @property
    def source_name(self) -> str:
        return self.model or self.recipe.demo_model

    @property
    def export_name(self) -> str:
        return self.export.name or self.recipe.export


class AdviceSettings(Settings):
    """The settings of `advise`, of which the user gives only `ADVICE_KEYS`. It tries recipes in place of `recipe`."""

    goal: Goal | None = None  # None: speed on a server's GPUs, and quality on a personal machine
