"""`python -m benchmarks.retrieval`: MiniLM and its cross-encoder over HTTP, beside two libraries in process."""

import json
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks import load, report, servers
from benchmarks.racing import Row, ratio_row
from headrace.planning.machine import allowed_cpus

_EMBEDDER, _RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
_QUERY, _BATCH, _NUM_BATCHES = "How is an exception handled in a loop?", 32, 4
Run = Callable[[list[str]], Any]


def main() -> None:
    arguments = report.parser(__spec__.name, __doc__, num_rounds=3).parse_args()
    torch.set_num_threads(allowed_cpus())
    onnxruntime.disable_telemetry_events()
    embedder, reranker = SentenceTransformer(_EMBEDDER, device="cpu"), CrossEncoder(_RERANKER, device="cpu")
    batches = _batches()
    lengths = [len(ids) for batch in batches for ids in embedder.tokenizer(batch).input_ids]
    rows = [*_race("Embed", _EMBEDDER, embedder, batches, arguments.rounds)]
    rows += _race("Rerank", _RERANKER, reranker, batches, arguments.rounds)
    about = f"Texts of {min(lengths)} to {max(lengths)} tokens, {np.mean(lengths):.0f} on average."
    table = report.table(["", "Headrace", "Peer", "Ratio"], rows)
    report.publish("retrieval", f"{about} Medians of {arguments.rounds} rounds.\n\n{table}", arguments)


def _batches() -> list[list[str]]:
    """Paragraphs of Python's manual, as long as they are, up to 150 words."""
    paragraphs = [own.split()[:150] for text in topics.values() for own in text.split("\n\n")]
    prose = [" ".join(words) for words in paragraphs if sum(map(str.isalpha, words)) > max(3, 0.7 * len(words))]
    chosen = random.Random(0).sample(prose, _BATCH * _NUM_BATCHES)
    return [chosen[first : first + _BATCH] for first in range(0, len(chosen), _BATCH)]


def _race(name: str, model: str, library: Any, batches: list[list[str]], rounds: int) -> Iterator[Row]:
    embeds, folder = model == _EMBEDDER, load.model_dir(model)
    exact: Run = library.encode if embeds else lambda texts: library.predict([(_QUERY, text) for text in texts])
    peers = {"none": ("sentence-transformers", exact), "int8": ("ONNX Runtime's int8", _onnx_int8(library, embeds))}
    for quantize, (peer_name, theirs) in peers.items():
        label = f"{name}, {'float32' if quantize == 'none' else quantize}"
        with _served(folder, embeds, f"quantize={quantize}") as ours:
            pairs = [[_texts_a_second(run, batches) for run in (ours, theirs)] for _ in range(1 + rounds)][1:]
            yield ratio_row(f"{label}: texts a second, against {peer_name}", pairs, 0)
            even = [[" ".join(" ".join(batch).split()[:40])] * _BATCH for batch in batches[:2]]
            pairs = [[_texts_a_second(run, even) for run in (ours, theirs)] for _ in range(rounds)]
            yield ratio_row(f"{label}: the same, on texts of one length", pairs, 0)
            cosines = (_least_cosine(run, exact, batches) for run in (ours, theirs))
            yield [f"{label}: least cosine to float32", *(f"{cosine:.6f}" for cosine in cosines), ""]
            if embeds and quantize == "none":
                with _served(folder, embeds, "engine=transformers") as slower:
                    times = [[_milliseconds(run) for run in (ours, slower)] for _ in range(rounds)]
                yield ratio_row("One short text: ms, against our `transformers` backend", times)


@contextmanager
def _served(folder: Path, embeds: bool, option: str) -> Iterator[Run]:
    def run(connection: HTTPConnection, texts: list[str]) -> Any:
        body = {"inputs": texts} if embeds else {"query": _QUERY, "texts": texts}
        connection.request("POST", "/invocations", json.dumps(body), {"content-type": "application/json"})
        return json.load(connection.getresponse())

    with servers.headrace(folder, option, settings=["sigmoid=false"], generates=False) as server:
        yield partial(run, HTTPConnection("127.0.0.1", server.port))


def _onnx_int8(library: Any, embeds: bool) -> Run:
    """The library's own model and tokenizer, exported, fused and dynamically quantised as ONNX Runtime advises."""
    from onnxruntime.transformers.optimizer import optimize_model

    names, model = ["input_ids", "attention_mask", "token_type_ids"], library[0].auto_model
    plain, quantized = (servers.WORK_DIR / f"minilm-{embeds}{suffix}.onnx" for suffix in ("", "-int8"))
    if not quantized.exists():
        plain.parent.mkdir(parents=True, exist_ok=True)
        example = dict(library.tokenizer(["a b", "c"], padding=True, return_tensors="pt"))
        axes = {name: {0: "text", 1: "token"} for name in names}
        options: Any = {"input_names": names, "dynamic_axes": axes, "dynamo": False}
        torch.onnx.export(_Positional(model, names).eval(), tuple(example[name] for name in names), plain, **options)
        optimize_model(str(plain)).save_model_to_file(str(plain))
        precise: Any = {"weight_type": QuantType.QInt8, "per_channel": True, "reduce_range": True}
        quantize_dynamic(plain, quantized, **precise, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = allowed_cpus()
    session = onnxruntime.InferenceSession(quantized, session_options)

    def run(texts: list[str]) -> Any:
        given = [texts] if embeds else [[_QUERY] * len(texts), texts]
        inputs = library.tokenizer(*given, padding=True, truncation=True, return_tensors="np")
        output = session.run(None, {node.name: inputs[node.name] for node in session.get_inputs()})[0]
        return np.einsum("bt,btd->bd", inputs["attention_mask"].astype(np.float32), output) if embeds else output

    return run


class _Positional(torch.nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def _texts_a_second(run: Run, batches: list[list[str]]) -> float:
    time.sleep(0.5)  # The other side's threads spin for a while.
    start = time.perf_counter()
    for batch in batches:
        run(batch)
    return _BATCH * len(batches) / (time.perf_counter() - start)


def _milliseconds(run: Run) -> float:
    times = []
    for _ in range(300):
        start = time.perf_counter()
        run([_QUERY])
        times.append(1000 * (time.perf_counter() - start))
    return median(times)


def _least_cosine(run: Run, exact: Run, batches: list[list[str]]) -> float:
    """Between two embeddings of a text, or between the two lists of a batch's scores."""
    cosines: list[float] = []
    for batch in batches:
        a, b = (np.atleast_2d(np.squeeze(np.array(own(batch), np.float64))) for own in (run, exact))
        cosines += list((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))
    return min(cosines)


if __name__ == "__main__":
    main()
