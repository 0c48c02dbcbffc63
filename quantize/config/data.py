"""The `data` and `calib` settings."""

import codecs
from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, PositiveInt, field_validator, model_validator

from quantize.config.base import Schema
from quantize.errors import suggest

BUILTIN_WEIGHTS = {"prose": 7, "code": 3, "maths": 3, "chat": 4, "languages": 3}
SOLE_TASK = "data"  # the name of the task that the one-task shorthand describes

_COLUMN_KEYS = {"column", "prompt_column", "response_column", "image_column", "running_text"}
_KEYS_OF_SOURCE = {
    "path": _COLUMN_KEYS | {"encoding"},
    "hub": _COLUMN_KEYS | {"revision", "subset", "split", "files"},
    "memory": _COLUMN_KEYS,
    "builtin": set(),
    "written_by": set(),
}

Name = Annotated[str, Field(min_length=1)]


class TaskSettings(Schema):
    """One source of rows, and its share of the samples."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    path: Name | None = None
    hub: Name | None = None
    memory: Name | None = None  # the name of rows that a Python caller has lent
    builtin: Literal["v1/prose", "v1/code", "v1/maths", "v1/chat", "v1/languages"] | None = None
    written_by: Literal["source"] | None = None
    weight: float = Field(default=1.0, gt=0, allow_inf_nan=False)

    revision: Name | None = None
    subset: Name | None = None
    split: Name | None = None
    files: Name | None = None

    column: Name | None = None
    prompt_column: Name | None = None
    response_column: Name | None = None
    image_column: Name | Literal[False] | None = None
    running_text: bool = False
    encoding: Name | None = None
    processor: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("path", mode="before")
    @classmethod
    def _path_as_text(cls, path: Any) -> Any:
        return str(path) if isinstance(path, PurePath) else path

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        if encoding is None:
            return None
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError(f"{encoding!r} is not an encoding; give one such as cp1252 or shift_jis") from None
        return codecs.lookup(encoding).name

    @model_validator(mode="after")
    def _keys_suit_the_source(self) -> Self:
        sources = [key for key in _KEYS_OF_SOURCE if getattr(self, key)]
        if len(sources) != 1:
            given = " and ".join(sources) or "none"
            raise ValueError(f"a task needs exactly one of path, hub, builtin and written_by; got {given}")
        for key in sorted(set().union(*_KEYS_OF_SOURCE.values()) - _KEYS_OF_SOURCE[sources[0]]):
            if getattr(self, key):
                owners = " or ".join(source for source in ("path", "hub") if key in _KEYS_OF_SOURCE[source])
                raise ValueError(f"{key} applies to a task with {owners}, not to one with {sources[0]}")
        if self.column and (self.prompt_column or self.response_column):
            raise ValueError("give either column, or prompt_column and response_column")
        return self


class DataSettings(Schema):
    """A weighted mix of named tasks; with no keys, the built-in one.

    A task's keys may also stand at the top. With `path` or `hub` among them and no tasks but built-in ones, they
    describe the only task. Otherwise they override that key in every task. A task set to null is left out.
    """

    tasks: dict[Name, TaskSettings] = Field(
        default_factory=lambda: {name: TaskSettings(**task) for name, task in _builtin_tasks().items()}, min_length=1
    )
    # The user named no data, so a run may choose. It is not recorded: a manifest has the tasks that were used.
    auto: bool = Field(default=False, exclude=True)

    @property
    def is_default(self) -> bool:
        """Whether this is the built-in mix, or one that a run has put in its place."""
        return self.auto or self == DataSettings()

    @property
    def may_fall_back(self) -> bool:
        """Whether a run chose sets on the hub, and so may go on without them."""
        return self.auto and any(task.hub for task in self.tasks.values())

    @property
    def shares(self) -> dict[str, float]:
        """Each task's weight as a fraction of all."""
        total = sum(task.weight for task in self.tasks.values())
        return {name: task.weight / total for name, task in self.tasks.items()}

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        shared = {key: value for key, value in given.items() if key not in ("tasks", "auto")}
        known = [*TaskSettings.model_fields, "tasks"]
        for key in shared:
            if key not in known:
                raise ValueError(f"unknown key {key!r}.{suggest(str(key), known)} The keys are {', '.join(known)}")
        tasks = given.get("tasks", _builtin_tasks())
        if not isinstance(tasks, Mapping):
            return {"tasks": tasks}
        tasks = {name: _as_mapping(task) for name, task in tasks.items() if task is not None}
        if not all(isinstance(task, Mapping) for task in tasks.values()):
            return {"tasks": tasks}
        if any(map(shared.get, ("path", "hub", "memory"))) and all(task.get("builtin") for task in tasks.values()):
            return {"tasks": {SOLE_TASK: shared}}
        tasks = {name: {**task, **shared} for name, task in tasks.items()}
        return {"tasks": tasks, "auto": given.get("auto", False) and tasks == _builtin_tasks()}


class CalibSettings(Schema):
    """How much to calibrate on. None leaves the choice to the run."""

    samples: PositiveInt | None = None
    seq_len: Annotated[int, Field(ge=2)] | None = None
    batch_size: PositiveInt | None = None
    imatrix: Annotated[str, Field(min_length=1)] | None = None  # a file of llama.cpp's, in place of text
    # The first sample is a batch of its own, as it always is for awq and smooth. None: in a sweep that has those.
    probe: bool | None = None

    @property
    def tokens(self) -> int:
        return (self.samples or 0) * (self.seq_len or 0)


def _builtin_tasks() -> dict[str, Any]:
    return {name: {"builtin": f"v1/{name}", "weight": weight} for name, weight in BUILTIN_WEIGHTS.items()}


def _as_mapping(task: Any) -> Any:
    return task.model_dump() if isinstance(task, TaskSettings) else task
