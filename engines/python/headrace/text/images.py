"""Takes a prompt's images from their marks in its text to their embeddings among its tokens."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from headrace.contracts.errors import ConfigError, GenerationError, InvalidRequestError
from headrace.contracts.extras import has_pytorch, needs
from headrace.contracts.image import PromptImage
from headrace.contracts.tokenizer import Message, Tokenizer
from headrace.text.chat import render_chat
from headrace.text.request import IMAGE_MARKS, LEFT_OUT, MOST_IMAGES, Chat, Image, image_mark
from headrace.vision.files import ImageError

if TYPE_CHECKING:
    from headrace.vision.vision import ImageFile, Vision

MAX_REQUEST_BYTES = 64 << 20  # Of all images, which URLs could otherwise make gigabytes.
_MARKDOWN_IMAGE = re.compile(r"!\[\]\(([^()]*)\)")  # As TGI finds them.


class PromptImages:
    """The images of one prompt. `render` or `expand_markdown` comes first, and `encode` only if the prompt fits."""

    def __init__(self, vision: "Vision | None", tokenizer: Tokenizer, field: str, owner: str = "") -> None:
        self._vision, self._tokenizer, self._field, self._owner = vision, tokenizer, field, owner
        self.files: list[tuple[int, ImageFile]] = []  # With each one's number in the request, in the prompt's order.

    def render(self, chat: Chat) -> str:
        """As `render_chat`, with each image's tokens spelt out."""
        if notes := self._open(chat.images):
            chat = replace(chat, messages=[_with_notes(message, notes) for message in chat.messages])
        rendered = render_chat(self._tokenizer, chat, self._field)
        return self._expanded(rendered) if self.files else rendered

    def expand_markdown(self, text: str) -> str:
        """TGI's `![](URL)`, which is plain text to a model that takes no images."""
        if not (urls := _MARKDOWN_IMAGE.findall(text) if self._vision else []):
            return text
        self._open([*map(Image, urls)])
        marks = map(image_mark, range(len(urls)))
        return self._expanded(_MARKDOWN_IMAGE.sub(lambda _: next(marks), text))

    def encode(self, token_ids: Sequence[int]) -> tuple[tuple[int, ...], tuple[PromptImage, ...]]:
        """Also returns the ids that the model looks up."""
        assert self._vision
        ids, images, counts = np.array(token_ids), [], []
        for number, file in self.files:
            with self._blaming(number):
                counts.append(self._vision.describe(file).num_tokens)
        places = np.flatnonzero(ids == self._vision.start().token_id)
        if len(places) != sum(counts):
            message = f"`{self._field}` spells an image's token without an image, or is cut within an image."
            raise InvalidRequestError(message, self._field)
        known = {number: self._vision.encoded_before(file) for number, file in self.files}  # A new one may evict these.
        for (number, file), positions in zip(self.files, np.split(places, np.cumsum(counts)[:-1]), strict=True):
            with self._blaming(number):
                encoded = known[number] or self._vision.encode(file)
            features = np.frombuffer(encoded.features, np.float32).reshape(len(positions), -1, encoded.hidden_size)
            offsets = None if encoded.rope_offsets is None else np.array(encoded.rope_offsets)
            digest = hashlib.sha256(encoded.features + repr(encoded.rope_offsets).encode()).digest()
            images.append(PromptImage(file.digest, digest, positions, features, offsets, encoded.is_bidirectional))
            ids[positions] = encoded.lookup_id
        return tuple(ids.tolist()), tuple(images)

    def _open(self, images: Sequence[Image]) -> dict[str, str]:
        """Fills `files`. Returns, by their marks, a note for each image of a tool's that has to be left out."""
        notes: dict[str, str] = {}
        limit = min(self._vision.max_images, MOST_IMAGES) if self._vision else MOST_IMAGES
        of_tools = [number for number, image in enumerate(images) if image.is_tool_result]
        if (count := len(images) - len(of_tools)) > limit:
            raise InvalidRequestError(f"`{self._field}` has {count} images; the limit is {limit}.", self._field)
        too_old = of_tools[: max(0, len(images) - limit)]

        @contextmanager
        def noting(number: int) -> Iterator[None]:
            with self._blaming(number):
                try:
                    yield
                except ImageError as error:
                    if number not in of_tools:
                        raise
                    notes[image_mark(number)] = LEFT_OUT.format("An image", error)

        for number, image in enumerate(images):
            with noting(number):
                self.files.append((number, self._open_file(image, f"only {limit} are taken" * (number in too_old))))
        for number, file in self.files:  # Only now, so that no limit is found broken after an image was decoded.
            with noting(number):
                self._describe(file)
        self.files = [(number, file) for number, file in self.files if image_mark(number) not in notes]
        return notes

    def _open_file(self, image: Image, obstacle: str) -> "ImageFile":
        if obstacle or not self._vision:
            raise ImageError(obstacle or "this model takes only text")
        file = self._vision.open(image.url, image.is_low_detail, self._owner)
        if sum(len(own.data) for _, own in self.files) + len(file.data) > MAX_REQUEST_BYTES:
            raise ImageError(f"with those before it, it has more than the limit of {MAX_REQUEST_BYTES} bytes")
        return file

    def _describe(self, file: "ImageFile") -> None:
        assert self._vision
        try:
            self._vision.start()
        except ConfigError as error:
            cause = "cannot be loaded" if has_pytorch() else needs("torch")
            raise ImageError(f"this model takes only text, since its vision tower {cause}") from error
        self._vision.describe(file)

    def _expanded(self, rendered: str) -> str:
        """The template has written its placeholder for each image of the user's. Any other is still a mark."""
        assert self._vision
        placeholder, files = self._vision.start().placeholder, {image_mark(n): (n, file) for n, file in self.files}
        placed = iter([mark for mark in files if mark not in rendered])
        found = re.findall(pattern := f"{re.escape(placeholder)}|{IMAGE_MARKS.pattern}", rendered)
        marks = [next(placed, "") if own == placeholder else own for own in found]
        if sorted(marks) != [*files]:
            message = f"The prompt does not get one {placeholder} for each image in `{self._field}`."
            raise InvalidRequestError(f"{message} The chat template may not take images.", self._field)
        self.files, texts = [files[mark] for mark in marks], []
        for own, (number, file) in zip(found, self.files, strict=True):
            with self._blaming(number):
                text = self._vision.describe(file).text
            texts.append(text if own == placeholder else self._markup(placeholder).replace(placeholder, text))
        return re.sub(pattern, lambda _: texts.pop(0), rendered)

    def _markup(self, placeholder: str) -> str:
        """The placeholder, with what the chat template writes around it."""
        parts = [{"type": "text", "text": "\ue000"}, {"type": "image"}, {"type": "text", "text": "\ue001"}]
        with suppress(InvalidRequestError):
            rendered = self._tokenizer.render_chat([{"role": "user", "content": parts}], {})
            if placeholder in (between := rendered.partition("\ue000")[2].partition("\ue001")[0]):
                return between
        return placeholder

    @contextmanager
    def _blaming(self, number: int) -> Iterator[None]:
        which = f"Image {number + 1} in `{self._field}`"
        try:
            yield
        except ImageError as error:
            raise InvalidRequestError(f"{which} is refused: {error}.", self._field) from error
        except (GenerationError, ConfigError) as error:
            raise GenerationError(f"{which} could not be encoded: {error}.") from error


def _with_notes(message: Message, notes: Mapping[str, str]) -> Message:
    content = IMAGE_MARKS.sub(lambda mark: f"\n{notes[mark[0]]}\n" if mark[0] in notes else mark[0], message["content"])
    return message if content == message["content"] else {**message, "content": content.strip("\n")}
