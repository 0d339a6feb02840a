"""`python -m headrace.dialects.openapi` prints the description of every route, from the types that parse them."""

import json
import re
from importlib.metadata import version
from typing import Any

import msgspec

from headrace.dialects import infill, kserve, messages, rerank, tei, tgi, tokenizing
from headrace.dialects.anthropic.request import AnthropicConversation, AnthropicFields
from headrace.dialects.djl import lmi_request
from headrace.dialects.openai import chat, completions, embeddings, responses_request, transcription


class LmiBody(lmi_request.Body, kw_only=True):
    parameters: lmi_request.LmiParameters | None = None  # type: ignore[assignment]


_CHAT = (messages.Conversation, chat.Fields)
_ANY_DIALECT: list[tuple[type, ...]] = [(LmiBody,), _CHAT, (completions.Fields,)]
# A route's body matches one of a list of choices, and a choice has the fields of all its types.
_BODIES: dict[str, tuple[str, list[tuple[type, ...]]]] = {
    "/invocations": ("Call the only model, in the dialect of the body", _ANY_DIALECT),
    "/predictions/{model}": ("Call a model, in the dialect of the body", _ANY_DIALECT),
    "/models/{model}/invoke": ("Call a model, as SageMaker does", _ANY_DIALECT),
    "/": ("TGI: generate, streamed or not", [(tgi.Body,)]),
    "/generate": ("TGI: generate", [(tgi.Body,)]),
    "/generate_stream": ("TGI: generate a stream", [(tgi.Body,)]),
    "/tokenize": ("List a text's tokens", [(tokenizing.Text,), (messages.Conversation,)]),
    "/detokenize": ("Turn tokens into text", [(tokenizing.Tokens,)]),
    "/embed": ("TEI: embed texts", [(tei.Embed,)]),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), ("Rerank texts", [(rerank.Rerank,), (tei.Rerank,)])),
    **dict.fromkeys(("/score", "/v1/score"), ("vLLM: score pairs of texts", [(rerank.Score,)])),
    "/v1/audio/transcriptions": ("OpenAI: transcribe speech", [(transcription.Form,)]),
    "/v1/audio/translations": ("OpenAI: translate speech into English", [(transcription.Form,)]),
    "/chat_tokenize": ("TGI: list a chat's tokens", [(messages.Conversation,)]),
    "/infill": ("llama.cpp: fill in the middle of a text", [(infill.Fields,)]),
    "/v1/completions": ("OpenAI: complete a text", [(completions.Fields,)]),
    "/v1/chat/completions": ("OpenAI: answer a chat", [_CHAT]),
    "/v1/responses": ("OpenAI: create a response", [(responses_request.Fields,)]),
    "/v1/embeddings": ("OpenAI: embed texts", [(embeddings.Fields,)]),
    "/v1/messages": ("Anthropic: answer a chat", [(AnthropicConversation, AnthropicFields)]),
    "/v1/messages/count_tokens": ("Anthropic: count a chat's tokens", [(AnthropicConversation,)]),
    "/v2/models/{model}/infer": ("KServe: run tensors through a model", [(kserve.Body,)]),
    "/v2/models/{model}/versions/{version}/infer": ("KServe: the same for one version", [(kserve.Body,)]),
}
_PAGE = "limit# next_page_token#"
_QUEUE = "batch_size# max_batch_delay# max_idle_time# job_queue_size#"
_WORKERS = "min_worker# max_worker# device"
_REGISTRATION = f"url! model_name model_version engine {_WORKERS} {_QUEUE} synchronous?"
# The frontend's own routes, with their query parameters: # is a number, ? a flag, and ! required.
_OTHERS = [
    ("get /ping", "The health of the server and its models", ""),
    ("get /", "TGI: health", ""),
    ("get /health", "TGI: health", ""),
    ("get /info", "TGI: a model and its limits", "model_name"),
    ("get /metrics", "Prometheus metrics", ""),
    ("get /server/metrics", "Prometheus metrics", ""),
    ("get /console/", "The console, for a browser", ""),
    ("get /openapi.json", "This description", ""),
    ("get /api-doc/openapi.json", "This description", ""),
    ("get /docs", "A redirect to this description", ""),
    ("get /v1/models", "OpenAI: list the models and adapters", ""),
    ("get /v1/models/{model}", "OpenAI: describe a model or an adapter", ""),
    ("get /v2", "KServe: describe the server", ""),
    ("get /v2/health/live", "KServe: whether the server is up", ""),
    ("get /v2/health/ready", "KServe: whether the server is ready", ""),
    *(
        row
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")
        for row in (
            (f"get {model}", "KServe: describe a model", ""),
            (f"get {model}/ready", "KServe: whether a model is ready", ""),
        )
    ),
    ("get /models", "List the models", _PAGE),
    ("post /models", "Load a model", _REGISTRATION),
    ("get /models/{model}", "Describe a model and its workers", ""),
    ("put /models/{model}", "Scale a model", _WORKERS),
    ("delete /models/{model}", "Unload a model", ""),
    ("post /server/logging", "Set the frontend's log level", "level!"),
    *(
        row
        for adapters in ("/adapters", "/models/{model}/adapters")
        for row in (
            (f"get {adapters}", "List the adapters", _PAGE),
            (f"post {adapters}", "Load an adapter", "name! src! preload? pin?"),
            (f"get {adapters}/{{adapter}}", "Describe an adapter", ""),
            (f"post {adapters}/{{adapter}}/update", "Read an adapter's files again", "src preload? pin?"),
            (f"delete {adapters}/{{adapter}}", "Unload an adapter", ""),
        )
    ),
]


def describe() -> dict[str, Any]:
    kinds = list(dict.fromkeys(kind for _, choices in _BODIES.values() for choice in choices for kind in choice))
    references, schemas = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    paths: dict[str, dict[str, Any]] = {}
    for path, (summary, choices) in _BODIES.items():
        schema = {"anyOf": [{"allOf": [references[kinds.index(kind)] for kind in choice]} for choice in choices]}
        kind = "multipart/form-data" if path.startswith("/v1/audio/") else "application/json"
        body = {"required": True, "content": {kind: {"schema": schema}}}
        paths[path] = {"post": _operation(path, summary, "") | {"requestBody": body}}
    for route, summary, query in _OTHERS:
        method, path = route.split()
        paths.setdefault(path, {})[method] = _operation(path, summary, query)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Headrace", "version": version("headrace")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{}, {"key": []}],
    }


def _operation(path: str, summary: str, query: str) -> dict[str, Any]:
    parameters = [_parameter(name, "path", "!") for name in re.findall(r"\{(\w+)\}", path)]
    parameters += [_parameter(name, "query", mark) for name, mark in re.findall(r"(\w+)([#?!]?)", query)]
    responses = {"200": {"description": "The answer, in the route's dialect."}, "default": {"description": "An error."}}
    return {"summary": summary, "parameters": parameters, "responses": responses}


def _parameter(name: str, place: str, mark: str) -> dict[str, Any]:
    kind = {"#": "integer", "?": "boolean"}.get(mark, "string")
    return {"name": name, "in": place, "required": mark == "!", "schema": {"type": kind}}


if __name__ == "__main__":
    print(json.dumps(describe()))
