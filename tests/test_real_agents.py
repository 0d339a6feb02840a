"""Real agents finish a task with a tool loop, against a model that recites a fixed script."""

import json
import os
import subprocess
import sys
from itertools import pairwise

import pytest
from transformers import AutoTokenizer

from chat_templates import FAMILIES
from harness import ROOT
from reciter import save_reciter
from tiny_models import SMOLLM2

pytestmark = pytest.mark.slow_install

PATCH = "*** Begin Patch\n*** Add File: note.txt\n+hello\n*** End Patch"
SCRIPTS = {
    "codex": ("hermes", [("exec_command", {"cmd": "ls"}), ("exec_command", {"cmd": "echo hello > note.txt"})]),
    "codex-patch": ("hermes", [("exec_command", {"cmd": "ls"}), ("apply_patch", {"input": PATCH})]),
    "opencode": ("qwen_xml", [("read", {"filePath": "."}), ("write", {"filePath": "note.txt", "content": "hello"})]),
    "openai-agents": ("gemma4", [("write_file", {"path": "note.txt", "text": text}) for text in ("hi", "hello")]),
}


@pytest.mark.parametrize("agent", SCRIPTS)
def test_an_agent_finishes_its_task_from_the_prefix_cache(agent, tmp_path):
    family, calls = FAMILIES[SCRIPTS[agent][0]], SCRIPTS[agent][1]
    outputs = [*(family.output("Hm.", "Next.", [call]) for call in calls), "Done."]
    template = family.template + "CUE{{ messages | selectattr('role', 'eq', 'tool') | list | length }}"
    answers, tokenizer = {f"CUE{n}": text for n, text in enumerate(outputs)}, AutoTokenizer.from_pretrained(SMOLLM2)
    model = save_reciter(tmp_path / "model", template, answers, family.special.split(), tokenizer)
    command = ["unshare", "-rn", sys.executable, ROOT / "tests/run_agent.py", agent, tmp_path / "home", model]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout
    requests = json.loads(output.splitlines()[-1])
    print(requests)
    assert (tmp_path / "home/work/note.txt").read_text().strip() == "hello"
    assert [status for status, _, _ in requests] == [200] * 3
    for (_, num_old_tokens, _), (_, _, num_cached_tokens) in pairwise(requests):
        assert num_cached_tokens > min(0.9 * num_old_tokens, num_old_tokens - 33)  # The cache holds whole blocks.
