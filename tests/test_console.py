"""The console, in headless Chromium. With SCREENSHOTS set to a folder, pictures of it go there."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from harness import PATIENCE_SECONDS, Server, model_dir, saying
from reciter import save_reciter

KEY = "clé secrète"
MARKUP = '<img src=x onerror="document.title=1"></p><script>alert(1)</script> 🦒 &amp;'
NAME = "<b>org</b>/a#?%"

expect.set_options(timeout=1000 * PATIENCE_SECONDS / 4)


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    reciter = save_reciter(tmp_path_factory.mktemp("console") / "reciter", "Say:", {"Say:": MARKUP})
    with Server([reciter], variables={"SERVING_API_KEY": KEY}) as server:
        yield server.ready()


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
    return page.locator(".message p").last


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
    assert answer.text_content() == choice["message"]["content"] == run_snippet(page, "Python")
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
    expect(page.locator("#chat-error")).to_contain_text("8192")
    expect(draft).to_have_value("Write a long story.")
    page.get_by_label("Max tokens").fill("8000")
    page.get_by_label("Temperature").fill("0")
    left = smol.metric("requests_total", status="499")
    draft.press("Enter")
    expect(page.locator(".message span").nth(3)).to_be_attached()
    draft.press("Escape")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    smol.wait_until_idle()
    assert (smol.metric("requests_total", status="499") - left, page.locator(".message").count()) == (1, 2)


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
    expect(page.locator("#outcome")).to_have_text(f"Unloading {NAME}:v 1: done.")
    expect(page.get_by_role("article")).to_have_count(1)
    assert len(locked.workers()) == 1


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
