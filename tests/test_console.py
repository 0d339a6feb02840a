"""The console, in headless Chromium. With SCREENSHOTS set to a folder, pictures of it go there."""

import math
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

from harness import PATIENCE_SECONDS, Server, model_dir, saying, wait_until
from reciter import save_reciter
from tiny_models import save_model

KEY = "clé secrète"
MARKUP = '<img src=x onerror="document.title=1"></p><script>alert(1)</script> 🦒 &amp;'
MARKDOWN = """<think>Let me *see*.</think># Plan

1. Use **bold** & `a < b`
2. [Go](https://example.com/), [not](javascript:alert(1)) ![no](/ping)

```python
if a:
    print("<b>")
```"""
NAME = "<b>org</b>/a#?%"

expect.set_options(timeout=1000 * PATIENCE_SECONDS / 4)


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    reciter = save_reciter(tmp_path_factory.mktemp("console") / "reciter", "Say:", {"Say:": MARKUP})
    with Server([reciter], variables={"SERVING_API_KEY": KEY}) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    """A model that reasons, a handler in two versions, and a model with no chat template."""
    root = tmp_path_factory.mktemp("several")
    thinker = save_reciter(root / "thinker", "{# <think></think> #}Say:", {"Say:": MARKDOWN})
    (save_model(root / "base") / "chat_template.jinja").unlink()
    handler = model_dir(root / "handler", code=saying("hi"))
    with Server([root / "base", thinker, handler, f"handler:v2={handler}"]) as server:
        yield server.ready()


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@pytest.fixture
def visit(browser):
    """It fails the test for any script error, breach of the page's policy, or request to another place."""
    faults = []

    def open_console(server, **options):
        page = browser.new_page(viewport={"width": 1240, "height": 760}, **options)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(f"{server.url}/") or faults.append(request.url))
        page.goto(f"{server.url}/console")
        return page

    yield open_console
    for context in browser.contexts:
        context.close()
    assert faults == []


def tab_to(page, target):
    for _ in range(60):
        page.keyboard.press("Tab")
        if target.evaluate("each => each === document.activeElement"):
            return page.keyboard
    raise AssertionError(f"Tab does not reach {target}")


def say(page, text):
    expect(page.get_by_role("combobox", name="Model")).not_to_have_value("")
    tab_to(page, page.get_by_label("Message", exact=True)).type(f"{text}\n")
    expect(page.locator(".message").last).to_contain_text("a second")
    return page.locator(".answer").last


def photograph(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def run_snippet(page, language, **variables):
    page.locator("#language").select_option(language)
    command = ["sh" if language == "curl" else sys.executable, "-c", page.locator("#snippet").text_content()]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True).stdout


def test_a_chat_shows_the_servers_answer_with_its_probabilities_and_the_code_that_repeats_it(visit, smol):
    page, question = visit(smol), "Explain what a mill's headrace is."
    for label, value in {
        "System message": 'Be "brief" $HOME `x`',
        "Max tokens": "60",
        "Seed": "3",
        "Top k": "40",
    }.items():
        page.get_by_label(label).fill(value)
    answer = say(page, question)
    messages = [{"role": "system", "content": 'Be "brief" $HOME `x`'}, {"role": "user", "content": question}]
    parameters = {"temperature": 0.7, "max_tokens": 60, "seed": 3, "top_k": 40, "logprobs": True}
    (choice,) = smol.json("/v1/chat/completions", messages=messages, **parameters)["choices"]
    assert choice["message"]["content"] == run_snippet(page, "Python")
    assert answer.inner_text().split() == choice["message"]["content"].split()
    assert run_snippet(page, "curl").count('"logprobs":{') == len(choice["logprobs"]["content"])
    chances = [math.exp(each["logprob"]) for each in choice["logprobs"]["content"]]
    levels = [f"p{sum(each <= least for least in (0.8, 0.5, 0.2, 0.05))}" for each in chances]
    shown = answer.locator("span").evaluate_all("spans => spans.map(each => each.className)")
    assert (shown, len(set(shown)) > 2) == (levels[: len(shown)], True)
    keyboard = tab_to(page, answer)
    for _ in range(2):
        keyboard.press("ArrowRight")
    expect(page.locator("#token")).to_contain_text(
        f'"{choice["logprobs"]["content"][1]["token"]}" {100 * chances[1]:#.3g}'
    )
    photograph(page, "chat")
    say(page, "Go on.")
    assert page.locator("#snippet").text_content().count('"role"') == 4


def test_an_answer_can_be_stopped_and_a_refused_message_returns_to_its_author(visit, smol):
    page = visit(smol)
    draft = page.get_by_label("Message", exact=True)
    expect(page.get_by_role("combobox", name="Model")).to_have_value("smollm2")
    page.get_by_label("Max tokens").fill("9000")
    draft.press_sequentially("Write a long story.\n")
    expect(page.locator("label:has([name=max_tokens]) + .error")).to_contain_text("8192")
    expect(draft).to_have_value("Write a long story.")
    page.get_by_label("Max tokens").fill("8000")
    expect(page.locator("#setting-error")).to_be_empty()
    page.get_by_label("Temperature").fill("0")
    left = smol.metric("requests_total", status="499")
    draft.press("Enter")
    expect(page.locator(".message span").nth(3)).to_be_attached()
    draft.press("Escape")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    smol.wait_until_idle()
    assert (smol.metric("requests_total", status="499") - left, page.locator(".message").count()) == (1, 2)
    expect(page.locator(".cut")).to_contain_text("you stopped it")


