"""The images of a conversation: where each goes, and what it is."""

import base64
import binascii
import hashlib
import re
from pathlib import Path
from typing import Any

from quantize.data.fields.values import first
from quantize.data.rows import BadRow, ImageSource, Message

_IMAGE_MARK = re.compile(r"\n?<image>\n?")


def place_images(
    messages: list[Message], images: list[Any], folder: Path | None
) -> tuple[list[Message], list[ImageSource]]:
    """The messages, and one image for each of their image parts.

    `images` fill the parts that name none and the `<image>` marks, in order; with neither, they open the first
    user turn.
    """
    if images:
        messages = [{**one, "content": [new for part in one["content"] for new in _split(part)]} for one in messages]
    slots = [part for message in messages for part in message["content"] if part["type"] == "image"]
    empty = [part for part in slots if part["source"] is None]
    if images and not slots:
        empty = slots = [{"type": "image"} for _ in images]
        user = next((message for message in messages if message["role"] == "user"), None)
        if user is None:
            user = {"role": "user", "content": []}
            messages.insert(sum(message["role"] == "system" for message in messages[:1]), user)
        user["content"] = [*slots, *user["content"]]
    if len(empty) != len(images):
        raise BadRow(f"the turns have places for {len(empty)} images, but the row has {len(images)}. Make them agree")
    for part, image in zip(empty, images, strict=True):
        part["source"] = image
    return messages, [_image(part.pop("source"), folder) for part in slots]


def without_images(messages: list[Message]) -> list[Message]:
    texts = ({**one, "content": [part for part in one["content"] if part["type"] == "text"]} for one in messages)
    return [one for one in texts if one["content"] or "tool_calls" in one or "reasoning_content" in one]


def _split(part: dict[str, Any]) -> list[dict[str, Any]]:
    if part["type"] != "text":
        return [part]
    parts: list[dict[str, Any]] = []
    for at, text in enumerate(_IMAGE_MARK.split(part["text"])):
        parts += [{"type": "image", "source": None}] * bool(at)
        parts += [{"type": "text", "text": text.strip()}] * bool(text.strip())
    return parts


def _image(image: Any, folder: Path | None) -> ImageSource:
    if isinstance(image, dict):
        image = first(image, ("bytes", "path", "url"))
    if isinstance(image, str) and image.startswith("data:"):
        try:
            image = base64.b64decode(image.partition(",")[2])
        except (binascii.Error, ValueError):
            raise BadRow("an image's data: URI is not valid base64. Correct the row, or remove it") from None
    if isinstance(image, bytes):
        return ImageSource(hashlib.sha256(image).hexdigest(), image)
    if not isinstance(image, str):
        raise BadRow("an image is neither a path nor bytes. Correct the row, or set image_column to false")
    if "://" in image:
        raise BadRow(
            "an image is a URL, and none is ever fetched. Download it and give its path, or set image_column to false"
        )
    if folder is None:
        raise BadRow("an image is a path, which a hub set may not name. Download the set and give its folder as path")
    return ImageSource(image, folder / image.strip().replace("\\", "/"))
