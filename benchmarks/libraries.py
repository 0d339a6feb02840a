"""Each backend's library, generating greedily in its own usual way.

`python libraries.py NAME WEIGHTS THREADS` reads a JSON prompt from each line, and prints the generation's seconds.
It imports nothing of Headrace's, so that it runs in any environment.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

NUM_NEW_TOKENS = 32
XLA_LENGTH = 512

Generate = Callable[[list[int]], object]


def _generating(model: Any) -> Generate:
    import torch

    limits = {"max_new_tokens": NUM_NEW_TOKENS, "min_new_tokens": NUM_NEW_TOKENS, "do_sample": False}
    return lambda prompt: model.generate(torch.tensor([prompt]), attention_mask=torch.ones(1, len(prompt)), **limits)


def _pretrained(weights: str, num_threads: int, **options: Any) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(num_threads)
    return AutoModelForCausalLM.from_pretrained(weights, **options)


def _transformers(weights: str, num_threads: int) -> Generate:
    return _generating(_pretrained(weights, num_threads))


def _accelerate(weights: str, num_threads: int) -> Generate:
    placement = {"device_map": "auto", "max_memory": {"cpu": "150MiB"}, "offload_folder": tempfile.gettempdir()}
    return _generating(_pretrained(weights, num_threads, **placement))


def _deepspeed(weights: str, num_threads: int) -> Generate:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model = _pretrained(weights, num_threads)
    return _generating(deepspeed.init_inference(model, dtype=model.dtype))


def _llama_cpp(weights: str, num_threads: int) -> Generate:
    from llama_cpp import Llama

    model = Llama(weights, n_threads=num_threads, n_threads_batch=num_threads, flash_attn=True, verbose=False)
    return lambda prompt: list(zip(range(NUM_NEW_TOKENS), model.generate(prompt, temp=0), strict=False))


def _onnxruntime(weights: str, num_threads: int) -> Generate:
    import numpy as np
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = num_threads
    session = onnxruntime.InferenceSession(weights, options)
    pasts = [arg for arg in session.get_inputs() if arg.name.startswith("past")]

    def generate(prompt: list[int]) -> None:
        ids, past = np.array([prompt]), [np.zeros((1, arg.shape[1], 0, arg.shape[3]), np.float32) for arg in pasts]
        for length in range(len(prompt), len(prompt) + NUM_NEW_TOKENS):
            feed = {"input_ids": ids, "attention_mask": np.ones((1, length), int)}
            feed |= {"position_ids": np.arange(length - ids.size, length)[None]}
            logits, *past = session.run(None, feed | {a.name: b for a, b in zip(pasts, past, strict=True)})
            ids = logits[:, -1:].argmax(-1)

    return generate


def _xla(weights: str, num_threads: int) -> Generate:
    import torch
    import torch_xla
    from transformers import StaticCache

    device = torch_xla.device()
    model = _pretrained(weights, num_threads, dtype="float32").to(device)

    @torch.no_grad()
    def generate(prompt: list[int]) -> None:
        cache, ids = StaticCache(config=model.config, max_cache_len=XLA_LENGTH), prompt
        for length in range(len(prompt), len(prompt) + NUM_NEW_TOKENS):
            positions = torch.arange(length - len(ids), length)[None]
            mask = torch.arange(XLA_LENGTH) <= positions[:, None, :, None]
            inputs = {"input_ids": torch.tensor([ids]), "position_ids": positions, "attention_mask": mask}
            best = model(**{k: v.to(device) for k, v in inputs.items()}, cache=cache, logits_to_keep=1).logits.argmax()
            torch_xla.sync()
            ids = [int(best)]

    return generate


if __name__ == "__main__":
    makers = (_transformers, _accelerate, _deepspeed, _llama_cpp, _onnxruntime, _xla)
    make = next(maker for maker in makers if maker.__name__ == "_" + sys.argv[1].replace("-", "_"))
    run = make(sys.argv[2], int(sys.argv[3]))
    for line in sys.stdin:
        start = time.perf_counter()
        run(json.loads(line))
        print("seconds", time.perf_counter() - start, flush=True)
