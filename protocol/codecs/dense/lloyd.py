"""Scalar quantizers for Gaussian coordinates: Lloyd-Max up to 8 bits, uniform above.

Bits are allocated evenly, and the first coordinates get the remainder, one bit each. Below one bit
per coordinate, only the first coordinates are sent, as a sample of all.
"""

import math
from functools import cache
from statistics import NormalDist

import numpy as np

from fedgap.protocol.arrays import Bytes, Doubles, Floats, Indices, Keys
from fedgap.protocol.codecs.bit_stream import read_bits, write_bits
from fedgap.protocol.jit.compiler import compile_kernel

MAX_TABLE_BITS, MAX_BITS_PER_COORDINATE = 8, 24
BIN_COUNT, TABLE_LIMIT = 4096, 5.0  # the lookup table's bins cover ±TABLE_LIMIT


def quantize_rows(rows: Floats, words: Keys, starts: Indices, stop: int) -> Doubles:
    return _quantize_rows(rows, words, starts, stop, *_build_tables())


def dequantize_rows(rows: Floats, words: Keys, starts: Indices, stop: int) -> None:
    _dequantize_rows(rows, words, starts, stop, _build_tables()[0])


@cache
def _build_tables() -> tuple[Floats, Bytes]:
    """Return the [width, code] levels and the [width, bin] nearest codes."""
    levels = np.ones((MAX_TABLE_BITS + 1, 2**MAX_TABLE_BITS), np.float32)
    codes = np.zeros((MAX_TABLE_BITS + 1, BIN_COUNT), np.uint8)
    centers = (np.arange(BIN_COUNT) + 0.5) * (2 * TABLE_LIMIT / BIN_COUNT) - TABLE_LIMIT
    mass = np.exp(-(centers**2) / 2)
    moments = np.pad(np.cumsum([mass, mass * centers], axis=1), ((0, 0), (1, 0)))
    edges = np.linspace(-TABLE_LIMIT, TABLE_LIMIT, BIN_COUNT + 1)
    for width in range(1, MAX_TABLE_BITS + 1):
        count, distribution = (
            2**width,
            NormalDist(sigma=math.sqrt(3)),
        )  # optimal point density at high rates
        points = np.array([distribution.inv_cdf((code + 0.5) / count) for code in range(count)])
        for _ in range(30):  # Lloyd's iteration
            thresholds = np.concatenate(
                [[-TABLE_LIMIT], (points[1:] + points[:-1]) / 2, [TABLE_LIMIT]]
            )
            weight, moment = (
                np.diff(np.interp(thresholds, edges, cumulative)) for cumulative in moments
            )
            points = moment / weight
        levels[width, :count] = (points - points[::-1]) / 2
        codes[width] = np.searchsorted((points[1:] + points[:-1]) / 2, centers)
    return levels, codes


@compile_kernel()
def _allocate_bits(bits: int, dimension: int, part: int) -> tuple[int, int, int, float]:
    """Return (first, end, width, uniform step) of the wider (`part` 0) or other coordinates."""
    width, wide_count = divmod(min(bits, MAX_BITS_PER_COORDINATE * dimension), dimension)
    first, end, width = (wide_count, dimension, width) if part else (0, wide_count, width + 1)
    return first, end if width else first, width, 2.9 * math.sqrt(width) / (1 << width)


@compile_kernel()
def _quantize_rows(
    rows: Floats, words: Keys, starts: Indices, stop: int, levels: Floats, codes: Bytes
) -> Doubles:
    dimension = rows.shape[1]
    sums = np.empty((len(rows), 3))
    for message in range(len(rows)):
        row, message_words, position = rows[message], words[message], starts[message]
        bits, inner_product, energy, input_energy = stop - position, 0.0, 0.0, 0.0
        for part in range(2):
            first, end, width, step = _allocate_bits(bits, dimension, part)
            field, field_bits, middle = 0, 0, (1 << width) / 2
            for i in range(first, end):
                value = row[np.uint64(i)]
                if width <= MAX_TABLE_BITS:
                    bin_index = min(
                        max(value * (BIN_COUNT / 2 / TABLE_LIMIT) + BIN_COUNT / 2, 0.0),
                        BIN_COUNT - 1.0,
                    )
                    code = np.int64(codes[np.uint64(width), np.uint32(bin_index)])
                    level = np.float64(levels[np.uint64(width), np.uint64(code)])
                else:
                    code = np.int64(min(max(value / step + middle, 0.0), 2 * middle - 1))
                    level = (code + 0.5 - middle) * step
                inner_product += level * value
                energy += level * level
                input_energy += np.float64(value) * value
                field, field_bits = field << width | int(code), field_bits + width
                if field_bits + width > 63 or i == end - 1:
                    write_bits(message_words, position, field, field_bits)
                    position, field, field_bits = position + field_bits, 0, 0
        if bits == 0:  # assume a positive first coordinate, which holds with probability 1/2
            inner_product, energy, input_energy = (
                np.float64(row[0]),
                1.0,
                np.float64(row[0]) * row[0],
            )
        sums[message, 0], sums[message, 1] = inner_product, energy
        sums[message, 2] = input_energy * dimension / min(max(bits, 0.5), dimension)
    return sums


@compile_kernel()
def _dequantize_rows(rows: Floats, words: Keys, starts: Indices, stop: int, levels: Floats) -> None:
    dimension = rows.shape[1]
    for message in range(len(rows)):
        row, message_words, position = rows[message], words[message], starts[message]
        bits = stop - position
        for i in range(bits, dimension):
            row[i] = 1.0 if i == 0 else 0.0
        for part in range(2):
            first, end, width, step = _allocate_bits(bits, dimension, part)
            field, field_bits, middle = 0, 0, (1 << width) / 2
            for i in range(first, end):
                if field_bits < width:
                    field, field_bits = read_bits(message_words, position, 63), 63
                position, field_bits = position + width, field_bits - width
                code = field >> field_bits & ((1 << width) - 1)
                if width <= MAX_TABLE_BITS:
                    row[np.uint64(i)] = levels[np.uint64(width), np.uint64(code)]
                else:
                    row[np.uint64(i)] = (code + 0.5 - middle) * step