def test_it_asks_for_the_key_and_shows_markup_as_text(visit, locked):
    page = visit(locked)
    expect(page.locator("#connection")).to_contain_text("key is missing or wrong")
    tab_to(page, page.get_by_label("API key")).type(KEY)
    expect(page.locator("#connection")).to_be_empty()
    page.reload()
    page.get_by_label("Max tokens").fill("100")
    assert say(page, "<i>Hi</i>").text_content() == MARKUP
    assert (page.title(), page.locator("#messages :is(img, script, i)").count()) == ("Headrace", 0)
    assert KEY not in page.locator("#snippet").text_content()
    assert "[DONE]" in run_snippet(page, "curl", HEADRACE_API_KEY=KEY)


def test_a_model_is_loaded_scaled_and_unloaded_by_keyboard(visit, locked, tmp_path):
    page = visit(locked)
    page.get_by_label("API key").fill(KEY)
    tab_to(page, page.get_by_role("link", name="Models")).press("Enter")
    tab_to(page, page.get_by_label("Directory")).type(f"{tmp_path}/<u>none</u>\n")
    expect(page.locator("#outcome")).to_contain_text("<u>none</u>: there is no such file")
    page.get_by_label("Directory").fill(str(model_dir(tmp_path, code=saying("hi"))))
    tab_to(page, page.get_by_label("Name", exact=True)).type(NAME)
    tab_to(page, page.get_by_label("Version")).type("v 1\n")
    card = page.get_by_role("article", name=f"{NAME}:v 1")
    expect(card.locator(".state")).to_have_text("Ready")
    for label in ("Min workers", "Max workers"):
        tab_to(page, card.get_by_label(label)).type("2")
    page.keyboard.press("Enter")
    expect(card.get_by_role("cell", name="Ready")).to_have_count(2)
    pids = {int(each) for each in page.locator("tbody td:nth-child(4)").all_text_contents()}
    assert pids == {each.pid for each in locked.workers()}
    photograph(page, "models")
    page.once("dialog", lambda dialog: dialog.accept())
    tab_to(page, card.get_by_role("button", name="Unload")).press("Enter")
    expect(page.get_by_role("article")).to_have_count(1)
    wait_until(lambda: len(locked.workers()) == 1)


def test_the_charts_follow_the_load(visit, smol):
    page = visit(smol, color_scheme="dark")
    page.get_by_role("link", name="Charts").click()
    readings = page.locator(".readings strong")
    expect(readings).to_have_text(["0", "–", "0", "0", "0", "–"])
    with smol.open_request("/v1/completions", prompt="Once", max_tokens=8000, ignore_eos=True):
        expect(readings.nth(3)).to_have_text("1")
        smol.text("a", max_tokens=1)
        for number in (0, 1, 4):
            expect(readings.nth(number)).to_have_text(re.compile("[1-9]"))
        assert page.locator(".line.first").first.evaluate("line => line.getBBox().height") > 20
        photograph(page, "charts")
    expect(readings.nth(3)).to_have_text("0")


def test_the_theme_follows_the_system_unless_one_is_chosen(visit, smol):
    def is_dark():
        return page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] < 128")

    page = visit(smol, color_scheme="dark")
    assert is_dark()
    page.get_by_label("Theme").select_option("light")
    page.reload()
    expect(page.get_by_label("Theme")).to_have_value("light")
    assert not is_dark()
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.locator("main").evaluate("main => main.scrollWidth") == 360
    page.get_by_role("link", name="Models").click()
    expect(page.get_by_role("button", name="Unload")).to_be_in_viewport(ratio=1)


def test_only_the_consoles_own_origin_may_manage(smol):
    def status(host, origin):
        return smol.http.put("/models/none", headers={"host": host, "origin": origin}).status_code

    own = smol.url.removeprefix("http://")
    assert [status(own, each) for each in (smol.url, "http://127.0.0.1:1", "null")] == [404, 403, 403]
    assert status("rebound.example", "http://rebound.example") == 403
    assert [smol.http.get(f"/console/{each}").status_code for each in ("none.js", "..%2flogback.xml")] == [404, 404]


