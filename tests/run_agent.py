"""Runs one real agent against a server, set up as docs/agents.md says, in a network namespace with only loopback.

    unshare -rn python tests/run_agent.py AGENT HOME SERVER_ARGUMENTS...

It prints each inference request's status, prompt tokens and cached tokens, as JSON.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from harness import ROOT, Server

TOOLS = ROOT / ".tools/agents"
TASK = "Write the word hello to the file note.txt."
CODEX_OFFLINE = ["-c", "analytics.enabled=false", "-c", "check_for_update_on_startup=false"]
CODEX = [TOOLS / "node_modules/.bin/codex", "exec", *CODEX_OFFLINE, "--skip-git-repo-check", "-s", "workspace-write"]
AGENTS = {  # The language of its example in the docs, the file for that, and the command.
    "codex": ("toml", ".codex/config.toml", [*CODEX, TASK]),
    "codex-patch": ("toml", ".codex/config.toml", [*CODEX, "-m", "gpt-5.5", TASK]),  # This name gets `apply_patch`.
    "opencode": (
        "json",
        ".config/opencode/opencode.json",
        [*TOOLS.glob("node_modules/opencode-linux-*64/bin/opencode"), "run", "--title", "Note", TASK],
    ),
    "openai-agents": ("py", "agent.py", [TOOLS / "venv/bin/python", "../agent.py"]),
}
OPENCODE_OFFLINE = [f"OPENCODE_DISABLE_{name}" for name in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "SHARE")]


def main(agent, home, *server_arguments):
    (language, file, command), home = AGENTS[agent], Path(home)
    (home / "work").mkdir(parents=True)
    (home / file).parent.mkdir(parents=True, exist_ok=True)
    (home / file).write_text(re.search(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs/agents.md").read_text())[1])
    variables = {"HOME": str(home), "PATH": f"{Path(shutil.which('node')).parent}:/usr/bin:/bin"}
    variables |= dict.fromkeys(OPENCODE_OFFLINE, "1")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with Server(server_arguments, port=8080, variables={"HF_HUB_OFFLINE": 1}) as server:
        server.ready()
        options = {"env": variables, "cwd": home / "work", "stdin": subprocess.DEVNULL, "stdout": sys.stderr}
        subprocess.run(command, check=True, timeout=3000, **options)
        rows = re.findall(r"method=POST .* status=(\d+)(?:.* prompt_tokens=(\d+) cached_tokens=(\d+))?", server.log)
    print(json.dumps([[int(number or 0) for number in row] for row in rows]))


if __name__ == "__main__":
    main(*sys.argv[1:])
