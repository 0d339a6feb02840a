"""Tells whether a text is friendly: {"inputs": "..."} gives {"mood": ..., "sure": ...}."""

from transformers import pipeline

from djl_python import Input, Output

state = {}


def handle(inputs: Input) -> Output | None:
    if inputs.is_empty():  # The warm-up call, which alone carries the settings.
        state["classify"] = pipeline("text-classification", inputs.get_property("model_id"))
        state["threshold"] = float(inputs.get_property("threshold"))
        return None
    texts = [request.get_as_json()["inputs"] for request in inputs.get_batches()]
    output = Output().add_property("Content-Type", "application/json")
    for number, result in enumerate(state["classify"](texts, batch_size=len(texts))):
        answer = {"mood": result["label"].lower(), "sure": result["score"] > state["threshold"]}
        output.add_as_json(answer, batch_index=number)
    return output
