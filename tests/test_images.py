"""Images in each API, through the server: on SmolVLM's real weights, and on a tiny model for the rest."""

import base64
import json
import subprocess
from http.server import BaseHTTPRequestHandler

import anthropic
import psutil
import pytest
from huggingface_hub import InferenceClient
from PIL import Image, ImageDraw
from playwright.sync_api import expect

from harness import CHAT, HEADRACE, PATIENCE_SECONDS, Server, assert_refused, http_site, model_dir, user, wait_until
from headrace.contracts.settings import Settings
from headrace.sources.hub import download
from vision_models import data_url, file_of, greedy_reference, noise, parts_of, save_vision_model

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PICTURE = file_of(noise(48, 48))
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 8}
MARKUP = "<|vision_start|><|image_pad|><|vision_end|>"
# Qwen's kind: it has a place for tool results, but shows them only as strings.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>"
    "{% elif m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '" + MARKUP + "' if p.type == 'image' else p.text }}{% endfor %}{% endif %}{% for c in m.tool_calls or [] %}"
    '<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}</s>{% endfor %}{{ 'AI:' if add_generation_prompt }}"
)


class Site(BaseHTTPRequestHandler):
    """/to/URL redirects there."""

    def do_GET(self):
        self.send_response(302 if self.path.startswith("/to/") else 404 if self.path == "/none" else 200)
        self.send_header("location", self.path.removeprefix("/to/"))
        self.end_headers()
        self.wfile.write(bytes(21 << 20) if self.path == "/large" else PICTURE)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site():
    with http_site(Site) as url:
        yield url


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    """It cuts an image into a quarter as many tiles as it is published to."""
    folder = model_dir(tmp_path_factory.mktemp("images") / "smolvlm", "option.dtype=fp32")
    for file in download(SMOLVLM, Settings()).glob("*.*"):
        (folder / file.name).symlink_to(file)
    config = json.loads((file := folder / "preprocessor_config.json").read_text())
    file.unlink()
    file.write_text(json.dumps(config | {"size": {"longest_edge": 1024}}))
    return folder


@pytest.fixture(scope="module")
def server(smolvlm, site):
    options = f"option.allowed_media_domains={site.removeprefix('http://')}", "option.limit_mm_per_prompt=image=3"
    tiny = save_vision_model(model_dir(smolvlm.with_name("tiny"), *options), "qwen3_vl")
    (tiny / "chat_template.jinja").write_text(TEMPLATE)
    with Server([smolvlm, tiny]) as server:
        yield server.ready()
        assert "Traceback" not in server.log


def drawing(colour):
    picture = Image.new("RGB", (640, 300), "white")
    ImageDraw.Draw(picture).ellipse((200, 30, 440, 270), colour)
    return picture


def chat(server, *content, **fields):
    return server.json(CHAT, messages=user(parts_of(*content)), **GREEDY | fields)


def text_of(answer):
    return answer["choices"][0]["message"]["content"]


def worker_of(server, model):
    (worker,) = server.http.get(f"/models/{model}").json()[0]["models"][0]["workerGroups"][0]["workers"]
    return psutil.Process(worker["pid"])


def test_text_alone_starts_no_vision_process(server):
    chat(server, "Hello", model="smolvlm")
    assert worker_of(server, "smolvlm").children() == []


def test_smolvlm_gives_the_tokens_of_transformers(server, smolvlm):
    content = [drawing("red"), drawing("blue"), "What colour is the last circle?"]
    options = {"logprobs": True, "return_tokens_as_token_ids": True, "ignore_eos": True}
    answer = chat(server, *content, model="smolvlm", **options)
    tokens = answer["choices"][0]["logprobs"]["content"]
    token_ids, logprobs = greedy_reference(smolvlm, content, 8)
    assert [token["token"] for token in tokens] == [f"token_id:{token_id}" for token_id in token_ids]
    assert [token["logprob"] for token in tokens] == pytest.approx(logprobs, abs=2e-3)
    assert "blue" in text_of(answer).lower()


