"""`python -m benchmarks.images PEER`: SmolVLM on Headrace and on llama-server, answering about a new photo."""

import io

import numpy as np
from PIL import Image

from benchmarks import load, report, servers
from benchmarks.peer import Peer
from benchmarks.racing import ratio_row
from headrace.client import workload
from headrace.client.openai_api import Client
from headrace.dialects.openai.image_part import image_part

_MODEL, _SIZE, _NUM_TOKENS = "HuggingFaceTB/SmolVLM-256M-Instruct", (640, 480), 128


def main() -> None:
    arguments = report.race_parser(__spec__.name, __doc__, num_rounds=2).parse_args()
    peer, folder, rows = Peer(arguments.peer), load.model_dir(_MODEL), []
    for precision, quantize in (("F16", "none"), ("Q8_0", "int8")):
        gguf, tower = peer.convert(folder, precision), peer.convert(folder, precision, "--mmproj")
        with (
            servers.headrace(folder, f"quantize={quantize}", "speculate=0") as ours,
            servers.llama_server(peer.server_binary, gguf, 1, 4096, ["--mmproj", str(tower)]) as theirs,
        ):
            _ask(ours, seed=0, size=(640, 100))  # It loads its tower for the first image.
            answers = [[_ask(server, 1 + seed, _SIZE) for server in (ours, theirs)] for seed in range(arguments.rounds)]
        waits = [[answer.times[0] for answer in pair] for pair in answers]
        rates = [[(own.num_tokens - 1) / (own.times[-1] - own.times[0]) for own in pair] for pair in answers]
        name = f"{'int8' if quantize == 'int8' else 'bf16'} against {precision}"
        rows += [ratio_row(f"{name}: seconds to the first token", waits), ratio_row(f"{name}: tokens a second", rates)]
    table = report.table(["", "Headrace", "llama.cpp", "Ratio"], rows)
    report.publish("images", f"{peer.describe(arguments.rounds)}\n\n{table}", arguments)


def _ask(server: servers.Server, seed: int, size: tuple[int, int]) -> workload.Answer:
    blotches = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8))
    blotches.resize(size).save(photo := io.BytesIO(), "JPEG")
    content = [image_part(photo.getvalue()), {"type": "text", "text": "Describe this picture at length."}]
    body = {"messages": [{"role": "user", "content": content}], **workload.parameters(_NUM_TOKENS)}
    return workload.send(Client(f"http://127.0.0.1:{server.port}"), "chat/completions", body)


if __name__ == "__main__":
    main()
