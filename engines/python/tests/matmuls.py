"""Checks the CPU's matrix product in every format. As a script it does so for the instruction set in force."""

import numpy as np

from headrace.kernels.bfloat16 import to_bfloat16, to_float32
from headrace.kernels.cpu import quantizing
from headrace.kernels.cpu.formats import BF16, BF16_DOT, FP16, FP32, GROUP, INT4, INT8, Inputs
from headrace.kernels.cpu.gather import gather
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.cpu.linear import linear
from headrace.kernels.cpu.matrix import pack
from headrace.kernels.cpu.program import Counts, Program, Threads
from headrace.kernels.int4 import as_floats

FORMS = [FP32, FP16, BF16, INT8, INT4, *[BF16_DOT] * ISA.has_bfloat16_dot]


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


def check(form, num_outputs, num_inputs, num_rows):
    noise = np.random.default_rng(0)
    weights, rows = (noise.normal(size=(each, num_inputs)).astype(np.float32) for each in (num_outputs, num_rows))
    weights[0], weights[1], weights[2], rows[0], rows[1] = 1, -1, 0, 1, -1  # The largest sums that integers can have.
    (stored, floats), bias = as_stored(form, weights), noise.normal(size=num_outputs)
    matrix = pack(form, stored, bias)
    together, expected = multiply(matrix, rows), rows @ floats.T + bias
    tolerance = 1e-5 if form.input_bytes == 4 else 0.05
    np.testing.assert_allclose(together, expected, rtol=tolerance / 2, atol=tolerance * num_inputs**0.5)
    for count in range(1, min(num_rows, form.tile_rows + 2)):
        np.testing.assert_array_equal(multiply(matrix, rows[-count:]), together[-count:])


if __name__ == "__main__":
    for each in FORMS:
        check(each, 64, 1088, 40)
