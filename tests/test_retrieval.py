"""examples/retrieval, with Whisper beside it, under the clients that people use."""

import io
import re
import subprocess
import sys
from functools import partial

import av
import cohere
import numpy as np
import pytest
import torch
from huggingface_hub import InferenceClient
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer

from harness import CHAT, ROOT, TEXT, Server, assert_refused, at_once, model_dir, program, user

RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["A river runs to the sea.", "", "Ünïcödé 🦒", "A long text. " * 200]
QUERY, DOCUMENTS = "How long is the Nile?", ["Cats sleep a lot.", "The Nile is 6,650 km long.", "Rivers. " * 400]
SENTENCE = "Thank you very much for your question."
TRANSCRIBE = "/v1/audio/transcriptions"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    whisper = model_dir(tmp_path_factory.mktemp("speech") / "whisper", "option.model_id=openai/whisper-tiny")
    with Server([whisper, "-s", ROOT / "examples/retrieval/models"]) as server:
        yield server.ready()
        assert "WARN " not in server.log
        assert server.metric("worker_restarts_total") == 0


def test_the_examples_script_uses_all_three_models(server):
    command = [sys.executable, ROOT / "examples/retrieval/ask.py", server.url, "Which river turns the wheel?"]
    passage, answer = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split("Answer:")
    assert ("Lark" in passage, "Lark" in answer) == (True, True)


def test_only_whispers_worker_imports_pytorch(server):
    libraries = [" ".join(own.path for own in worker.memory_maps()) for worker in server.workers()]
    assert sorted("libtorch" in paths for paths in libraries) == [False, False, False, True]


@pytest.fixture(scope="module")
def vectors():
    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").encode(TEXTS)


def test_embeddings_equal_those_of_sentence_transformers(server, vectors):
    np.testing.assert_allclose(server.json("/predictions/embeddings", inputs=TEXTS), vectors, atol=1e-5)
    np.testing.assert_allclose(server.json("/predictions/embeddings", inputs=TEXTS[0]), vectors[0], atol=1e-5)
    plain = server.http.post("/predictions/embeddings", content=TEXTS[2], headers={"content-type": "text/plain"})
    np.testing.assert_allclose(plain.json(), vectors[2], atol=1e-5)


def test_openais_client_gets_embeddings_in_each_form(server, vectors):
    embed = partial(server.openai.embeddings.create, model="embeddings")
    token_ids = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").encode(TEXTS[0])
    for answer in (embed(input=TEXTS[0]), embed(input=TEXTS[::2], encoding_format="float"), embed(input=token_ids)):
        np.testing.assert_allclose(answer.data[0].embedding, vectors[0], atol=1e-5)
    cut = embed(input=TEXTS[0], dimensions=8)
    np.testing.assert_allclose(cut.data[0].embedding, vectors[0, :8] / np.linalg.norm(vectors[0, :8]), atol=1e-4)
    assert (cut.model, cut.usage.prompt_tokens) == ("embeddings", len(token_ids))
    server.wait_for_log(f"path=/v1/embeddings .* prompt_tokens={len(token_ids)} ")


@pytest.mark.parametrize(
    ("route", "body", "word"),
    [
        ("/v1/embeddings", {"input": ""}, "input"),
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"input": [99999]}, "token ids"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "2048"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "384"),
        ("/v1/embeddings", {"input": "a", "model": "chat"}, "generates text"),
        (TEXT, {"prompt": "a"}, "does not serve"),
    ],
)
def test_a_bad_embedding_request_is_refused(server, route, body, word):
    assert_refused(server.post(route, **{"model": "embeddings", **body}), word)


def test_reranking_equals_a_cross_encoder(server):
    query, texts = "How long is the Nile?", ["The Nile is 6,650 km long.", "Cats sleep a lot.", "Rivers. " * 400]
    scores = CrossEncoder(RANKER, device="cpu").predict(
        [(query, each) for each in texts], activation_fn=torch.nn.Sigmoid()
    )
    rank = partial(server.http.post, "/predictions/reranker")
    np.testing.assert_allclose(rank(json={"query": query, "texts": texts}).json(), scores[:, None], rtol=1e-3)
    np.testing.assert_allclose(rank(json=[{"key": query, "value": texts[1]}]).json(), [scores[1:2]], rtol=1e-3)
    np.testing.assert_allclose(rank(json={"text": query, "text_pair": texts[0]}).json(), scores[:1], rtol=1e-3)


