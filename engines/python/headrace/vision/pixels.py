"""Decodes an image file into the RGB picture that a person would see."""

import io

import numpy as np
from PIL import Image, ImageOps

from headrace.vision.files import ImageError

MAX_PIXELS = 1 << 26
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")  # Pillow has more, and runs a program for some.
_LOW_DETAIL_SIZE = 512, 512


def open_image(data: bytes) -> Image.Image:
    """Reads only the header."""
    too_large = ImageError(f"it has more than the limit of {MAX_PIXELS} pixels, so shrink it first")
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception as error:  # Each format's reader fails in its own way.
        if data[4:11] == b"ftyphei":
            raise ImageError("it is a HEIC photo, which has to be exported as JPEG first") from error
        raise ImageError(f"it is damaged, or in none of the formats {', '.join(_FORMATS)}") from error
    if image.width * image.height > MAX_PIXELS:
        raise too_large
    return image


def decode_image(data: bytes, is_low_detail: bool) -> Image.Image:
    """Upright, on white where it is transparent, and of an animation the first frame."""
    image = open_image(data)
    try:
        image = _as_rgb(ImageOps.exif_transpose(image))
    except Exception as error:
        raise ImageError("it is damaged or incomplete") from error
    if is_low_detail:
        image.thumbnail(_LOW_DETAIL_SIZE)
    return image


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255, which leaves a white picture.
        levels = np.nan_to_num(np.asarray(image, np.float32)) * (255 if image.mode == "F" else 1 / 257)
        image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
