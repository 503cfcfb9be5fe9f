"""Kernels that round norms with the quantizers of `norm_coding`.

The code is the number of thresholds below the norm. It decodes to the sum, over those thresholds,
of the grid's derivative. Averaged over the dither, that sum is the integral of the derivative from
zero to the norm. It is therefore unbiased with any number of thresholds, even one, and zero decodes
to zero.
"""

import math

import numpy as np

from fedgap.protocol.arrays import Doubles, Keys, Mask
from fedgap.protocol.codecs.bit_stream import (
    NORM_DITHER_OFFSET,
    draw_uniform,
    read_bits,
    write_bits,
)
from fedgap.protocol.jit.compiler import compile_kernel

QuantizerFields = tuple[int, int, int, float, float]  # the fields of a NormQuantizer


@compile_kernel()
def _compute_level(code: int, dither: float, unit: float, log_step: float) -> float:
    return (
        unit
        * log_step
        * math.exp(log_step * dither)
        * (math.expm1(log_step * code) / math.expm1(log_step))
    )


@compile_kernel()
def write_norms(
    words: Keys,
    norms: Doubles,
    is_full_range: Mask,
    seeds: Keys,
    bounded: QuantizerFields,
    full_range: QuantizerFields,
    unbiased: bool,
) -> None:
    """Round without bias, or else to the nearest level, which preserves a contraction."""
    for row in range(len(words)):
        width, prefix, threshold_count, unit, log_step = (
            full_range if is_full_range[row] else bounded
        )
        dither, norm = draw_uniform(seeds[row], NORM_DITHER_OFFSET), norms[row]
        code = min(math.ceil(math.log1p(norm / unit) / log_step - dither), threshold_count)
        if not unbiased:
            code = min(code + 1, threshold_count)
            while code > 0 and 2 * norm < (
                _compute_level(code - 1, dither, unit, log_step)
                + _compute_level(code, dither, unit, log_step)
            ):
                code -= 1
        write_bits(words[row], 0, prefix + code, width)


@compile_kernel()
def read_norms(
    words: Keys, seeds: Keys, bounded: QuantizerFields, full_range: QuantizerFields
) -> tuple[Doubles, Mask]:
    """Return the [message] norms, and [message] whether each used `full_range`."""
    norms, is_full_range = np.empty(len(words)), np.empty(len(words), np.bool_)
    for row in range(len(words)):
        is_full_range[row] = read_bits(words[row], 0, bounded[0]) > bounded[2]
        width, prefix, _, unit, log_step = full_range if is_full_range[row] else bounded
        code = read_bits(words[row], 0, width) - prefix
        norms[row] = _compute_level(
            code, draw_uniform(seeds[row], NORM_DITHER_OFFSET), unit, log_step
        )
    return norms, is_full_range
