"""Converts the tool calls and tool definitions of any API to the form that chat templates take."""

from contextlib import suppress
from typing import Any

from quantize.data.fields.values import first
from quantize.jsonfile import Json, parse_json

_ARGUMENTS = ("arguments", "args", "input", "parameters")
_SCHEMA = ("parameters", "input_schema", "inputSchema")


def tool_call(call: Any) -> Json | None:
    """Return `call` in OpenAI's form, or None if it names no tool."""
    if not isinstance(call, dict):
        return None
    if isinstance(function := call.get("function"), dict):
        return {**call, "function": {**function, "arguments": _arguments(first(function, _ARGUMENTS))}}
    inner = call["custom"] if isinstance(call.get("custom"), dict) else call
    if not inner.get("name"):
        return None
    function = {"name": str(inner["name"]), "arguments": _arguments(first(inner, _ARGUMENTS))}
    identity = first(call, ("call_id", "id", "toolUseId"))
    return ({"id": identity} if identity else {}) | {"type": "function", "function": function}


def _arguments(given: Any) -> Json:
    """Return a call's arguments as a mapping. Logs hold them as JSON, some twice over, and a model may err."""
    for _ in range(2):
        with suppress(ValueError):
            given = parse_json(given, strict=False) if isinstance(given, str) else given
    if isinstance(given, dict):
        return given
    return {} if given is None or given == [] or not str(given).strip() else {"input": given}


def definitions(tools: list[Any]) -> list[Any]:
    converted: list[Any] = []
    for tool in tools:
        declared = isinstance(tool, dict) and first(tool, ("functionDeclarations", "function_declarations"))
        converted += map(_definition, declared if isinstance(declared, list) else [tool])
    return converted


def _definition(tool: Any) -> Any:
    if isinstance(tool, dict) and isinstance(specification := tool.get("toolSpec"), dict):  # Bedrock's
        schema = specification.get("inputSchema")
        tool = specification | {"inputSchema": schema.get("json") if isinstance(schema, dict) else schema}
    if not isinstance(tool, dict) or tool.get("function") or not tool.get("name"):
        return tool
    function = {"name": tool["name"], "description": tool.get("description"), "parameters": first(tool, _SCHEMA)}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}
