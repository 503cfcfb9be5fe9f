"""Tables of the distributions with which `adaptive` range-codes its symbols.

Symbol k encodes the point 2k, or 2k - sign(k) in the odd quantizer. Points follow Student's t,
since their variance is only estimated. The tables need only +, × and ÷, so they are identical on
every processor.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from fedgap.protocol.arrays import Array, Floats, Indices

PRECISION, DEGREES_OF_FREEDOM = 16, 7
ESCAPE, ESCAPE_BITS = 63, 20  # a symbol from ESCAPE up is followed by its value
# A variance code is the high bits of the float64: the exponent and one bit of the mantissa.
VARIANCE_CODE_COUNT, VARIANCE_SHIFT, VARIANCE_CODE_OFFSET = 100, 51, 2 * (1023 - 7)
LAST_CODE_WITHOUT_RAW_BITS = 29  # standard deviation 16


class StudentSymbolTables(NamedTuple):
    """Distribution 2 · variance_code + quantizer codes |k|'s high bits. Low bits and sign follow."""

    raw_bits: Indices  # [distribution] number of low bits
    edges: Array  # [distribution, symbol + 1] cumulative slot counts
    costs: Floats  # [distribution, symbol] bits, including low bits, sign and escape


@cache
def get_symbol_tables() -> StudentSymbolTables:
    """Return the tables, which are built on the first call."""
    variance_code, odd = np.divmod(np.arange(2 * VARIANCE_CODE_COUNT)[:, None], 2)
    variance = (2 * (variance_code + VARIANCE_CODE_OFFSET) + 1 << VARIANCE_SHIFT - 1).view(
        np.float64
    )
    raw_bits, symbols = (
        np.maximum((variance_code - LAST_CODE_WITHOUT_RAW_BITS + 3) // 4, 0),
        np.arange(ESCAPE + 1),
    )
    points = np.maximum(2 * ((symbols + 0.5) * 2**raw_bits - 0.5) - odd, 0)
    widths = np.where(points > 0, 2, 1 - odd / 2)  # of the points' cells, both signs together
    base = 1 / (1 + points * points / (DEGREES_OF_FREEDOM * variance))
    mass = (np.prod([base] * (DEGREES_OF_FREEDOM // 2 + 1), axis=0) * widths * 2.0**40).astype(
        np.int64
    )
    counts = mass * (2**PRECISION - len(symbols)) // mass.sum(axis=1, keepdims=True) + 1
    costs = PRECISION - np.log2(counts) + raw_bits + (symbols + raw_bits > 0)
    costs[:, ESCAPE] += ESCAPE_BITS
    edges = np.pad(counts.cumsum(axis=1), ((0, 0), (1, 0))).astype(np.int32)
    return StudentSymbolTables(raw_bits.flatten(), edges, costs.astype(np.float32))
