"""Writes an image as the content part that OpenAI's chats take."""

import base64
import io
from pathlib import Path
from typing import Any


def image_part(image: Any) -> dict[str, Any]:
    """From a Path, a file's bytes, or a Pillow image. A string stays a URL, so that text can never name a file."""
    if hasattr(image, "save"):
        from PIL import ImageOps

        ImageOps.exif_transpose(image).save(buffer := io.BytesIO(), "TIFF", compression="tiff_adobe_deflate")
        image = buffer.getvalue()
    data = image.read_bytes() if isinstance(image, Path) else image
    url = f"data:image/*;base64,{base64.b64encode(data).decode()}" if isinstance(data, bytes) else data
    return {"type": "image_url", "image_url": {"url": url}}