def test_only_models_that_chat_are_offered_and_reasoning_and_markdown_are_shown_safely(visit, several):
    page = visit(several)
    expect(page.get_by_role("combobox", name="Model").locator("option")).to_have_text(["thinker"])
    answer = say(page, "Hi")
    expect(answer.locator("details .markdown")).to_have_text("Let me see.")
    shown = {tag: answer.locator(tag).all_text_contents() for tag in ("h3", "strong", "li code", "pre", "a", "img")}
    code = 'if a:\n    print("<b>")'
    assert shown == {"h3": ["Plan"], "strong": ["bold"], "li code": ["a < b"], "pre": [code], "a": ["Go"], "img": []}
    assert (answer.locator("pre .p0").count() > 5, page.locator(".cut").text_content()) == (True, "")
    photograph(page, "markdown")
    page.get_by_label("Max tokens").fill("30")
    page.get_by_role("button", name="Clear").click()
    say(page, "Hi")
    expect(page.locator(".cut")).to_contain_text("Max tokens")


def test_nothing_typed_is_lost_to_an_early_stop_or_a_reload(visit, locked):
    page = visit(locked)
    draft = page.get_by_label("Message", exact=True)
    page.get_by_label("API key").fill(KEY)
    expect(page.get_by_role("combobox", name="Model")).to_have_value("reciter")
    page.get_by_label("System message").fill("Be brief")
    page.get_by_label("Temperature").fill("")
    page.get_by_label("Colour tokens").uncheck()
    with frozen(locked.workers()[0]):
        draft.press_sequentially("First\nSecond")
        draft.press("Escape")
        expect(draft).to_have_value("First\nSecond")
    page.reload()
    expect(draft).to_have_value("First\nSecond")
    expect(page.get_by_label("System message")).to_have_value("Be brief")
    expect(page.get_by_label("Temperature")).to_have_value("")
    expect(page.get_by_label("Colour tokens")).not_to_be_checked()


def test_a_card_changes_only_its_own_version_and_has_its_own_error(visit, several, tmp_path):
    page = visit(several)
    page.get_by_role("link", name="Models").click()
    card = page.get_by_role("article", name="handler", exact=True)
    card.get_by_label("Min workers").fill("3")
    card.get_by_role("button", name="Scale").click()
    expect(card.locator(".error")).to_contain_text("Max workers must be")
    card.get_by_label("Max workers").fill("3")
    expect(card.locator(".outcome")).to_be_empty()
    card.get_by_label("Min workers").fill("1")
    card.get_by_role("button", name="Scale").click()
    expect(card.locator(".outcome")).to_have_text("Scaling: done.")
    versions = [each["models"][0] for each in several.http.get("/models/handler").json()]
    assert [each["workerGroups"][0]["maxWorkers"] for each in versions] == [3, 1]
    waiting = f"import os, time\nwhile not os.path.exists('.go'):\n    time.sleep(0.05)\n{saying('')}"
    page.get_by_label("Directory").fill(str(model_dir(tmp_path / "slow", code=waiting)))
    page.get_by_role("button", name="Load", exact=True).click()
    page.get_by_label("Directory").fill("the next")
    (tmp_path / "slow/.go").touch()
    expect(page.locator("#outcome")).to_contain_text("done")
    expect(page.get_by_label("Directory")).to_have_value("the next")


def test_the_charts_have_a_time_axis_and_a_gap_for_a_silence(visit, several):
    page = visit(several)
    page.get_by_role("link", name="Charts").click()
    queued, line = page.locator(".readings strong").nth(2), page.locator(".line.first").nth(2)
    expect(queued).to_have_text("0")
    expect(page.locator("svg").first.locator("text").last).to_have_text(re.compile(r"\d:\d\d:\d\d"))
    with frozen(several.process):
        expect(page.locator("#connection")).to_have_text("The server does not answer.")
        expect(queued).to_have_text("–")
    expect(page.locator("#connection")).to_be_empty()
    expect(line).to_have_attribute("d", re.compile("^M.*M"))


def test_a_lost_connection_is_told_in_plain_words_until_it_is_back(visit, several):
    page = visit(several)
    expect(page.get_by_role("combobox", name="Model")).to_have_value("thinker")
    page.context.set_offline(True)
    page.get_by_label("Message", exact=True).press_sequentially("Hi\n")
    expect(page.locator("#chat-error")).to_have_text("The server does not answer.")
    page.context.set_offline(False)
    expect(page.locator("#chat-error")).to_be_empty()


def test_on_a_phone_the_message_box_is_in_view(visit, several):
    page = visit(several)
    page.set_viewport_size({"width": 360, "height": 600})
    say(page, "Hi")
    page.locator("main").evaluate("main => main.scrollTo(0, 0)")
    for control in (page.get_by_label("Message", exact=True), page.get_by_role("button", name="Send")):
        expect(control).to_be_in_viewport(ratio=1)
    photograph(page, "phone")


def test_throughput_does_not_fall_when_another_model_is_unloaded(visit, several):
    page = visit(several)
    for _ in range(4):
        several.text("a", model="base", max_tokens=200, ignore_eos=True)
    page.get_by_role("link", name="Charts").click()
    expect(page.locator(".readings strong").nth(2)).to_have_text("0")
    several.http.delete("/models/base")
    expect(page.locator("#charted")).not_to_contain_text("base")
    several.text("Say:", model="thinker", max_tokens=8)
    expect(page.locator(".readings strong").first).to_have_text(re.compile("[1-9]"))
