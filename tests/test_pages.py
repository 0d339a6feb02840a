"""A web page cannot use a server that has no key, unless it is invited."""

from http.server import BaseHTTPRequestHandler

import pytest

from harness import Server, http_site, model_dir, saying

CHROME = {"user-agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 Chrome/140.0"}
FETCH = "([url, options]) => fetch(url, options).then(answer => answer.status)"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = model_dir(tmp_path_factory.mktemp("pages") / "m", code=saying("hello"))
    with Server([folder, "-o", "cors_allowed_origin=https://App.example:443, http://lab.example:8080/"]) as server:
        yield server.ready()


class EmptyPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()


def test_a_listed_page_may_send_json_and_a_key(server):
    answer = server.http.options("/v1/completions", headers={"origin": "https://app.example"})
    assert answer.headers["access-control-allow-headers"] == "*, authorization"


@pytest.mark.parametrize(
    ("call", "headers"),
    [
        ("POST /invocations", {"origin": "https://page.example"}),
        ("POST /v1/chat/completions", {"origin": "null"}),
        ("POST /invocations", {"origin": "http://localhost:3000"}),
        ("GET /invocations", {"sec-fetch-site": "cross-site"}),
        ("POST /invocations", {"host": "rebound.example:8080", "origin": "http://rebound.example:8080"}),
        ("GET /v1/models", {"host": "rebound.example:8080", **CHROME}),
        ("GET /ping", {"host": "rebound.example", "referer": "http://rebound.example/"}),
    ],
)
def test_a_strangers_page_is_refused(server, call, headers):
    response = server.http.request(*call.split(), headers=headers)
    assert response.status_code == 403
    assert "cors_allowed_origin" in response.text


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "api.example", "x-forwarded-for": "192.0.2.1"},
        {"host": "api.example", "sec-fetch-mode": "cors", "accept-language": "*", "user-agent": "node"},
        {"origin": "https://app.example", "sec-fetch-site": "cross-site"},
        {"host": "lab.example:8080", "origin": "http://lab.example:8080"},
        {"host": "gpu-box:8080", "origin": "http://gpu-box:8080", **CHROME},
        {"origin": "https://chat.example", "sec-fetch-site": "same-origin"},
        {"origin": "chrome-extension://abc"},
    ],
    ids=["proxy", "node", "invited", "invited name", "local name", "console behind https", "extension"],
)
@pytest.mark.parametrize("method", ["GET", "POST"])
def test_other_clients_are_served(server, method, headers):
    assert server.http.request(method, "/invocations", headers=headers).status_code == 200


def test_in_a_browser_another_site_starts_no_work(server, browser):
    before = server.metric("requests_total")
    with http_site(EmptyPage) as site, browser.new_page() as page:
        page.goto(site)
        for options in ({"method": "POST", "body": "{}"}, {"method": "GET"}):
            page.evaluate(FETCH, [f"{server.url}/invocations", {"mode": "no-cors", **options}])
    assert server.metric("requests_total") == before


@pytest.mark.parametrize(("name", "status"), [("rebound.example", 403), ("127.0.0.1", 200)])
def test_in_a_browser_a_page_under_a_rebound_name_reads_nothing(server, browser, name, status):
    with browser.new_page() as page:
        page.goto(server.url.replace("127.0.0.1", name) + "/openapi.json")
        assert page.evaluate(FETCH, ["/invocations", {"method": "POST", "body": "{}"}]) == status
        assert page.evaluate(FETCH, ["/metrics", {"referrerPolicy": "no-referrer"}]) == status