@pytest.fixture(scope="module")
def logits():
    pairs = [(QUERY, text) for text in DOCUMENTS]
    return CrossEncoder(RANKER, device="cpu").predict(pairs, activation_fn=torch.nn.Identity())


def test_huggingface_hubs_client_gets_teis_embeddings(server, vectors):
    for route in ("/embed", "/predictions/embeddings"):
        client = InferenceClient(server.url + route, token="unused")
        np.testing.assert_allclose(client.feature_extraction(TEXTS, truncate=True), vectors, atol=1e-5)
        assert np.linalg.norm(client.feature_extraction(TEXTS[0], normalize=False)) > 2
    cosines = client.sentence_similarity(TEXTS[0], TEXTS[2:])
    np.testing.assert_allclose(cosines, vectors[2:] @ vectors[0], atol=1e-5)
    refusal = server.post("/embed", inputs=TEXTS, truncate=False)
    assert (refusal.status_code, refusal.json()["error_type"]) == (413, "Validation")


def test_coheres_clients_rerank(server, logits):
    best, scores = np.argsort(-logits)[:2].tolist(), 1 / (1 + np.exp(-logits))
    first = cohere.Client("unused", base_url=server.url)
    documents = [{"text": text, "id": str(number)} for number, text in enumerate(DOCUMENTS)]
    old = first.rerank(query=QUERY, documents=documents, top_n=2, return_documents=True).results
    second = cohere.ClientV2("unused", base_url=server.url)
    new = second.rerank(model="reranker", query=QUERY, documents=DOCUMENTS, top_n=2).results
    for results in (old, new):
        assert [result.index for result in results] == best
        np.testing.assert_allclose([result.relevance_score for result in results], scores[best], rtol=1e-3)
    assert old[0].document.text == DOCUMENTS[1]
    cut = second.rerank(model="reranker", query=QUERY, documents=["The Nile is long."], max_tokens_per_doc=2)
    assert cut.results == second.rerank(model="reranker", query=QUERY, documents=["The Nile"]).results
    with pytest.raises(cohere.NotFoundError):
        second.rerank(model="another", query=QUERY, documents=DOCUMENTS)


def test_teis_and_vllms_bodies_are_scored(server, logits):
    ranked = server.json("/rerank", query=QUERY, texts=DOCUMENTS, raw_scores=True, return_text=True)
    expected = [(n, pytest.approx(logits[n], abs=1e-3), DOCUMENTS[n]) for n in np.argsort(-logits)]
    assert [(entry["index"], entry["score"], entry["text"]) for entry in ranked] == expected
    scored = server.json("/score", text_1=QUERY, text_2=DOCUMENTS[:2], use_activation=False)["data"]
    np.testing.assert_allclose([entry["score"] for entry in scored], logits[:2], atol=1e-3)
    assert_refused(server.post("/score", text_1=QUERY, text_2=DOCUMENTS), "exceed context limit 512")
    assert_refused(server.post("/score", text_1=["a", "b"], text_2=DOCUMENTS), "text_1")
    assert_refused(server.post("/v1/rerank", query=QUERY, documents=[]), "1 to 2048")
    assert_refused(server.post("/v1/rerank", query=QUERY, documents=[{"image": "a"}]), "documents")


def test_a_vector_has_the_same_bits_among_other_clients_texts(server):
    texts = [f"{number} rivers " * number for number in range(1, 25)]
    alone = [server.json("/embed", inputs=text)[0] for text in texts]
    together, *singles = at_once(*(partial(server.json, "/embed", inputs=own) for own in (texts, *texts)))
    assert together == [vector for (vector,) in singles] == alone


def test_tokens_turn_back_into_their_text(server):
    tokens = server.json("/tokenize", prompt="A river 🦒 runs.")["tokens"]
    assert server.json("/detokenize", tokens=tokens)["prompt"] == "A river 🦒 runs."
    assert server.json("/detokenize", model="embeddings", tokens=[1037, 2314])["prompt"] == "a river"
    assert_refused(server.post("/detokenize", tokens=[10**6]), "0 to 49151")


@pytest.mark.parametrize(
    ("route", "model", "words"),
    [
        (CHAT, "embeddings", ["embeds texts", "/v1/embeddings"]),
        ("/v1/embeddings", "reranker", ["reranks texts", "/v1/rerank"]),
        ("/v2/rerank", "chat", ["generates text", CHAT]),
        ("/v1/rerank", "whisper", ["transcribes speech", TRANSCRIBE]),
    ],
)
def test_a_model_of_the_wrong_task_says_what_it_is(server, route, model, words):
    assert_refused(server.post(route, model=model, messages=user("a")), model, *words)


