"""The packed layouts of a matmul's weights and activations. Each weight format packs itself, and emits its unpacking.

Weights are packed in panels of GROUP output columns. A panel is a sequence of squares: the GROUP x GROUP weights that
meet one group of GROUP inputs. A square's values are [step][column][input within the step], where a step is the few
inputs whose weights share a word, as VNNI needs them. A quantised square begins with each column's scale.
"""

from headrace.kernels.cpu.formats.base import FORMATS, GROUP, SHIFTER, SQUARE, WeightFormat
from headrace.kernels.cpu.formats.floats import BF16, BF16_DOT, FP8, FP16, FP32
from headrace.kernels.cpu.formats.inputs import Inputs, put_inputs
from headrace.kernels.cpu.formats.integers import INT4, INT8, MXFP4, integer_format
from headrace.kernels.cpu.formats.pruned import PRUNED
from headrace.kernels.quantized import Scheme

__all__ = [
    "BF16",
    "BF16_DOT",
    "FORMATS",
    "FP8",
    "FP16",
    "FP32",
    "GROUP",
    "INT4",
    "INT8",
    "MXFP4",
    "PRUNED",
    "SHIFTER",
    "SQUARE",
    "Inputs",
    "WeightFormat",
    "format_of",
    "put_inputs",
]


def format_of(scheme: Scheme) -> WeightFormat:
    return FP8 if scheme.is_fp8 else integer_format(scheme)
