"""The many ways in which clients ask for structured output."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from headrace.contracts.errors import InvalidRequestError
from headrace.dialects.parsing import quote, read_json
from headrace.text.request import Constraint

_Schema = dict[str, Any] | str | bool
_Choices = Annotated[list[str], Meta(min_length=1)]


class _NamedSchema(Struct):
    schema: _Schema


class ResponseFormat(Struct):
    """OpenAI's `response_format` and TGI's `grammar`. The Responses and Anthropic APIs put `schema` at this level."""

    type: Literal["text", "json", "json_object", "json_schema", "regex"]
    json_schema: _NamedSchema | None = None
    schema: _Schema | None = None
    value: _Schema | None = None

    def constraint(self, field: str) -> Constraint | None:
        if self.type == "text":
            return None
        if self.type == "regex":
            if not isinstance(self.value, str):
                raise InvalidRequestError(f"`{field}` of type regex needs a pattern as its `value`.", field)
            return Constraint("regex", self.value, field)
        value = self.value
        if self.type == "json_schema" and isinstance(value, dict):  # TGI puts a name beside the schema.
            value = value.get("schema", value)
        given = (self.json_schema and self.json_schema.schema, self.schema, value)
        schema = next((candidate for candidate in given if candidate is not None), None)
        if schema is None and self.type == "json_schema":
            raise InvalidRequestError(f"`{field}` of type json_schema needs a `schema`.", field)
        return _json({"type": "object"} if schema is None else schema, field)


class _StructuredOutputs(Struct):
    json: _Schema | None = None
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: None = None  # This and the next two are refused if set.
    whitespace_pattern: None = None
    disable_any_whitespace: bool | None = None


class StructuredOutputFields(Struct, kw_only=True):
    response_format: ResponseFormat | None = None
    grammar: ResponseFormat | str | None = None
    json_schema: _Schema | None = None
    structured_outputs: _StructuredOutputs | None = None
    guided_json: _Schema | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None

    def constraint(self) -> Constraint | None:
        nested = self.structured_outputs or _StructuredOutputs()
        if nested.disable_any_whitespace:
            raise InvalidRequestError("`disable_any_whitespace` is not supported.", "structured_outputs")
        given: list[tuple[str, Any, Any]] = [
            ("response_format", None, self.response_format),
            ("grammar", "grammar", self.grammar or None),
            ("json_schema", "json", self.json_schema),
            ("structured_outputs", "json", {"type": "object"} if nested.json_object else None),
        ]
        for kind in ("json", "regex", "choice", "grammar"):
            given += [("structured_outputs", kind, getattr(nested, kind))]
            given += [(f"guided_{kind}", kind, getattr(self, f"guided_{kind}"))]
        first, second, *_ = [*filter(None, (_constraint(*option) for option in given)), None, None]
        if first and second:
            message = f"`{first.field}` and `{second.field}` both constrain the answer. Give one constraint."
            raise InvalidRequestError(message, second.field)
        return first


def _constraint(field: str, kind: Any, value: Any) -> Constraint | None:
    if value is None or isinstance(value, ResponseFormat):
        return value.constraint(field) if value else None
    return _json(value, field) if kind == "json" else Constraint(kind, value, field)


def _json(given: Any, field: str) -> Constraint:
    try:
        schema = read_json(given.encode()) if isinstance(given, str) else given
    except InvalidRequestError:
        schema = None
    if schema is not True and not isinstance(schema, dict):
        raise InvalidRequestError(f"`{field}` needs a JSON Schema, not {quote(given)}.", field)
    return Constraint("json", {} if schema is True else schema, field)
