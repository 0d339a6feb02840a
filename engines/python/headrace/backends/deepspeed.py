"""The transformers backend, with tensor parallelism by DeepSpeed."""

from typing import Any

import deepspeed
import torch

from headrace.backends.transformers.loader import runner_around
from headrace.backends.transformers.pretrained import load_pretrained
from headrace.contracts.plan import LoadPlan
from headrace.contracts.runner import Runner
from headrace.contracts.settings import Settings


def use_plain_all_reduce() -> None:
    """DeepSpeed's CPU all-reduce compiles for a minute, leaves files in /dev/shm, and crashes under other launchers."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def load(plan: LoadPlan, settings: Settings) -> Runner:
    def shard(kind: Any) -> Any:
        whole = load_pretrained(kind, plan.weights, settings, plan.share, device_map="cpu")
        dtype = whole.dtype
        if dtype == torch.float16 and plan.share.device == "cpu":  # DeepSpeed refuses float16 on a CPU.
            dtype = torch.float32
        try:
            # DeepSpeed's injected kernels keep their own KV cache, which would rule out paged attention.
            options = {"tensor_parallel": {"tp_size": plan.share.num_ranks}, "replace_with_kernel_inject": False}
            return deepspeed.init_inference(whole, dtype=dtype, **options).module
        except AssertionError as error:
            raise settings.error(
                "option.tensor_parallel_degree", f"DeepSpeed cannot shard this model: {error}"
            ) from error

    use_plain_all_reduce()
    return runner_around(shard, plan, settings)
