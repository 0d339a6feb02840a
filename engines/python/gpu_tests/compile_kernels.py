"""`python compile_kernels.py 80`: builds every kernel for that architecture, and prints its shared memory."""

import json
import sys
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from headrace.kernels.gpu import checks
from headrace.kernels.gpu.trials import Heads, Trials
from matmul_kinds import matmul_kinds

target = GPUTarget("cuda", int(sys.argv[1]), 32)
driver = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
triton.runtime.driver.set_active(SimpleNamespace(**driver))
shared_bytes = {}


def build(kernel, grid, *arguments, **constants):
    built = kernel.warmup(*arguments, grid=grid, **constants)
    assert built.asm["cubin"]
    shared_bytes[built.name] = max(shared_bytes.get(built.name, 0), built.metadata.shared)


for module in checks.MODULES.values():
    import_module(f"headrace.kernels.gpu.{module}").launch = build
CASES = [(torch.bfloat16, Heads(32, 8, 128, 128), None), (torch.float16, Heads(2, 1, 256, 256), 50.0)]
CASES += [(torch.bfloat16, Heads(8, 1, 512, 512), None), (torch.bfloat16, Heads(20, 1, 576, 576), None)]
CASES += [(torch.float32, Heads(6, 2, 12, 12), None)]
for dtype, heads, cap in CASES if target.arch < 90 else CASES[:2]:  # The rest try the smaller cards' shared memory.
    trials = Trials(torch.device("cpu"), dtype)
    every = {
        "attend": trials.of(
            "attend", [(heads, dtype, cap, (), bool(cap)), *[(heads, torch.int8, None)] * (heads.num_kv == 8)]
        ),
        "add_and_norm": trials.of("add_and_norm", [(4096,), (1536, True, False)]),
        "norm": trials.norm(2816),
        "rope_and_store": trials.of(
            "rope_and_store",
            [(heads, bool(cap), bool(cap)), (replace(heads, num_kv=0), True), (heads, False, False, False)],
        ),
        "gate": trials.gate(14336),
        "convolve": trials.of("convolve", [(6144, 4), (2048, 3, True, False)]),
        "selective_scan": trials.selective_scan(8, 64, 128, 64),
        "delta_rule": trials.delta_rule(16, 32, 128, 128),
        "gated_norm": trials.gated_norm(32, 128),
        "matmul": trials.of("matmul", [*matmul_kinds(1, 256, 1024, dtype)[:2], *matmul_kinds(4, 256, 1024, dtype)[2:]]),
        "perturb": trials.perturb(128256),
    }
    for name in checks.MODULES:
        for arguments in every[name]:
            checks.triton_kernel(name)(*arguments)
print(json.dumps(shared_bytes))