def test_two_images_under_the_same_text_share_no_cache(server):
    first, other, again = (chat(server, noise(64, 64, seed), "What?" * 20, logprobs=True) for seed in (1, 2, 1))
    cached = [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in (first, other, again)]
    assert cached == [0, 0, 160]
    assert first["choices"] == again["choices"] != other["choices"]


def test_a_second_turn_does_not_encode_its_image_again(server):
    question, count = user(parts_of(noise(64, 64, 3), "What?")), server.log.count("Encoded an image")
    answer = server.json(CHAT, messages=question, **GREEDY)["choices"][0]["message"]
    server.json(CHAT, messages=[*question, answer, *user("Why?")], **GREEDY)
    chat(server, "Under another text", noise(64, 64, 3))
    chat(server, data := file_of(noise(20, 20)))
    server.wait_for_log(f"Encoded an image of {len(data)} bytes")
    assert server.log.count("Encoded an image") == count + 2


def test_every_api_shows_the_model_the_same_image(server, tmp_path):
    expected, url = chat(server, PICTURE, "What?"), data_url(PICTURE)
    messages, text = user(parts_of(PICTURE, "What?")), text_of(expected)
    assert text != text_of(chat(server, noise(48, 48, 9), "What?"))
    assert server.openai.chat.completions.create(messages=messages, **GREEDY).choices[0].message.content == text
    assert (
        InferenceClient(server.url, token="unused").chat_completion(messages, **GREEDY).choices[0].message.content
        == text
    )
    assert text_of(server.json("/invocations", messages=messages, **GREEDY)) == text
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}]
    assert (
        server.openai.responses.create(model="tiny", input=user(parts), temperature=0, max_output_tokens=8).output_text
        == text
    )
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PICTURE).decode()}
    blocks = user([{"type": "image", "source": source}, {"type": "text", "text": "What?"}])
    client = anthropic.Anthropic(base_url=server.url, api_key="unused")
    assert (
        client.messages.create(model="tiny", max_tokens=8, messages=blocks, extra_body=GREEDY).content[0].text == text
    )
    assert (
        client.messages.count_tokens(model="tiny", messages=blocks).input_tokens == expected["usage"]["prompt_tokens"]
    )
    inputs = f"<s>user:![]({url})What?</s>AI:"
    parameters = {"max_new_tokens": 8, "add_special_tokens": False}
    assert server.json("/generate?model_name=tiny", inputs=inputs, parameters=parameters)["generated_text"] == text
    (file := tmp_path / "a picture.png").write_bytes(PICTURE)
    command = [HEADRACE, "chat", server.url, "--model", "tiny", "--temperature", "0", "--max-tokens", "8"]
    lines = [f"/image {file}\nWhat?\n".replace("a picture", "a\\ picture"), "What?\n"]
    with_image, without = (
        subprocess.run(command, input=own.encode(), capture_output=True, check=True) for own in lines
    )
    assert with_image.stdout != without.stdout


