import subprocess
import sys

import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu.shapes import SHAPES


def test_every_contender_gives_a_rate(pytestconfig):
    command = [sys.executable, "-m", "benchmarks.gpu", "--shapes", "tiny", "--streams", "1", "2"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    rows = [line.split("|") for line in done.stdout.splitlines() if line.startswith("| tiny")]
    assert (len(rows), "no result" in done.stdout) == (2, False), done.stdout + done.stderr


def test_the_shapes_are_llama_3s_and_the_time_limits_fit_ten_minutes():
    for name, num_parameters in {"1B": 1_235_814_400, "8B": 8_030_261_248}.items():
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(SHAPES[name].config())
        assert model.num_parameters() == num_parameters
        products = (each.weight.numel() for each in model.modules() if isinstance(each, torch.nn.Linear))
        assert SHAPES[name].num_step_bytes == 2 * sum(products)
    assert sum(SHAPES["1B"].seconds + SHAPES["8B"].seconds) <= 570
