"""A bit-shift trellis, for about one bit per coordinate or less (as in QTIP: Tseng et al., 2024).

Each message bit encodes a run of coordinates, whose values are a fixed pseudo-random function of
the last eleven bits. Viterbi's algorithm finds the best message. The newest and the oldest bit only
flip the sign, so the four branches of a butterfly share one inner product.
"""

import math
from functools import lru_cache
from statistics import NormalDist

import numpy as np

from fedgap.protocol import keys
from fedgap.protocol.arrays import Array, Doubles, Floats, Indices, Keys
from fedgap.protocol.codecs import viterbi
from fedgap.protocol.codecs.bit_stream import read_bits, write_bits
from fedgap.protocol.jit.compiler import compile_kernel
from fedgap.protocol.jit.simd import LANES, broadcast, load, store

STATE_BITS = 10
STATE_COUNT, BUTTERFLY_COUNT = 1 << STATE_BITS, 1 << (STATE_BITS - 1)
OFFSET_BITS = 11
SEGMENT_BITS = 4096  # bits per Viterbi search, which bounds its memory


def quantize_rows(rows: Floats, words: Keys, starts: Indices, stop: int) -> Doubles:
    return _quantize_rows(rows, words, starts, stop, _build_codebook(stop / rows.shape[1]))


def dequantize_rows(rows: Floats, words: Keys, starts: Indices, stop: int) -> None:
    _dequantize_rows(rows, words, starts, stop, _build_codebook(stop / rows.shape[1]))


@lru_cache(maxsize=256)
def _build_codebook(rate: float) -> Floats:
    """Return shuffled values of the optimal variance: ±1 at the lowest rates, Gaussian at one bit."""
    count = 2**OFFSET_BITS + BUTTERFLY_COUNT
    normal = np.array([NormalDist().inv_cdf((i + 0.5) / count) for i in range(count)])
    codebook = np.sign(normal) * np.abs(normal) ** min(rate, 1.0)
    codebook *= math.sqrt(1 - 4**-rate) / codebook.std()
    return np.asarray(codebook[keys.draw_permutation(keys.fold_in(0), count)[0]], np.float32)


@compile_kernel()
def _get_codebook_offset(coordinate: int) -> int:
    """Return the codebook index at which this coordinate's values, one per butterfly, start."""
    return ((coordinate + 1) * (coordinate + 2) * 0x4F1BBCDD & 0xFFFFFFFF) >> (32 - OFFSET_BITS)


@compile_kernel()
def _extend_paths(
    row: Floats,
    first: int,
    end: int,
    codebook: Floats,
    metrics: Floats,
    next_metrics: Floats,
    decisions: Array,
) -> None:
    """Extend the best path to every state by one bit, which encodes coordinates `first` to `end`."""
    zero, baseline = (
        broadcast(np.float32(0)),
        broadcast(metrics[0] if metrics[0] < 1e8 else np.float32(0)),
    )
    for group in range(BUTTERFLY_COUNT // LANES):
        offset, inner_product, energy = group * LANES, zero, zero - baseline
        for i in range(first, end):
            value = load(codebook, _get_codebook_offset(i) + offset)
            inner_product = inner_product + broadcast(np.float32(2) * row[np.uint64(i)]) * value
            energy = energy + value * value
        low, high = load(metrics, offset), load(metrics, offset + BUTTERFLY_COUNT)
        decisions[group], low, high = viterbi.extend_paths(
            low, high, energy - inner_product, energy + inner_product
        )
        store(next_metrics, 2 * offset, low)
        store(next_metrics, 2 * offset + LANES, high)


@compile_kernel()
def _decode_row(row: Floats, words: Keys, start: int, stop: int, codebook: Floats) -> None:
    """Fill `row` with the values that bits `start` to `stop` of `words` encode."""
    path, first = 0, 0
    for bit in range(stop - start):
        path = (path << 1 | read_bits(words, start + bit, 1)) & (2 * STATE_COUNT - 1)
        sign = np.float32(1 - 2 * ((path ^ path >> STATE_BITS) & 1))
        end = (bit + 1) * len(row) // (stop - start)
        for i in range(first, end):
            row[i] = sign * codebook[_get_codebook_offset(i) + (path >> 1 & (BUTTERFLY_COUNT - 1))]
        first = end


@compile_kernel()
def _quantize_rows(
    rows: Floats, words: Keys, starts: Indices, stop: int, codebook: Floats
) -> Doubles:
    dimension = rows.shape[1]
    decisions = np.empty((min(stop, SEGMENT_BITS), BUTTERFLY_COUNT // LANES), np.int32)
    metrics, next_metrics = np.empty(STATE_COUNT, np.float32), np.empty(STATE_COUNT, np.float32)
    quantized, sums = np.empty(dimension, np.float32), np.empty((len(rows), 3))
    for message in range(len(rows)):
        row, message_words, start, best_state = rows[message], words[message], starts[message], 0
        bits = stop - start
        for segment_start in range(0, bits, SEGMENT_BITS):
            step_count = min(SEGMENT_BITS, bits - segment_start)
            metrics[:] = 1e9
            metrics[best_state] = 0
            for bit in range(segment_start, segment_start + step_count):
                first, end = bit * dimension // bits, (bit + 1) * dimension // bits
                _extend_paths(
                    row, first, end, codebook, metrics, next_metrics, decisions[bit - segment_start]
                )
                metrics, next_metrics = next_metrics, metrics
            for state in range(STATE_COUNT):
                best_state = state if metrics[state] < metrics[best_state] else best_state
            state = best_state
            for step in range(step_count - 1, -1, -1):
                write_bits(message_words, start + segment_start + step, state & 1, 1)
                decision = viterbi.get_decision_bit(decisions[step, state >> 5], state)
                state = state >> 1 | decision << (STATE_BITS - 1)
        _decode_row(quantized, message_words, start, stop, codebook)
        inner_product, energy = 0.0, 0.0
        for i in range(dimension):
            inner_product, energy = (
                inner_product + quantized[i] * row[i],
                energy + quantized[i] * quantized[i],
            )
        sums[message, 0], sums[message, 1], sums[message, 2] = inner_product, energy, dimension
    return sums


@compile_kernel()
def _dequantize_rows(
    rows: Floats, words: Keys, starts: Indices, stop: int, codebook: Floats
) -> None:
    for message in range(len(rows)):
        _decode_row(rows[message], words[message], starts[message], stop, codebook)