def test_an_image_in_a_tool_result_is_shown_in_each_api(server):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    history = [*user("Look"), {"role": "assistant", "tool_calls": [call]}]
    messages = [*history, {"role": "tool", "tool_call_id": "1", "content": parts_of("Here:", PICTURE)}]
    shown = server.json("/chat_tokenize", model="tiny", messages=messages)["templated_text"]
    assert f"<tool_response>Here:{MARKUP.replace('<|image_pad|>', '<|image_pad|>' * 36)}</tool_response>" in shown
    text = text_of(server.json(CHAT, messages=messages, **GREEDY))
    image = {"type": "image", "source": {"type": "url", "url": data_url(PICTURE)}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Here:"}, image]}
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
    assert (
        server.json("/v1/messages", messages=[history[0], use, *user([result])], **GREEDY)["content"][0]["text"] == text
    )
    output = [{"type": "input_text", "text": "Here:"}, {"type": "input_image", "image_url": data_url(PICTURE)}]
    items = [{"type": "function_call", "call_id": "1", **call["function"]}]
    items += [{"type": "function_call_output", "call_id": "1", "output": output}]
    answer = server.openai.responses.create(model="tiny", input=history[:1] + items, temperature=0, max_output_tokens=8)
    assert answer.output_text == text


def test_only_an_allowed_host_is_fetched_from_even_by_a_redirect(server, site, tmp_path):
    def refused(url, *words, model="tiny"):
        assert_refused(server.post(CHAT, model=model, messages=user(parts_of(url))), "Image 1", *words)

    assert text_of(chat(server, f"{site}/to/{site}/picture")) == text_of(chat(server, PICTURE))
    visits = []
    with http_site(type("Other", (Site,), {"do_GET": visits.append})) as other:
        for url in (other, f"{site}/to/{other}", f"{site}@{other.removeprefix('http://')}"):
            refused(url, "option.allowed_media_domains")
    assert visits == []
    refused(site, "option.allowed_media_domains", model="smolvlm")
    refused(f"{site}/none", "404")
    refused(f"{site}/large", "limit of 20971520 bytes")
    refused(f"{site}/to/" * 7 + site, "redirects")
    (file := tmp_path / "private.png").write_bytes(PICTURE)
    refused(str(file), "data URL")
    refused(file.as_uri(), "data URL")
    refused(f"{site}/to/{file.as_uri()}")


def test_a_bad_image_is_refused_by_its_number(server):
    def refusal(*content):
        return server.post(CHAT, model="tiny", messages=user(parts_of(*content)))

    assert_refused(refusal(PICTURE, PICTURE[:999]), "Image 2", "damaged")
    assert_refused(refusal(Image.new("1", (9000, 9000))), "pixels")
    assert_refused(refusal(Image.new("1", (9000, 1))), "processor does not take it")
    assert_refused(refusal(*[PICTURE] * 4), "4 images; the limit is 3")
    assert text_of(chat(server, PICTURE + bytes(15 << 20))) == text_of(chat(server, PICTURE))


def test_the_console_sends_an_image(server, browser):
    page = browser.new_page()
    page.goto(f"{server.url}/console")
    page.locator("[name=model]").select_option("tiny")
    page.locator("#files").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": PICTURE})
    expect(page.get_by_role("button", name="Remove")).to_be_visible()
    page.get_by_label("Message", exact=True).fill("What?")
    with page.expect_response("**/chat/completions", timeout=1000 * PATIENCE_SECONDS) as exchange:
        page.get_by_role("button", name="Send").click()
    assert exchange.value.status == 200
    assert exchange.value.request.post_data_json["messages"] == user(parts_of(PICTURE, "What?"))
    expect(page.locator("#messages img")).to_have_js_property("naturalWidth", 48)
    page.close()


def test_a_request_outlives_the_vision_process_and_a_stream_its_worker(server):
    body = {"messages": user(parts_of(noise(56, 56, 7), "What?")), **GREEDY, "max_tokens": 3000, "ignore_eos": True}
    chat(server, PICTURE)
    worker = worker_of(server, "tiny")
    worker.children()[0].kill()
    expected = text_of(server.json(CHAT, **body))
    (vision,), pieces = worker.children(), []
    with server.http.stream("POST", CHAT, json=body | {"stream": True}) as response:
        for line in (line for line in response.iter_lines() if line.startswith("data: {")):
            pieces.append(json.loads(line[6:])["choices"][0]["delta"].get("content", ""))
            if len(pieces) == 20:
                worker.kill()
    assert "".join(pieces) == expected
    assert server.metric("worker_restarts_total") == 1
    wait_until(lambda: not vision.is_running() or vision.status() == psutil.STATUS_ZOMBIE)
