"""Loads an encoder's ONNX file."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from headrace.backends.onnx.session import dtype_of, open_session
from headrace.backends.padded import PaddedEncoder
from headrace.backends.sizing import whole_text_capabilities
from headrace.checkpoints.files import find_onnx, read_config
from headrace.contracts.plan import EncoderPlan
from headrace.contracts.runner import EncoderRunner
from headrace.contracts.settings import Settings

_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}


def load(plan: EncoderPlan, settings: Settings) -> EncoderRunner:
    folder = Path(plan.load.weights)
    session = open_session(find_onnx(folder, settings) or folder, plan.load.share)
    if unknown := {node.name for node in session.get_inputs()} - _INPUTS:
        raise ValueError(f"the ONNX file has an input that an encoder should not need: {min(unknown)}")

    def forward(given: dict[str, Any]) -> Any:
        ids = given["input_ids"]
        values = {"token_type_ids": 0 * ids, "position_ids": 0 * ids + np.arange(ids.shape[1]), **given}
        feed = {node.name: values[node.name].astype(dtype_of(node)) for node in session.get_inputs()}
        return session.run(None, feed)[0].astype(np.float32)

    sizes = whole_text_capabilities(plan.load.share, settings, plan.max_tokens)
    return PaddedEncoder(forward, sizes, read_config(folder).get("vocab_size", sys.maxsize), plan.pad_id)
