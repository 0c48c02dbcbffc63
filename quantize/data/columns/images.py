"""Places a row's images in its conversation."""

import base64
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantize.data.apis.turns import is_empty
from quantize.data.fields.values import first
from quantize.data.rows import BadRow, ImageSource, Message

_IMAGE_MARK = re.compile(r"\n?<image>\n?")


def place_images(
    messages: list[Message], images: list[Any], folder: Path | None
) -> tuple[list[Message], list[ImageSource]]:
    """Return the messages, and the source of each of their image parts.

    `images` fill the parts that name none and the `<image>` marks in order, or else open the first user turn.
    """
    if images:
        messages = [{**message, "content": list(_split_at_marks(message["content"]))} for message in messages]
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
    return messages, [_image_source(part.pop("source"), folder) for part in slots]


def without_images(messages: list[Message]) -> list[Message]:
    texts = ({**turn, "content": [part for part in turn["content"] if part["type"] == "text"]} for turn in messages)
    return [turn for turn in texts if not is_empty(turn)]


def _split_at_marks(parts: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for part in parts:
        if part["type"] != "text":
            yield part
            continue
        for at, text in enumerate(_IMAGE_MARK.split(part["text"])):
            if at:
                yield {"type": "image", "source": None}
            if text.strip():
                yield {"type": "text", "text": text.strip()}


def _image_source(image: Any, folder: Path | None) -> ImageSource:
    if isinstance(image, dict):
        image = first(image, ("bytes", "path", "url"))
    if isinstance(image, str) and image.startswith("data:"):
        try:
            image = base64.b64decode(image.partition(",")[2])
        except ValueError:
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
