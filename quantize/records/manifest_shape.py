"""What the commands rely on in a manifest, which may be damaged, a stranger's, or an earlier release's."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from quantize.errors import QuantizeError, brief
from quantize.formats.registry import EXPORTS
from quantize.jsonfile import Json


def _known_export(name: str) -> str:
    if name not in EXPORTS:
        raise ValueError(f"it should be one of {', '.join(EXPORTS)}")
    return name


class _Section(BaseModel):
    """A key with a default may be absent. Keys that are not named here are not looked at."""

    model_config = ConfigDict(strict=True)


class _Origin(_Section):
    model: Annotated[str, Field(min_length=1)]
    revision: str | None


class _Source(_Origin):
    files: dict[str, str]
    base: _Origin | None = None


class _Rule(_Section):
    scheme: str
    calibrator: list[str] | None = None


class _Recipe(_Section):
    calibrator: list[str]
    kv_cache: str
    rules: dict[str, _Rule]


class _TaskSettings(_Section):
    path: str | None
    hub: str | None


class _DataSettings(_Section):
    tasks: dict[str, _TaskSettings]


class _EvalSettings(_Section):
    max_kl: float | None


class _Settings(_Section):
    base_model: str | None = None
    device: str
    data: _DataSettings
    eval: _EvalSettings
    calib: Json
    export: Json
    shard_size: int
    seed: int
    tp: int | None = None


class _Tokens(_Section):
    used: int
    cut: int | None = None
    dropped: int | None = None


class _Task(_Section):
    tokens: _Tokens
    samples: int | None = None
    unused: dict[str, dict[str, int]] = {}
    source: dict[str, Any] | str | None = None


class _Calibration(_Section):
    tasks: dict[str, _Task]
    matrices: int
    matrices_reached: dict[str, int]
    experts: int
    experts_with_few_tokens: dict[str, int]


class _Machine(_Section):
    device: str
    threads: PositiveInt


class _Module(_Section):
    scheme: str
    calibrator: str
    fallback: str | None = None
    tokens: dict[str, int] | None = None


class _Manifest(_Section):
    format_version: int
    recipe_name: str
    export: Annotated[str, AfterValidator(_known_export)]
    serve: list[str]
    recipe: _Recipe
    settings: _Settings
    custom: str | None
    source: _Source
    calibration: _Calibration | None
    versions: dict[str, str | None]
    machine: _Machine
    resumed_layers: int = 0
    files: Annotated[dict[str, str], Field(min_length=1)]
    modules: dict[str, _Module]


def require_shape(manifest: Json, origin: str) -> None:
    """Refuse a manifest that lacks a key or has a value of the wrong kind, and name the first such key."""
    try:
        calibration = _Manifest.model_validate(manifest).calibration
    except ValidationError as error:
        fault = error.errors()[0]
        key = brief(".".join(map(str, fault["loc"])))
        cause = f"{key} is missing" if fault["type"] == "missing" else f"{key} has a value that cannot be right"
    else:
        if calibration is None or calibration.tasks.keys() == calibration.matrices_reached.keys():
            return
        cause = "calibration.tasks and calibration.matrices_reached name different tasks"
    raise QuantizeError(f"{origin} is damaged: {cause}. Restore the file from its origin, or delete it.")
