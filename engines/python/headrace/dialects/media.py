"""Collects a chat's images as its messages are read, and leaves a mark in the text for each."""

from collections.abc import Iterable

from msgspec import Struct

from headrace.contracts.errors import InvalidRequestError
from headrace.dialects.parsing import quote
from headrace.text.request import IMAGE_MARKS, LEFT_OUT, MOST_IMAGES, Image, image_mark


class ImageUrl(Struct):
    url: str
    detail: str | None = None


class ContentPart(Struct):
    """Of OpenAI's chats and responses."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None
    detail: str | None = None


class Media:
    def __init__(self, field: str) -> None:
        self.images: list[Image] = []
        self._field = field

    def text_of(self, part: ContentPart, is_tool_result: bool) -> str:
        """For a part that is not text."""
        if part.type not in ("image_url", "input_image") or part.image_url is None:
            return self.unsupported(part.type, is_tool_result)
        given = part.image_url if isinstance(part.image_url, ImageUrl) else ImageUrl(part.image_url, part.detail)
        return self.mark(Image(given.url, given.detail == "low", is_tool_result))

    def mark(self, image: Image) -> str:
        if len(self.images) == MOST_IMAGES and image.is_tool_result:
            return LEFT_OUT.format("An image", f"only {MOST_IMAGES} are taken")
        if len(self.images) == MOST_IMAGES:
            raise InvalidRequestError(f"`{self._field}` has more than the limit of {MOST_IMAGES} images.", self._field)
        self.images.append(image)
        return image_mark(len(self.images) - 1)

    def unsupported(self, kind: str, is_tool_result: bool) -> str:
        if is_tool_result:
            return LEFT_OUT.format("An image" if "image" in kind else "A file", "this model takes only text")
        message = f"`{self._field}` has a content part of type {quote(kind)}."
        raise InvalidRequestError(f"{message} A model takes only text, or images by their data or URL.", self._field)


def joined(texts: Iterable[str]) -> str:
    """A line break goes between two texts, and nothing beside an image."""
    pieces: list[str] = []
    for text in texts:
        is_apart = pieces and not IMAGE_MARKS.search(pieces[-1][-1:] + text[:1])
        pieces += ["\n", text] if is_apart else [text]
    return "".join(pieces)
