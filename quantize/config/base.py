"""The base class of every settings schema, and its errors in a user's words."""

from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from quantize.errors import QuantizeError, brief, suggest


class Schema(BaseModel):
    """Settings that cannot be changed, and that refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")


S = TypeVar("S", bound=Schema)
QUICK = "quick"  # the context that validators see in a quick check


def validate(schema: type[S], content: Any, origin: str, *, quick: bool = False) -> S:
    """Return `content` as a `schema`, or raise an error that names `origin` and each bad key.

    A `quick` check takes the names of schemes and calibrators on trust, since looking them up imports torch.
    """
    try:
        return schema.model_validate(content, context=QUICK if quick else None)
    except ValidationError as error:
        reported = error.errors()
        # A list whose only item is wrong is also reported as too short, which would only confuse.
        faults = [fault for fault in reported if fault["type"] != "too_short"] or reported
        lines = dict.fromkeys(_explain(schema, fault) for fault in faults)
        raise QuantizeError(f"{origin}: " + "\n  ".join(lines)) from None


def _explain(schema: type[Schema], fault: Any) -> str:
    path = [part for part in fault["loc"] if isinstance(part, str) and "[" not in part]
    key = brief(".".join(path))
    if fault["type"] == "extra_forbidden":
        known = _keys_at(schema, path[:-1])
        return f"unknown key {key}." + (suggest(path[-1], known) or f" The keys there are {', '.join(known)}.")
    if fault["type"] == "missing":
        return f"{key} is missing."
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] != "value_error":
        message += f", not {brief(repr(fault['input']))}"
    return f"{key}: {message}" if key else message


def _keys_at(schema: type[BaseModel], path: list[str]) -> list[str]:
    for part in path:
        if part in schema.model_fields:
            schema = _schema_in(schema.model_fields[part].annotation) or schema
    return list(schema.model_fields)


def _schema_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_schema_in, get_args(annotation))), None)
