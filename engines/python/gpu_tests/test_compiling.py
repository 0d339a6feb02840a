import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from headrace.kernels.gpu import checks

SHARED_BYTES = 99 << 10  # Of an A10G or an L4.


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_every_kernel_compiles_and_fits_the_smaller_cards(architecture):
    variables = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), architecture]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    needs = json.loads(done.stdout)
    assert needs.keys() == {"_merge", *(f"_{name}" for name in checks.MODULES)}
    assert max(needs.values()) <= SHARED_BYTES, needs
