"""As handlers for DeepSpeed and MPI are written: every rank runs the same code, and takes part in each collective."""

import os
from pathlib import Path

import torch
import torch.distributed as dist

from djl_python import Output

RANK = int(os.environ["LOCAL_RANK"])
dist.init_process_group("gloo")


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def count():
    try:
        for number in range(10**9):
            yield gathered(number + RANK)
    finally:
        Path(f"closed-{RANK}").touch()


def handle(inputs):
    if inputs.is_empty():
        return None
    if inputs.get_as_string() == "count":
        return Output().add_stream_content(count())
    if inputs.get_as_string() in ("fail", f"fail in {RANK}"):
        raise ValueError("As asked")
    own = [os.environ["OMPI_COMM_WORLD_RANK"], inputs.get_as_string(), inputs.get_property("tensor_parallel_degree")]
    everyones = {"seen": gathered(own), "drawn": gathered(torch.rand(1).item())}
    return Output().add(everyones) if RANK == 0 else None
