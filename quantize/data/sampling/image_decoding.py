"""Decodes an image's pixels as a viewer shows them, in bounded memory."""

import io
import math
import warnings
from collections.abc import Sequence
from pathlib import Path

from PIL import ExifTags, Image, ImageOps

from quantize.data.rows import ImageSource
from quantize.errors import QuantizeError

# Pillow also reads formats that start other programs (EPS).
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_MOST_PIXELS = 2**24  # a larger image is shrunk before the model's processor sees it
_MOST_PIXELS_IN_A_ROW = 2**26
_MOST_BYTES_TO_DECODE = 2**29
_COPIES_TO_DECODE = {"WEBP": 4, "TIFF": 2}  # Their libraries hold buffers of their own.
_MOST_ELONGATION = 500  # A processor that enlarges the short side would make a longer image huge.
_STRIP_PIXELS = 2**20


def open_images(images: Sequence[ImageSource], where: object) -> list[Image.Image]:
    """Open one row's images in RGB: upright, on white where they are transparent, and shrunk if they are huge."""
    most_pixels = min(_MOST_PIXELS, _MOST_PIXELS_IN_A_ROW // len(images))
    return [_open(image.content, most_pixels, where) for image in images]


def _open(content: Path | bytes, most_pixels: int, where: object) -> Image.Image:
    source = io.BytesIO(content) if isinstance(content, bytes) else content
    name = "the image" if isinstance(content, bytes) else content
    too_large = QuantizeError(f"{where}: {name} is too large to decode. Shrink it to {_MOST_PIXELS:,} pixels or fewer.")
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(source, formats=_FORMATS) as file,
        ):
            if max(file.size) > _MOST_ELONGATION * min(file.size):
                raise QuantizeError(
                    f"{where}: {name} is {file.width:,} x {file.height:,} pixels, and one side may be only "
                    f"{_MOST_ELONGATION} times the other. Crop it, or remove the row."
                )
            # A progressive JPEG is held at its full size, in two bytes for each sample, however small it is decoded.
            held_bytes = 2 * len(file.getbands()) * file.width * file.height if file.info.get("progressive") else 0
            if (factor := _shrinking_factor(file, most_pixels)) > 1:
                file.draft(None, (file.width // factor, file.height // factor))  # JPEG can decode fewer pixels.
            if held_bytes + _bytes_to_decode(file) > _MOST_BYTES_TO_DECODE:
                raise too_large
            image = _on_white(file, _shrinking_factor(file, most_pixels))
            image.getexif()[ExifTags.Base.Orientation] = file.getexif().get(ExifTags.Base.Orientation, 1)
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError) as error:
        reason = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise QuantizeError(
            f"{where}: cannot read {name} ({reason}). Images must be one of {', '.join(_FORMATS)}, "
            "and a path is relative to the file that names it."
        ) from None
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _shrinking_factor(image: Image.Image, most_pixels: int) -> int:
    return math.ceil(math.sqrt(image.width * image.height / most_pixels))


def _bytes_to_decode(file: Image.Image) -> int:
    bytes_in_a_pixel = 1 if file.mode in ("1", "L", "P") else 4
    return file.width * file.height * bytes_in_a_pixel * _COPIES_TO_DECODE.get(file.format or "", 1)


def _on_white(file: Image.Image, factor: int) -> Image.Image:
    """Convert and shrink a strip at a time, so that no second image of the full size is made."""
    file.load()
    image = Image.new("RGB", (math.ceil(file.width / factor), math.ceil(file.height / factor)))
    rows = factor * math.ceil(_STRIP_PIXELS / (factor * file.width))
    for top in range(0, file.height, rows):
        strip = file.crop((0, top, file.width, min(top + rows, file.height)))
        if strip.mode.startswith("I;16"):  # Pillow's conversion would clip 16-bit greys to white.
            strip = strip.convert("I").point(lambda grey: grey / 257)
        strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        image.paste(strip.convert("RGB").reduce(factor), (0, top // factor))
    return image
