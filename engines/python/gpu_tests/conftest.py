"""These tests need only PyTorch, Triton, transformers and pytest. With no GPU they use Triton's interpreter.

Triton reads that switch when it is imported, so they need a process of their own.
"""

import os

import pytest
import torch

from quick_interpreter import quicken_interpreter

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    quicken_interpreter()


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session", autouse=True)
def interpreted_bfloat16():
    """The interpreter holds bfloat16 as integers, and multiplies those. It casts correctly only by way of float32."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder

    dot, cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl
    binary = InterpreterBuilder.binary_op

    def widened_dot(builder, a, b, *rest):
        return dot(builder, *(cast(builder, each, tl.float32) for each in (a, b)), *rest)

    def widened_cast(builder, value, kind):
        return cast(builder, cast(builder, value, tl.float32) if kind.scalar == tl.bfloat16 else value, kind)

    def widened_binary(builder, a, b, operation):
        if a.dtype.scalar != tl.bfloat16:
            return binary(builder, a, b, operation)
        result = binary(builder, *(cast(builder, side, tl.float32) for side in (a, b)), operation)
        return result if result.data.dtype == bool else cast(builder, result, tl.bfloat16)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterpreterBuilder, "binary_op", widened_binary)
        patch.setattr(InterpreterBuilder, "create_dot", widened_dot)
        patch.setattr(InterpreterBuilder, "cast_impl", widened_cast)
        yield


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tiny_models import save_model

    return save_model(tmp_path_factory.mktemp("tiny_llama"))
