"""`headrace chat`, `check` and `bench`."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import pytest
import typer.main
from typer.testing import CliRunner

from harness import CHAT, HEADRACE, PATIENCE_SECONDS, ROOT, http_site, model_dir, user
from headrace.cli import app
from reciter import save_reciter
from tiny_models import SMOLLM2, change_config, save_model

SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture
def run(monkeypatch):
    """In this process, which has the libraries already."""
    monkeypatch.setattr(os, "environ", os.environ.copy())  # The commands set variables for the processes they start.

    def invoke(*arguments, **options):
        result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False, **options)
        return result.exit_code, result.output

    return invoke


@pytest.fixture(scope="module")
def other():
    """A strict server that reports no usage, and cuts every fourth answer short."""

    class Handler(BaseHTTPRequestHandler):
        bodies = []

        def do_POST(self):
            self.bodies.append(body := json.loads(self.rfile.read(int(self.headers["content-length"]))))
            is_allowed = self.headers["authorization"] == "Bearer k" and self.path == "/api/v9/chat/completions"
            self.send_response(400 if "ignore_eos" in body else 200 if is_allowed else 401)
            self.end_headers()
            if "ignore_eos" in body:
                self.wfile.write(b'{"error": {"message": "Unknown \\u001b[2J ignore_eos"}}')
                return
            choices = [{"delta": {"role": "assistant"}}, *[{"delta": {"content": "a"}}] * 3, {"finish_reason": "stop"}]
            for choice in choices[: 5 if len(self.bodies) % 4 else 2]:
                self.wfile.write(f": ping\r\n\r\ndata:{json.dumps({'choices': [choice]})}\r\n\r\n".encode())

    with http_site(Handler) as url:
        yield f"{url}/api/v9/"


def test_chat_keeps_the_history_until_it_is_cleared(run, smol):
    def answer(*messages):
        return smol.json(CHAT, messages=[SYSTEM, *messages], temperature=0, max_tokens=8)["choices"][0]["message"]

    first = answer(*user("I am Ada."))
    second, afresh = answer(*user("I am Ada."), first, *user("Who am I?")), answer(*user("Who am I?"))
    flags = ["--system", "Be brief.", "--temperature", 0, "--max-tokens", 8]
    said = run("chat", smol.url, *flags, input="I am Ada.\r\n\nWho am I?\n/clear\nWho am I?\n/exit\nMore\n")
    assert (said, second != afresh) == (
        (0, "".join(f"{message['content']}\n" for message in (first, second, afresh))),
        True,
    )


def test_chat_runs_a_model_itself_and_prints_no_control_character(tmp_path):
    folder = save_reciter(tmp_path, "Say:", {"Say:": "\x1b[2J[bold]ok"})
    command = [HEADRACE, "chat", folder, "-o", "option.dtype=fp32", "--max-tokens", "20"]
    assert subprocess.run(command, input="Hi\n", capture_output=True, text=True).stdout == "\ufffd[2J[bold]ok\n"


def test_in_a_terminal_ctrl_c_stops_only_the_answer(smol):
    def read_until(pattern):
        seen = b""
        while not re.search(pattern, seen):
            seen += os.read(ours, 1024)

    ours, theirs = pty.openpty()
    left, command = smol.metric("requests_total", status="499"), [HEADRACE, "chat", smol.url, "--temperature", "0"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        read_until(b"> ")
        os.write(ours, b"Write a long story.\n")
        read_until(rb"(?s)story\..{60}")
        process.send_signal(signal.SIGINT)
        read_until(rb"\n(\x1b\S+)?> $")
        smol.wait_until_idle()
        os.write(ours, b"\x04")
        assert (process.wait(PATIENCE_SECONDS), smol.metric("requests_total", status="499") - left) == (0, 1)
    os.close(ours)


def test_bench_counts_what_the_server_counts(run, smol, tmp_path):
    before = [smol.metric(f"{kind}_tokens_total") for kind in ("generated", "cached")]
    flags = ["--streams", "1, 3", "--requests", 3, "--prompt-tokens", 40, "--output-tokens", 5]
    status, output = run("bench", f"{smol.url}/v1", *flags, "--json", tmp_path / "r", "--chart", tmp_path / "c.svg")
    results = json.loads((tmp_path / "r").read_text())
    assert (status, results["model"], "3/3" in output, "p99" in output) == (0, "smollm2", True, True)
    assert [smol.metric(f"{kind}_tokens_total") for kind in ("generated", "cached")] == [before[0] + 35, before[1]]
    for count, result in zip((1, 3), results["rounds"], strict=True):
        assert (result["streams"], result["errors"], result["output_tokens"]) == (count, 0, 15)
        assert result["prompt_tokens"] in range(120, 127)  # The first word has no space, and may be in pieces.
        assert result["output_tokens_per_second"] == pytest.approx(15 / result["seconds"])
        first, whole = result["time_to_first_token_ms"], result["request_duration_ms"]
        assert 0 < first["p50"] <= first["p90"] <= first["p99"] < whole["p99"] < 1000 * result["seconds"]
    assert "Time between tokens" in (tmp_path / "c.svg").read_text()


def test_ctrl_c_ends_bench_while_its_streams_run(smol):
    flags = ["--streams", "2", "--output-tokens", "8000"]
    without_warm_up = "from headrace.cli import app; from headrace.client import workload as w"
    without_warm_up += "; s = w.send; w.send = lambda *_: setattr(w, 'send', s)"
    with subprocess.Popen([sys.executable, "-c", f"{without_warm_up}; app()", "bench", smol.url, *flags]) as process:
        left = smol.metric("requests_total", status="499")
        smol.wait_until_running(2)
        process.send_signal(signal.SIGINT)
    smol.wait_until_idle()
    assert (process.returncode, smol.metric("requests_total", status="499") - left) == (130, 2)


def test_bench_measures_another_kind_of_server_and_reports_its_failures(run, other, tmp_path):
    flags = ["bench", other, "--chat", "--model", "m", "--streams", 1, "--json", tmp_path / "r"]
    status, output = run(*flags, "--api-key", "k")
    assert (status, "400: Unknown \ufffd[2J ignore_eos" in output) == (1, True)
    status, output = run(*flags, "--no-ignore-eos", env={"HEADRACE_API_KEY": "k"})
    (result,) = json.loads((tmp_path / "r").read_text())["rounds"]
    assert (status, result["errors"], result["output_tokens"], result["prompt_tokens"]) == (1, 1, 9, None)
    assert "1 failed" in output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["bench", "127.0.0.1:1"], "did not answer"),
        (["bench", "http://ada:hush@127.0.0.1"], "expected a plain URL"),
        (["bench", "http://[", "--streams", "1"], "expected a URL"),
        (["bench", "127.0.0.1:1", "--streams", "0"], "1 to 4096"),
        (["bench", "127.0.0.1:1", "--chart", "a.txt"], ".png"),
        (["bench", "127.0.0.1:1", "--json", "/no/where"], "folder that exists"),
        (["chat", "127.0.0.1:1", "-o", "a=b"], "its own settings"),
        (["check", "/no/where"], "no such file"),
    ],
)
def test_a_bad_call_says_why(run, arguments, words):
    status, output = run(*arguments)
    assert (status > 0, words in output) == (True, True), output


def test_check_agrees_with_the_server_and_downloads_no_weights(smol, tmp_path):
    variables = {"HF_HUB_CACHE": str(tmp_path), "OPTION_DTYPE": "fp32", "SERVING_API_KEY": "hush"}
    command = [HEADRACE, "check", ROOT / "examples/smollm2", "-o", "option.speculate=2", "--all"]
    output = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True).stdout
    rows = {name: rest for name, *rest in (re.split("  +", line) for line in output.splitlines())}
    assert rows["Backend"] == ["native"]
    assert rows["option.model_id"] == [SMOLLM2, str(ROOT / "examples/smollm2/serving.properties")]
    sources = [rows[key][1] for key in ("option.dtype", "option.speculate", "job_queue_size")]
    assert (sources, "hush" in output) == (["OPTION_DTYPE", "command line", "default"], False)
    weights, num_tokens, cache = map(int, smol.wait_for_log(r"(?s)take (\d+) MiB.*holds (\d+) .*? (\d+) MiB").groups())
    assert float(rows["Weights"][0].split()[1]) == pytest.approx(weights, rel=0.05)
    assert float(rows["KV cache"][0].split()[0]) == pytest.approx(1024 * cache / num_tokens, rel=0.01)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 1 << 20


@pytest.mark.parametrize(
    ("lines", "status", "words"),
    [
        (["option.dtype=fp7", "batch_size=x", "option.quantise=1"], 1, ["fp7", "batch_size=x", "mean option.quantize"]),
        (["option.task=text-embeding"], 1, ["no such task"]),
        (["option.chat_template=none.jinja"], 1, ["option.chat_template=none.jinja"]),
        (["option.max_model_len=999999"], 1, ["positions"]),
        (["option.engine=transformers", "option.quantize=int4"], 1, ["only native"]),
        (["option.max_batch_total_tokens=999999999"], 1, ["the weights leave"]),
        (["required_memory_mb=999999999"], 1, ["too little memory"]),
        (["option.quantize=int8", "maxWorkers=3"], 0, ["native, int8", "1 to 3 on the CPU"]),
        (["option.ray_address=127.0.0.1:1"], 0, ["runs elsewhere"]),
    ],
)
def test_check_finds_what_would_stop_a_load(run, tiny_dir, tmp_path, lines, status, words):
    said = run("check", model_dir(tmp_path, f"option.model_id={tiny_dir}", *lines))
    assert (said[0], [word for word in words if word not in said[1]]) == (status, []), said[1]


def test_check_runs_and_installs_nothing(run, tmp_path):
    folder = model_dir(tmp_path / "a", "option.hf_token=hush", code=f"open('{tmp_path}/ran', 'w')\ndef handle(x): ...")
    (folder / "requirements.txt").write_text("./no-such-package")
    status, output = run("check", folder)
    assert (status, "model.py" in output, "hush" in output, (tmp_path / "ran").exists()) == (0, True, False, False)
    assert "line 2" in run("check", model_dir(folder, code="def handle(x):\n  (]"))[1]
    change_config(unknown := save_model(tmp_path / "b"), model_type="of-tomorrow")
    assert "of-tomorrow" in run("check", unknown)[1].partition("Error: config.json")[2]


def test_every_command_and_flag_has_help_and_a_place_in_the_manual(run):
    manual = "".join((ROOT / "docs" / page).read_text() for page in ("commands.md", "settings.md"))
    for name, command in typer.main.get_command(app).commands.items():
        assert "Example: headrace" in run(name, "--help")[1]
        for parameter in (option for option in command.params if not getattr(option, "hidden", False)):
            assert parameter.help, (name, parameter.name)
            assert not parameter.opts[0].startswith("-") or any(flag in manual for flag in parameter.opts), parameter
