"""Checks the CPU's matrix product in every format. As a script it does so for the instruction set in force."""

import gguf
import numpy as np

from headrace.checkpoints.gguf.blocks import UNPACKERS, unpack
from headrace.kernels.bfloat16 import to_bfloat16, to_float32
from headrace.kernels.cpu.formats import (
    BF16,
    BF16_DOT,
    FP16,
    FP32,
    GROUP,
    INT4,
    INT8,
    PRUNED,
    Inputs,
    format_of,
    quantizing,
)
from headrace.kernels.cpu.gather import gather
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.cpu.linear import linear
from headrace.kernels.cpu.matrix import compressed, pack
from headrace.kernels.cpu.program import Counts, Program, Threads
from headrace.kernels.quantized import FP8, Quantized, as_floats, concatenated

FORMS = [FP32, FP16, BF16, INT8, INT4, *[BF16_DOT] * ISA.has_bfloat16_dot]
KINDS = [*UNPACKERS, "FP8", "Q4_K+Q6_K"]
TELLING_KINDS = ["Q5_K", "Q6_K", "IQ4_XS", "FP8"]  # Between them, they take most ways of unpacking and scaling.


def multiply(matrix, rows, num_threads=1):
    plain, inputs = (Inputs(form, len(rows), matrix.num_groups) for form in (FP32, matrix.form))
    padded = np.zeros((plain.max_rows, matrix.num_groups * GROUP), np.float32)
    padded[: len(rows), : rows.shape[1]] = rows
    tiles = padded.reshape(-1, FP32.tile_rows, matrix.num_groups, GROUP).transpose(0, 2, 1, 3)
    plain.data.reshape(-1).view(np.float32)[:] = tiles.reshape(-1)
    out = np.zeros((len(rows), matrix.num_panels * GROUP), np.float32)
    Program([gather(plain, inputs, None), linear(matrix, inputs, out, num_threads)], Threads(num_threads)).run(
        Counts(len(rows))
    )
    return out


def as_stored(form, weights):
    """What to pack, and the floats that it stands for."""
    if form == INT4:
        small = quantizing.to_int4(weights)
        return small, as_floats(small)
    if form == INT8:
        return weights, pack(INT8, weights).rows(np.arange(len(weights)))
    stored = weights if form == FP32 else weights.astype(np.float16) if form == FP16 else to_bfloat16(weights)
    return stored, to_float32(stored)


def random_blocks(kind, num_rows, num_inputs, size=1.0):
    """Rows of a GGUF type with any bits in their values, and scales that make the weights of about that size."""
    noise, number = np.random.default_rng(0), gguf.GGMLQuantizationType[kind]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[number]
    blocks = noise.integers(0, 256, (4000, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, number)).max(1)
    usable = blocks[(peaks > 0.1 * size) & (peaks < 3 * size)]
    return usable[noise.integers(0, len(usable), num_rows * num_inputs // block_size)].reshape(num_rows, -1)


def quantized(kind, num_outputs, num_inputs):
    if kind == "FP8":
        values = np.random.default_rng(0).integers(0, 256, (num_outputs, num_inputs), np.uint8) & 0xF7
        return Quantized.in_groups(
            FP8, values, np.linspace(0.01, 0.02, num_outputs * 2, dtype=np.float32).reshape(-1, 2), num_inputs // 2
        )
    parts = kind.split("+")
    return concatenated(*(unpack(part, random_blocks(part, num_outputs // len(parts), num_inputs)) for part in parts))


def check(form, num_outputs, num_inputs, num_rows):
    """`form` is a format for floats, or one of KINDS."""
    noise = np.random.default_rng(0)
    weights, rows = (noise.normal(size=(each, num_inputs)).astype(np.float32) for each in (num_outputs, num_rows))
    weights[0], weights[1], weights[2], rows[0], rows[1] = 1, -1, 0, 1, -1  # The largest sums that integers can have.
    if isinstance(form, str):
        stored = quantized(form, num_outputs, num_inputs)
        stored.values[0] = np.nanargmax(stored.scheme.levels)
        form, floats = format_of(stored.scheme), as_floats(stored)
        rows[2:] = noise.integers(-60, 61, rows[2:].shape)  # With each group's peak at 127, int8 holds these exactly.
        rows[2:, 0::GROUP], rows[2:, 1::GROUP] = 127, 0
        rows[:2], tolerance = rows[:2] * np.tile([127, 0], num_inputs // 2), 3e-3
    else:
        (stored, floats), tolerance = as_stored(form, weights), 1e-5 if form.input_bytes == 4 else 0.05
    matrix = pack(form, stored, bias := noise.normal(size=num_outputs))
    np.testing.assert_allclose(matrix.rows(np.arange(num_outputs)), floats, rtol=1e-6, atol=1e-6)
    together, expected = multiply(matrix, rows), rows @ floats.T + bias
    np.testing.assert_allclose(together, expected, rtol=tolerance / 2, atol=tolerance * num_inputs**0.5)
    for count in range(1, min(num_rows, form.tile_rows + 2)):
        np.testing.assert_array_equal(multiply(matrix, rows[-count:]), together[-count:])


def check_pruned(share):
    noise = np.random.default_rng(0)
    weights, rows = (noise.normal(size=(each, 1100)).astype(np.float32) for each in (70, 50))
    assert compressed(pack(INT8, weights)).form == INT8
    dense = pack(INT8, weights * (noise.random(weights.shape) >= share))
    pruned = compressed(dense)
    assert (pruned.form, pruned.squares.nbytes < (1.17 - 0.94 * share) * dense.squares.nbytes) == (PRUNED, True)
    for count in (1, 9, 50):
        np.testing.assert_array_equal(multiply(pruned, rows[:count], 2), multiply(dense, rows[:count]))


def check_all():
    for each in [*FORMS, *TELLING_KINDS]:
        check(each, 64, 1280, 40)


if __name__ == "__main__":
    check_all()
