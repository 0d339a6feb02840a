"""Takes {"question": "...", "stream": ...}, and answers {"reply": "..."}: once, or for each token."""

import json
from typing import Any

from djl_python import Input
from djl_python.input_parser import input_formatter
from djl_python.output_formatter import output_formatter
from djl_python.request_io import TextGenerationOutput, TextInput


@input_formatter
def read(request: Input, tokenizer: Any, **_: Any) -> TextInput:
    body = request.get_as_json()
    messages = [{"role": "user", "content": body["question"]}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return TextInput(input_text=prompt, parameters={"max_new_tokens": 40, "stream": body.get("stream", False)})


@output_formatter
def write(output: TextGenerationOutput) -> str:
    tokens = output.sequences[0].tokens
    if output.input.parameters["stream"]:
        return json.dumps({"reply": tokens[-1].text}) + "\n"
    return json.dumps({"reply": "".join(token.text for token in tokens)}) if output.finished else ""
