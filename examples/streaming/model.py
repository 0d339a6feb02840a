"""Answers {"inputs": ["...", "..."], "parameters": {...}} with a line of {"outputs": [...]} for each step."""

from transformers import AutoModelForCausalLM, AutoTokenizer

from djl_python import Input, Output
from djl_python.streaming_utils import StreamingUtils

state = {}


def handle(inputs: Input) -> Output | None:
    if inputs.is_empty():
        state["model"] = AutoModelForCausalLM.from_pretrained(inputs.get_property("model_id"), dtype="float32")
        state["tokenizer"] = AutoTokenizer.from_pretrained(inputs.get_property("model_id"))
        return None
    body = inputs.get_as_json()
    generate = StreamingUtils.get_stream_generator("Accelerate")
    steps = generate(state["model"], state["tokenizer"], body["inputs"], **body.get("parameters", {}))
    return Output().add_property("Content-Type", "application/jsonlines").add_stream_content(steps)
