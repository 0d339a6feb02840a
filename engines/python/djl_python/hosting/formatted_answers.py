"""Lets an output formatter write the body: token by token, or from what would have been sent."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from djl_python.outputs import as_bytes
from djl_python.request_io import Sequence, TextGenerationOutput, TextInput, Token
from headrace.contracts.errors import InvalidRequestError
from headrace.dialects.call import Answer, Framing, HttpCall, Times
from headrace.dialects.openai.answer import finish_reason, usage
from headrace.text import detokenizer
from headrace.text.transcript import Choice, Transcript

Function = Callable[..., Any]


class TokenAnswer(Answer):
    """The contract of rolling batch: the formatter is called for each token, and what it returns is sent at once."""

    framing = Framing.UNSTATED

    def __init__(self, answer: Answer, given: TextInput, function: Function, num_arguments: int) -> None:
        self.request = replace(answer.request, num_top_logprobs=answer.request.num_top_logprobs or 0)
        if len(self.request.prompts) * self.request.num_samples > 1:
            raise InvalidRequestError("This model's output formatter takes one of `inputs`, and `n` of 1.", "inputs")
        self._sequence = Sequence()
        self._output = TextGenerationOutput(given.request_id, given, sequences={0: self._sequence})
        self._function = function
        self._num_arguments = num_arguments

    def progress(self, choice: Choice, transcript: Transcript) -> bytes:
        output, sequence = self._output, self._sequence
        if not choice.pieces:
            output.input.input_text, output.input.input_ids = choice.prompt.text, list(choice.prompt.token_ids)
            if self.request.scores_prompt:
                output.prompt_tokens_details = [_token(piece.token, piece.text) for piece in choice.prompt.pieces]
            return b""
        piece = choice.pieces[-1]
        sequence.tokens.append(_token(piece.token, piece.text))
        sequence.top_tokens.append([_token(top, top.raw.decode(errors="replace")) for top in piece.token.top_logprobs])
        sequence.cumulative_log_prob += piece.token.logprob or 0.0
        sequence.finish_reason, output.finished = choice.finish and choice.finish.value, choice.finish is not None
        result = self._function(output) if self._num_arguments < 5 else self._call_with_token(choice)
        return Framing.LINES.frame(result) if isinstance(result, dict | list) else bytes(as_bytes(result or b""))

    def ending(self, transcript: Transcript) -> bytes:
        return b""

    def _call_with_token(self, choice: Choice) -> Any:
        """Calls a formatter with DJL's oldest signature, which takes the token and its details as arguments."""
        sequence, given, is_last = self._sequence, self._output.input, self._output.finished
        details = {
            "finish_reason": sequence.finish_reason,
            "tokens": self._output.get_tokens_as_dict() if is_last else None,
            "generated_tokens": len(sequence.tokens),
            "inputs": given.input_text,
            "parameters": given.parameters,
            "prompt_tokens": len(given.input_ids),
        }
        if not given.parameters.get("details"):  # Empty, as in DJL, but its examples read it all the same.
            details = _Response({}, details)
        arguments = (sequence.tokens[-1], len(sequence.tokens) == 1, is_last, details, choice.text if is_last else "")
        return self._function(*(*arguments, given.request_id)[: self._num_arguments])


class ResponseAnswer(Answer):
    """The contract of async mode: the formatter gets the whole response, or each event of a stream as `data: ...`."""

    def __init__(self, answer: Answer, call: HttpCall, function: Function) -> None:
        self.request = answer.request
        self.framing, self.keep_alive = answer.framing, answer.keep_alive
        self._answer = answer
        self._call = call
        self._function = function

    def headers(self, transcript: Transcript, times: Times) -> dict[str, str]:
        return self._answer.headers(transcript, times)

    def error_event(self, body: dict[str, Any]) -> bytes:
        return self._answer.error_event(body)

    def progress(self, choice: Choice, transcript: Transcript) -> bytes:
        return self._events(self._answer.progress(choice, transcript), choice)

    def ending(self, transcript: Transcript) -> bytes:
        data = self._answer.ending(transcript)
        if self.framing is not Framing.JSON:
            return self._events(data, transcript.choices[0])
        value, choice = json.loads(data), transcript.choices[0]
        if isinstance(value, dict) and "generated_text" in value:  # vLLM's object, which DJL would hand over.
            hidden = {"id": f"cmpl-{self._call.answer_id}", "model": self._call.model_name, "usage": usage(transcript)}
            value = _Response(
                value, hidden | _choices(value["generated_text"], choice) | {"created": self._call.created}
            )
        result = format_response(self._function, value)
        return result if isinstance(result, bytes) else self.framing.frame(result)

    def _events(self, data: bytes, choice: Choice) -> bytes:
        return b"".join(
            line + b"\n" if line.startswith(b"event: ") else self._event(line.removeprefix(b"data: ").decode(), choice)
            for line in data.split(b"\n")
            if line
        )

    def _event(self, text: str, choice: Choice) -> bytes:
        is_lmi = text.startswith('{"token"')
        if is_lmi:
            text = json.dumps(json.loads(text) | _choices(choice.pieces[-1].text, choice), ensure_ascii=False)
        result = _plain(self._function(f"data: {text}\n\n")) if text != "[DONE]" else "data: [DONE]"
        if not isinstance(result, str):
            return self.framing.frame(result) if result else b""
        payload = result.removeprefix("data: ").rstrip("\n")
        if is_lmi and result.startswith('data: {"token"') and "choices" in (event := json.loads(payload)):
            edited = event.pop("choices")[0]["text"]
            event["token"]["text"] = event["token"]["text"] if edited == choice.pieces[-1].text else edited
            return self.framing.frame(event)
        return self.framing.wrap(payload.encode()) if payload else b""


def format_response(function: Function, value: Any) -> Any:
    """A JSON value, or bytes."""
    response = _wrapped(value)
    result = function(response)
    if result is response and isinstance(response, _Response):
        response.take_edited_text()
    result = _plain(result)
    return bytes(as_bytes(result)) if isinstance(result, str | bytes | bytearray) else result


class _Response(dict[str, Any]):
    """A formatter may expect a dict, or a vLLM response object, so this is both. Hidden fields are not sent."""

    def __init__(self, fields: dict[str, Any], hidden: dict[str, Any] | None = None) -> None:
        super().__init__({name: _wrapped(value) for name, value in fields.items()})
        vars(self).update(
            _hidden={name: _wrapped(value) for name, value in (hidden or {}).items()},
            _text=fields.get("generated_text"),
        )

    def __missing__(self, name: str) -> Any:
        return self._hidden[name]

    def __getattr__(self, name: str) -> Any:
        if name not in self and name not in vars(self).get("_hidden", ()):
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name, self._hidden.get(name, default))

    def model_dump(self, **_: Any) -> "_Response":
        return self

    def model_dump_json(self, **_: Any) -> str:
        return json.dumps(self)

    def take_edited_text(self) -> None:
        if self._hidden and self._hidden["choices"][0]["text"] != self._text:
            self["generated_text"] = self._hidden["choices"][0]["text"]


def _wrapped(value: Any) -> Any:
    if isinstance(value, list):
        return [_wrapped(item) for item in value]
    return _Response(value) if type(value) is dict else value


def _plain(result: Any) -> Any:
    return result.model_dump() if hasattr(result, "model_dump") else result


def _choices(text: str, choice: Choice) -> dict[str, Any]:
    return {"choices": [{"index": 0, "text": text, "finish_reason": finish_reason(choice)}]}


def _token(token: detokenizer.Token, text: str) -> Token:
    return Token(token.id, text, token.logprob, token.is_special or None)
