"""Conversations in the OpenAI and ShareGPT spellings, brought to the one that chat templates take."""

import base64
import binascii
import hashlib
import re
import unicodedata
from pathlib import Path
from typing import Any

from quantize.data.rows import Message, Picture
from quantize.jsonfile import parse_json

_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bing", "bard", "function_call"), "assistant"
    ),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_KEPT_KEYS = ("name", "tool_call_id", "reasoning_content")
_IMAGE_MARK = re.compile(r"\n?<image>\n?")


class BadRow(ValueError):
    """What is wrong with a row and the way out; whoever catches it knows where the row is."""


def is_turn(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    turn = _lower_keys(value)
    return str(_first(turn, _ROLE_KEYS)).lower() in _ROLES and any(
        key in turn for key in (*_CONTENT_KEYS, "tool_calls")
    )


def clean(text: str) -> str:
    """Text without what depends on the system that saved it: line ends, decomposed accents, space around it."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n").strip())


def conversation(turns: list[Any], images: list[Any], folder: Path | None) -> tuple[list[Message], list[Picture]]:
    """Messages, and one picture for each of their image parts.

    `images` fill the parts that name none and the `<image>` marks, in order; with neither, they open the first
    user turn. A bare list of strings is taken as turns that alternate, the user's first.
    """
    if all(isinstance(turn, str) for turn in turns):
        turns = [{"role": ("user", "assistant")[at % 2], "content": turn} for at, turn in enumerate(turns)]
    messages = [_message(turn, split_marks=bool(images)) for turn in turns]
    slots = [part for message in messages for part in message["content"] if part["type"] == "image"]
    empty = [part for part in slots if part["source"] is None]
    if images and not slots:
        empty = slots = [{"type": "image"} for _ in images]
        first = next((message for message in messages if message["role"] == "user"), None)
        if first is None:
            messages.insert(0, first := {"role": "user", "content": []})
        first["content"] = [*slots, *first["content"]]
    if len(empty) != len(images):
        raise BadRow(f"the turns have places for {len(empty)} images, but the row has {len(images)}. Make them agree")
    for part, image in zip(empty, images, strict=True):
        part["source"] = image
    pictures = [_picture(part.pop("source"), folder) for part in slots]
    return [message for message in messages if message["content"] or "tool_calls" in message], pictures


def _message(turn: Any, *, split_marks: bool) -> Message:
    if not isinstance(turn, dict):
        raise BadRow('a turn is not a mapping. Write each as {"role": ..., "content": ...}')
    turn = _lower_keys(turn)
    role = _first(turn, _ROLE_KEYS)
    if str(role).strip().lower() not in _ROLES:
        found = "no role" if role is None else f"the role {str(role)[:40]!r}"
        raise BadRow(f"a turn has {found}. Use system, user, assistant or tool")
    if not any(key in turn for key in (*_CONTENT_KEYS, "tool_calls")):
        raise BadRow('a turn has no content. Write each as {"role": ..., "content": ...}')
    content = _first(turn, _CONTENT_KEYS)
    items = content if isinstance(content, list) else [] if content is None else [content]
    message = {
        "role": _ROLES[str(role).strip().lower()],
        "content": [part for item in items for part in _parts(item, split_marks)],
        **{key: turn[key] for key in _KEPT_KEYS if turn.get(key)},
    }
    if calls := turn.get("tool_calls"):
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _parts(item: Any, split_marks: bool) -> list[dict[str, Any]]:
    if isinstance(item, dict):
        kind = item.get("type") or ("text" if "text" in item else None)
        if kind in ("image", "image_url", "input_image"):
            return [{"type": "image", "source": _first(item, ("image", "image_url", "url", "path"))}]
        if kind not in ("text", "input_text", "output_text"):
            raise BadRow(f"a turn has a part of type {str(kind)[:40]!r}. Keep only text and images")
        item = item.get("text") or ""
    if not isinstance(item, str | int | float):
        raise BadRow("a turn's content is not text. Give a string, or a list of text and image parts")
    parts: list[dict[str, Any]] = []
    for at, text in enumerate(_IMAGE_MARK.split(str(item)) if split_marks else [str(item)]):
        parts += [{"type": "image", "source": None}] * bool(at)
        parts += [{"type": "text", "text": clean(text)}] * bool(text.strip())
    return parts


def _tool_call(call: Any) -> Any:
    """OpenAI's logs hold the arguments as a JSON string; templates want a mapping."""
    try:
        return {**call, "function": {**call["function"], "arguments": parse_json(call["function"]["arguments"])}}
    except (KeyError, TypeError, ValueError):
        return call


def _picture(image: Any, folder: Path | None) -> Picture:
    if isinstance(image, dict):
        image = _first(image, ("bytes", "path", "url"))
    if isinstance(image, str) and image.startswith("data:"):
        try:
            image = base64.b64decode(image.partition(",")[2])
        except (binascii.Error, ValueError):
            raise BadRow("an image's data: URI is not valid base64. Correct the row, or remove it") from None
    if isinstance(image, bytes):
        return Picture(hashlib.sha256(image).hexdigest(), image)
    if not isinstance(image, str):
        raise BadRow("an image is neither a path nor bytes. Correct the row, or set image_column to false")
    if "://" in image:
        raise BadRow(
            "an image is a URL, and none is ever fetched. Download it and give its path, or set image_column to false"
        )
    if folder is None:
        raise BadRow("an image is a path, which a hub set may not name. Download the set and give its folder as path")
    return Picture(image, folder / image.strip().replace("\\", "/"))


def _lower_keys(mapping: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in mapping.items()}


def _first(mapping: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((mapping[key] for key in keys if mapping.get(key) is not None), None)
