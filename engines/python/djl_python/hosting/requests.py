"""Turns an HTTP request into an Input."""

import email.parser
import email.policy
from urllib.parse import parse_qsl

from djl_python.inputs import BATCH_KEY, Input
from headrace.dialects.call import HttpCall
from headrace.dialects.djl.payloads import FORM
from headrace.dialects.parsing import looks_like_json, media_type

_ATTRIBUTES = "x-amzn-sagemaker-custom-attributes"
_MAX_FIELDS = 1000


def input_of(call: HttpCall) -> Input:
    """Raises ValueError for a form that cannot be read."""
    inputs = Input()
    attributes = (part.partition("=") for part in call.header(_ATTRIBUTES).split(";"))
    given = {**{name.strip(): value.strip() for name, equals, value in attributes if equals}, **call.headers}
    # A client must not be able to make its request look like a batch.
    inputs.properties = {k: v for k, v in given.items() if k.lower() != "batch_size" and not BATCH_KEY.match(k)}
    for name, value in [*_pairs(call.query.encode()), *_fields(call)]:
        inputs.content.add(name, bytearray(value))
    return inputs


def _fields(call: HttpCall) -> list[tuple[str, bytes]]:
    content_type, body = call.header("content-type"), call.body
    kind = media_type(content_type)
    if kind == FORM and b"=" in body and not looks_like_json(body):  # curl labels any body as a form.
        return _pairs(body)
    if kind != "multipart/form-data":
        return [("data", body)]
    if body.count(b"\r\n--") > _MAX_FIELDS:
        raise ValueError(f"A form may have at most {_MAX_FIELDS} fields.")
    head = b"Content-Type: " + content_type.encode() + b"\r\n\r\n"
    form = email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(head + body)
    if form.defects or not form.is_multipart():
        raise ValueError("The body is not the multipart form that its content type says.")
    named = ((part["content-disposition"], part.get_payload(decode=True)) for part in form.iter_parts())
    return [
        (header.params.get("name", "data") if header else "data", data)
        for header, data in named
        if isinstance(data, bytes)
    ]


def _pairs(data: bytes) -> list[tuple[str, bytes]]:
    pairs = parse_qsl(data.decode("latin-1"), keep_blank_values=True, encoding="latin-1", max_num_fields=_MAX_FIELDS)
    return [(name.encode("latin-1").decode(errors="replace"), value.encode("latin-1")) for name, value in pairs]
