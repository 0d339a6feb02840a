"""OpenAI's transcriptions and translations."""

import html
import re
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import FormParser, parse_options_header

from headrace.contracts.errors import InvalidRequestError
from headrace.dialects.call import Framing, HttpCall
from headrace.dialects.parsing import read_fields, read_text, refuse_unsupported

_MAX_PARTS = 64
_UNSUPPORTED = {
    "stream": ("false", "False"),
    "timestamp_granularities": ("segment",),
    "chunking_strategy": ("auto",),
    **dict.fromkeys(("include", "known_speaker_names", "known_speaker_references"), ()),
}


class Form(Struct):
    file: bytes
    language: str | None = None
    prompt: Annotated[str, Meta(max_length=100_000)] = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: Annotated[float, Meta(ge=0, le=1)] = 0


@dataclass(frozen=True, slots=True)
class Segment:
    """Under OpenAI's names. From `temperature` on they describe the whole window of 30 seconds."""

    seek: int  # The window's start, in hundredths of a second.
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(frozen=True, slots=True)
class Transcription:
    language: str  # Its name, such as "english".
    seconds: float
    segments: list[Segment]

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()


def read_form(call: HttpCall) -> Form:
    fields: dict[str, Any] = {}
    parts = _parts(call)
    if not any(name == "file" and value for name, value in parts):
        raise InvalidRequestError("The form needs the recording as `file`. In curl: -F file=@talk.mp3", "file")
    for name, value in parts:
        fields[name] = value if name == "file" else read_text(value) or None
        refuse_unsupported({name: fields[name]}, _UNSUPPORTED)
    if isinstance(fields.get("temperature"), str):
        try:
            fields["temperature"] = float(fields["temperature"])
        except ValueError:
            raise InvalidRequestError("`temperature` must be a number.", "temperature") from None
    return read_fields(fields, Form)


def write_answer(form: Form, result: Transcription, task: str) -> tuple[dict[str, str], bytes]:
    """The headers and the body."""
    if form.response_format in ("json", "verbose_json"):
        answer: dict[str, Any] = {"text": result.text, "usage": {"type": "duration", "seconds": round(result.seconds)}}
        if form.response_format == "verbose_json":
            segments = [{"id": number, **asdict(segment)} for number, segment in enumerate(result.segments)]
            answer |= {"task": task, "language": result.language, "duration": result.seconds, "segments": segments}
        return Framing.JSON.headers, msgspec.json.encode(answer)
    if form.response_format == "text":
        return {"content-type": "text/plain; charset=utf-8"}, f"{result.text}\n".encode()
    is_vtt = form.response_format == "vtt"
    cues = (_cue(number, segment, is_vtt) for number, segment in enumerate(result.segments, start=1))
    kind = "text/vtt" if is_vtt else "text/plain"
    return {"content-type": f"{kind}; charset=utf-8"}, ("WEBVTT\n\n" * is_vtt + "".join(cues)).encode()


def _cue(number: int, segment: Segment, is_vtt: bool) -> str:
    """An empty line or an arrow would end the cue, and WebVTT reads tags."""
    text = " ".join(segment.text.split())
    text = html.escape(text, quote=False) if is_vtt else re.sub(r"-+>", "->", text)
    times = " --> ".join(_time(seconds, "." if is_vtt else ",") for seconds in (segment.start, segment.end))
    return f"{times}\n{text}\n\n" if is_vtt else f"{number}\n{times}\n{text}\n\n"


def _time(seconds: float, point: str) -> str:
    minutes, millis = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{millis // 1000:02}{point}{millis % 1000:03}"


def _parts(call: HttpCall) -> list[tuple[str, bytes]]:
    """Each part's name, without the brackets that mark a list, and its contents."""
    parts: list[tuple[str, bytes]] = []

    def add(part: Any) -> None:
        if len(parts) == _MAX_PARTS:
            raise InvalidRequestError(f"The form has more than the limit of {_MAX_PARTS} parts.")
        value = part.file_object.getvalue() if hasattr(part, "file_object") else part.value or b""
        parts.append((part.field_name.decode(errors="replace").removesuffix("[]"), value))

    kind, options = parse_options_header(call.header("content-type"))
    if kind.lower() != b"multipart/form-data" or b"boundary" not in options:
        raise InvalidRequestError("This route takes a multipart form, with the recording as `file`.", "file")
    try:
        in_memory: Any = {"MAX_MEMORY_FILE_SIZE": len(call.body)}
        parser = FormParser("multipart/form-data", add, add, boundary=options[b"boundary"], config=in_memory)
        parser.write(call.body)
        parser.finalize()
    except FormParserError as error:
        raise InvalidRequestError(f"The form cannot be read: {error}") from error
    return parts
