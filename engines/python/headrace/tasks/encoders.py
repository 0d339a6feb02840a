"""Loads the model behind an embedding, from PyTorch's weights or an ONNX file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel

from headrace.backends.onnx.session import dtype_of, open_session
from headrace.backends.transformers.pretrained import load_pretrained
from headrace.checkpoints.files import find_onnx, wants_onnx
from headrace.contracts.plan import Share
from headrace.contracts.settings import Settings

Encode = Callable[[Tensor, Tensor], Tensor]
"""From padded ids and their attention mask to hidden states [text, token, size], in float32 on the CPU."""

_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}


def load_encoder(folder: Path, settings: Settings, share: Share) -> tuple[Any, Encode]:
    if wants_onnx(folder, settings) and (file := find_onnx(folder, settings)):
        return _onnx_encoder(open_session(file, share))
    model = load_pretrained(AutoModel, str(folder), settings, share)
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model

    def encode(ids: Tensor, mask: Tensor) -> Tensor:
        states: Tensor = encoder(input_ids=ids.to(model.device), attention_mask=mask.to(model.device))[0]
        return states.float().cpu()

    return encoder, encode


def _onnx_encoder(session: Any) -> tuple[Any, Encode]:
    if unknown := {node.name for node in session.get_inputs()} - _INPUTS:
        raise ValueError(f"the ONNX file has an input that an encoder should not need: {min(unknown)}")

    def encode(ids: Tensor, mask: Tensor) -> Tensor:
        positions = torch.arange(ids.shape[1]).expand_as(ids)
        values = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids, "position_ids": positions}
        feed = {node.name: values[node.name].numpy().astype(dtype_of(node)) for node in session.get_inputs()}
        states = torch.from_numpy(session.run(None, feed)[0]).float()
        return states if states.dim() == 3 else states[:, None]  # A graph may have pooled already.

    return session, encode
