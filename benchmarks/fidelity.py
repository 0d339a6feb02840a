"""The KL divergence of each contestant's predictions from those of `transformers` in float32, on the same tokens."""

from collections.abc import Callable, Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.peer import Peer
from benchmarks.servers import WORK_DIR

_NUM_TOKENS = 4096
_TOPICS = "execmodel", "objects", "import", "naming", "class", "types"  # llama-perplexity wants two passages or more.


def mean_kl(
    model_dir: Path,
    peer: Peer,
    ggufs: dict[str, Path],
    engines: Mapping[str, Callable[[list[int]], Any]],
    passage_tokens: int = 512,
    peer_flags: str = "",
) -> dict[str, float]:
    """In nats a token, by name. The text is from Python's language reference."""
    text = WORK_DIR / "text.txt"
    text.write_text("\n".join(topics[name] for name in _TOPICS))
    predictions, scored = {}, slice(passage_tokens // 2, -1)  # The positions that llama-perplexity reports.
    for name, gguf in ggufs.items():
        passages, logprobs = peer.logprobs(gguf, text, passage_tokens, _NUM_TOKENS // passage_tokens, peer_flags)
        predictions[name] = torch.from_numpy(logprobs)
    model = AutoModelForCausalLM.from_pretrained(model_dir, dtype=torch.float32).requires_grad_(False)

    def predict(logits: Callable[[list[int]], Any]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate([logits(ids)[scored] for ids in passages])).double().log_softmax(-1)

    reference = predict(lambda ids: model(torch.tensor([ids])).logits[0].numpy())
    # A token that the peer's tool left out is taken as exact, which can only flatter the peer.
    predictions = {
        name: torch.where(rows.isnan(), reference, rows).log_softmax(-1) for name, rows in predictions.items()
    }
    predictions |= {name: predict(logits) for name, logits in engines.items()}
    return {name: float((reference.exp() * (reference - rows)).sum(-1).mean()) for name, rows in predictions.items()}
