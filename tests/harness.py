"""Runs the real `headrace serve` on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path

import httpx
import openai
import psutil

from headrace.storage.cache_files import cache_dir, make_private

ROOT = Path(__file__).parent.parent
HEADRACE = Path(sys.executable).with_name("headrace")
PATIENCE_SECONDS = 240  # Only so that a hang ends: no test asserts a speed.
KEEP_ALIVE, PING = b": keep-alive\n\n", b'event: ping\ndata: {"type":"ping"}\n\n'
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"


class Server:
    def __init__(self, arguments, command=(HEADRACE, "serve"), port=0, variables=None, **popen):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        arguments = [*command, *arguments, *([] if port is None else ["--port", port])]
        popen.setdefault("env", os.environ | {name: str(value) for name, value in (variables or {}).items()})
        self.process = subprocess.Popen(list(map(str, arguments)), stdout=self._log, stderr=self._log, **popen)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(PATIENCE_SECONDS)
        print(self.log)
        self._log.close()

    @property
    def log(self):
        """Without seeking: the server shares the file's position, and would write over its own lines."""
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def wait_for_log(self, pattern):
        wait_until(lambda: re.search(pattern, self.log) or self.process.poll() is not None)
        found = re.search(pattern, self.log)
        assert found, self.log
        return found

    def connect(self):
        self.url = self.wait_for_log(r'Listening on ([^\s"]+)["\n]')[1]
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE_SECONDS, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)
        return self

    def ready(self):
        self.connect().wait_for_log("Headrace is serving")
        return self

    def post(self, route, **body):
        return self.http.post(route, content=json.dumps(body), headers={"content-type": "application/json"})

    def json(self, route, **body):
        response = self.post(route, **body)
        assert response.status_code == 200, response.text
        return strict_json(response.content)

    def events(self, route, **body):
        response = self.post(route, stream=True, **body)
        assert response.status_code == 200, response.text
        *events, done, rest = response.content.replace(KEEP_ALIVE, b"").split(b"\n\n")
        assert (done, rest) == (b"data: [DONE]", b"")
        return [strict_json(each.removeprefix(b"data: ")) for each in events]

    def text(self, prompt, **body):
        return self.json(TEXT, prompt=prompt, **{"temperature": 0, **body})["choices"][0]["text"]

    def streamed_text(self, prompt, **body):
        return "".join(
            each["choices"][0]["text"] for each in self.events(TEXT, prompt=prompt, **{"temperature": 0, **body})
        )

    @contextmanager
    def open_request(self, route, **body):
        """A bare socket, which reads nothing unless the test does."""
        data = json.dumps(body).encode()
        with socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), PATIENCE_SECONDS) as connection:
            key = self.http.headers.get("authorization", "")
            head = f"POST {route} HTTP/1.1\r\nHost: x\r\nAuthorization: {key}\r\nContent-Length: {len(data)}\r\n\r\n"
            connection.sendall(head.encode() + data)
            yield connection

    def metric(self, name, **labels):
        lines = (line for line in self.http.get("/metrics").text.splitlines() if line.startswith(f"headrace_{name}{{"))
        return sum(float(line.split()[-1]) for line in lines if all(f'{k}="{v}"' in line for k, v in labels.items()))

    def act(self, model, action, **options):
        """Runs a function of handlers/probe.py."""
        return self.http.post(
            f"/predictions/{model}", **options | {"headers": {"x-do": action, **options.get("headers", {})}}
        )

    def wait_until_running(self, count):
        wait_until(lambda: self.metric("running_requests") == count)

    def wait_until_idle(self):
        wait_until(lambda: not any(map(self.metric, ("queued_requests", "running_requests", "kv_used_blocks"))))

    def workers(self):
        return psutil.Process(self.process.pid).children()


def model_dir(folder, *lines, code=None):
    """`code` is a model.py, or the name of one in handlers/."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "serving.properties").write_text("\n".join(lines))
    if code:
        (folder / "model.py").write_text(code if "\n" in code else (ROOT / "tests/handlers" / code).read_text())
    return folder


@contextmanager
def http_site(handler, host="127.0.0.1"):
    """Gives its URL."""
    with ThreadingHTTPServer((host, 0), handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            yield f"http://{host}:{listener.server_port}"
        finally:
            listener.shutdown()


def program(*names):
    """The first of them that is on the path, or that install-programs has provided."""
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin", str(ROOT / ".tools/prometheus/usr/bin")])
    found = [each for name in names if (each := shutil.which(name, path=path))]
    assert found, f"There is no {names[0]}. Run tests/install-programs."
    return found[0]


def saying(text):
    """A model.py that answers every request with `text`."""
    return f"from djl_python import Output\n\ndef handle(inputs):\n    return Output().add({text!r})\n"


def at_once(*calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(lambda call: call(), calls))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.05)


def without_keep_alives(response):
    """When they come depends on the machine's speed."""
    return response.content.replace(KEEP_ALIVE, b"").replace(PING, b"").decode()


def strict_json(data):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(data.decode("utf-8"), parse_constant=refuse)


def assert_refused(response, *words, status=400):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), response.text
    error = response.json()["error"]
    message = error["message"] if status == 400 else error
    assert all(word in message for word in words), message


def user(content):
    return [{"role": "user", "content": content}]


def own_cache(folder):
    """A value for XDG_CACHE_HOME under which all is empty but the kernels, which take half a minute to compile."""
    (folder / "headrace").mkdir(parents=True)
    make_private(kernels := cache_dir("kernels"))
    (folder / "headrace/kernels").symlink_to(kernels)
    return folder