def spoken(text, voice="en-us"):
    command = [program("espeak-ng"), "--stdout", "-v", voice, "-s", "140", text]
    return subprocess.run(command, capture_output=True, check=True).stdout


def converted(wav, container, codec):
    """In stereo, at another rate."""
    with av.open(io.BytesIO(wav)) as source, av.open(buffer := io.BytesIO(), "w", container) as target:
        stream = target.add_stream(codec, rate=48000, layout="stereo")
        for frame in [*source.decode(audio=0), None]:
            target.mux(stream.encode(frame))
    return buffer.getvalue()


def words_of(text):
    return re.findall(r"\w+", text.lower())


@pytest.mark.parametrize("form", [None, ("mp3", "mp3"), ("ipod", "aac"), ("webm", "libopus"), ("flac", "flac")])
def test_whisper_transcribes_each_format(server, form):
    data = converted(spoken(SENTENCE), *form) if form else spoken(SENTENCE)
    answer = server.openai.audio.transcriptions.create(model="whisper", file=("speech", data))
    assert words_of(answer.text) == words_of(SENTENCE)


def test_a_long_recording_is_transcribed_whole_with_times(server):
    data = spoken(
        "This morning I went to look at the house. My brother was working in the garden. There is a big table in the "
        "kitchen. Please open the window before you leave. Many people live and work in the city. The children like "
        "to play near the river. In winter there is snow on the mountain. We walked for hours through the forest. "
        "My daughter is a teacher at the school. On Saturday we buy our food at the market. After that we will all "
        "have dinner together. Thank you for listening to this story."
    )
    things = ["house", "garden", "kitchen", "window", "city", "river", "mountain", "forest", "school", "market"]
    transcribe = partial(server.openai.audio.transcriptions.create, model="whisper", file=data, language="en")
    answer = transcribe(response_format="verbose_json")
    assert (answer.language, answer.duration > 33) == ("english", True)
    assert len([word for word in words_of(answer.text) if word in things]) >= 8
    assert [words_of(answer.text).count(word) for word in ("morning", "food", "story")] == [1, 1, 1]
    times = [time for segment in answer.segments for time in (segment.start, segment.end)]
    assert times == sorted(times)
    assert answer.duration - 2 < times[-1] <= round(answer.duration, 2)


def test_each_answer_format_the_language_and_the_prompt(server):
    transcribe = partial(server.openai.audio.transcriptions.create, model="whisper", file=spoken(SENTENCE))
    assert transcribe(response_format="text") == f"{SENTENCE}\n"
    assert re.fullmatch(rf"1\n00:00:00,000 --> 00:00:0\d,\d+\n{SENTENCE}\n\n", transcribe(response_format="srt"))
    assert re.fullmatch(rf"WEBVTT\n\n00:00:00.000 --> [0-9:.]+\n{SENTENCE}\n\n", transcribe(response_format="vtt"))
    assert transcribe(prompt="all of this is in small letters and so is the rest").text[-1] != "."
    spanish = spoken("Muchas gracias, buenos días a todos.", "es")
    assert "gracias" in transcribe(file=spanish, language="es").text
    assert "Thank you" in server.openai.audio.translations.create(model="whisper", file=spanish).text
    answer = InferenceClient(f"{server.url}/predictions/whisper", token="unused").automatic_speech_recognition(
        spoken(SENTENCE)
    )
    assert answer.text == SENTENCE


def test_a_bad_recording_is_refused_and_a_playlist_opens_no_file(server, tmp_path):
    (private := tmp_path / "private.wav").write_bytes(wav := spoken(SENTENCE))
    playlists = [f"ffconcat version 1.0\nfile {private}\n", f"#EXTM3U\n#EXTINF:9,\n{private}\n#EXT-X-ENDLIST\n"]
    for data in (b"", b"no sound", *map(str.encode, playlists)):
        assert_refused(server.http.post(TRANSCRIBE, files={"file": ("a.m3u8", data)}), "`file`")
    for name, value in (("language", "xx"), ("stream", "true"), ("timestamp_granularities[]", "word")):
        assert_refused(server.http.post(TRANSCRIBE, files={"file": wav}, data={name: value}), name.strip("[]"))
    assert_refused(server.post(TRANSCRIBE, file="a"), "multipart")
    assert_refused(server.http.post(TRANSCRIBE, files={"file": wav}, data={"model": "chat"}), "generates text")
