"""Entropy-coded trellis quantization, for about one bit per coordinate or more.

A path through Ungerboeck's 32-state trellis selects, per coordinate, one of the four residue
classes mod 4 (Marcellin and Fischer, 1990). The state fixes the parity, so the range coder chooses
among only half of the points. Their distribution is Gaussian, so a path's cost in bits is
proportional to its energy. The rate-distortion trade-off then reduces to a gain on the input, which
the search adjusts until the path fits the budget.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fedgap.protocol.arrays import Array, Bytes, Doubles, Floats, Indices, Keys
from fedgap.protocol.codecs import range_coder, viterbi
from fedgap.protocol.codecs.bit_stream import read_bits
from fedgap.protocol.jit.compiler import compile_kernel
from fedgap.protocol.jit.simd import broadcast, fabs, load, store

# The class of a branch, by the last six bits of the path, the newest lowest.
BRANCH_CLASSES = np.array(
    [2 * ((path & 0o45).bit_count() % 2) + (path & 0o10).bit_count() for path in range(64)]
)
BUTTERFLY_CLASSES = BRANCH_CLASSES[:32:2].astype(np.float32)
PATH_DISTORTION = 0.252  # the mean squared distance to the nearest path
CLIP_DEVIATIONS = 7.0  # in standard deviations; coordinates beyond are clipped
PRECISION, LOOKUP_BITS = 16, 11
MAX_ATTEMPTS, MAX_FAILED_ATTEMPTS = 6, 100  # by then the gain is 0, which always fits
MODEL_ERROR, TOLERATED_SLACK = 0.001, 0.02  # bits per coordinate


class GaussianSymbolTable(NamedTuple):
    """Distribution of the symbol n, which encodes ±(2n + 1/2). Its low `raw_bits` are uniform."""

    variance: float
    raw_bits: int
    zero_index: int  # table index of n = 0
    edges: Indices  # [index + 1] cumulative slot counts
    costs: Doubles  # [index] bits
    lookup: Bytes  # the first index in each run of slots


def quantize_rows(rows: Floats, words: Keys, starts: Indices, stop: int) -> Doubles:
    sums = np.empty((len(rows), 3))
    for start, message_indices, table in _group_by_start(starts, stop, rows.shape[1]):
        _quantize_rows(rows, words, message_indices, start, stop, table, sums)
    return sums


def dequantize_rows(rows: Floats, words: Keys, starts: Indices, stop: int) -> None:
    for start, message_indices, table in _group_by_start(starts, stop, rows.shape[1]):
        _dequantize_rows(rows, words, message_indices, start, stop, table)


def _group_by_start(
    starts: Indices, stop: int, dimension: int
) -> Iterator[tuple[int, Indices, GaussianSymbolTable]]:
    """Yield (start bit, message indices, table): messages of equal length share a table."""
    for start in set(starts.tolist()):
        yield (
            start,
            np.flatnonzero(starts == start),
            _build_symbol_table((stop - start) / dimension),
        )


@lru_cache(maxsize=256)
def _build_symbol_table(rate: float) -> GaussianSymbolTable:
    deviation = 2 ** (rate + 1) / math.sqrt(2 * math.pi * math.e)
    raw_bits = max(int(math.log2(deviation / 16)), 0)
    zero_index = math.ceil(CLIP_DEVIATIONS * deviation / 2 ** (raw_bits + 1)) + 2
    points = 2 * ((np.arange(-zero_index, zero_index + 1) + 0.5) * 2**raw_bits - 0.5) + 0.5
    mass = np.exp(-((points / deviation) ** 2) / 2)
    counts = np.maximum(np.rint(mass / mass.sum() * (2**PRECISION - len(mass))), 1).astype(np.int64)
    counts[zero_index] += 2**PRECISION - counts.sum()
    edges = np.concatenate([[0], counts.cumsum()])
    runs = np.arange(2**LOOKUP_BITS) << (PRECISION - LOOKUP_BITS)
    lookup = (np.searchsorted(edges, runs, side="right") - 1).astype(np.uint8)
    costs = raw_bits + PRECISION - np.log2(counts) + 2 * range_coder.ROUNDING_LOSS
    return GaussianSymbolTable(deviation**2, raw_bits, zero_index, edges, costs, lookup)


@compile_kernel()
def _search_paths(
    row: Floats, gain: float, clip_limit: float, decisions: Array, metrics: Floats
) -> None:
    """Run Viterbi's algorithm. Store final errors in `metrics`, and decision bits in `decisions`."""
    phases = decisions.view(np.float32)
    for i in range(len(row)):
        target = min(max(gain * row[i], -clip_limit), clip_limit) + 0.5
        phases[i] = target - 4 * np.floor(target / 4)
    metrics[:] = 1e9
    metrics[0] = 0
    low, high = load(metrics, 0), load(metrics, 16)
    classes, two = load(BUTTERFLY_CLASSES, 0), broadcast(np.float32(2))
    for i in range(len(row)):
        crossing = fabs(fabs(broadcast(phases[i]) - classes) - two)
        straight = two - crossing
        straight, crossing = straight * straight, crossing * crossing
        decisions[i], low, high = viterbi.extend_paths(low, high, straight, crossing)
        if i % 256 == 255:
            low, high = viterbi.normalize_metrics(low, high)
    store(metrics, 0, low)
    store(metrics, 16, high)


@compile_kernel()
def _trace_best_path(
    row: Floats,
    gain: float,
    clip_limit: float,
    decisions: Array,
    metrics: Floats,
    table: GaussianSymbolTable,
) -> tuple[float, float, float]:
    """Overwrite `decisions` with the best path's symbols. Return its bits, <row, q> and ‖q‖²."""
    state, bits, inner_product, energy = 0, 0.0, 0.0, 0.0
    for other in range(32):
        state = other if metrics[other] < metrics[state] else state
    costs, raw_bits, zero_index = table.costs, table.raw_bits, table.zero_index
    for reverse_index in range(len(row)):
        i = np.uint64(len(row) - 1 - reverse_index)
        path = state | viterbi.get_decision_bit(decisions[i], state) << 5
        state, branch_class = path >> 1, BRANCH_CLASSES[np.uint64(path)]
        target = min(max(gain * row[i], -clip_limit), clip_limit) + 0.5
        point = 4 * np.int64(np.rint((target - branch_class) / 4)) + branch_class
        symbol = (point >> 1) * (2 * (branch_class & 1) - 1)
        decisions[i] = symbol
        bits += costs[np.uint64((symbol >> raw_bits) + zero_index)]
        inner_product += (point - 0.5) * row[i]
        energy += (point - 0.5) * (point - 0.5)
    return bits, inner_product, energy


@compile_kernel()
def _write_symbols(
    symbols: Array, words: Keys, start: int, stop: int, table: GaussianSymbolTable
) -> None:
    edges, raw_bits, zero_index = table.edges, table.raw_bits, table.zero_index
    state = (0, 1 << range_coder.WINDOW, start)
    for i in range(len(symbols)):
        index = np.uint64((symbols[i] >> raw_bits) + zero_index)
        first_slot = edges[index]
        slot_count = edges[index + np.uint64(1)] - first_slot
        state = range_coder.encode_symbol(words, state, first_slot, slot_count, PRECISION)
        if raw_bits:
            state = range_coder.encode_symbol(
                words, state, symbols[i] & ((1 << raw_bits) - 1), 1, raw_bits
            )
    range_coder.finish_message(words, state, stop)


@compile_kernel()
def _quantize_rows(
    rows: Floats,
    words: Keys,
    message_indices: Indices,
    start: int,
    stop: int,
    table: GaussianSymbolTable,
    sums: Doubles,
) -> None:
    dimension = rows.shape[1]
    symbols, best_symbols = np.empty(dimension, np.int32), np.empty(dimension, np.int32)
    metrics, budget = np.empty(32, np.float32), stop - start
    clip_limit, power_per_bit = (
        CLIP_DEVIATIONS * math.sqrt(table.variance),
        math.log(4) * table.variance / dimension,
    )
    length_deviation = math.sqrt(dimension * PATH_DISTORTION / table.variance) / math.log(
        2
    )  # in bits
    for message in message_indices:
        power = (
            table.variance
            - PATH_DISTORTION
            - (length_deviation + MODEL_ERROR * dimension) * power_per_bit
        )
        attempt_count, best_inner_product, best_energy, best_fit = 0, 0.0, 0.0, -1.0
        while best_fit >= 0 or attempt_count < MAX_FAILED_ATTEMPTS:
            gain, attempt_count = math.sqrt(max(power, 0.0)), attempt_count + 1
            _search_paths(rows[message], gain, clip_limit, symbols, metrics)
            bits, inner_product, energy = _trace_best_path(
                rows[message], gain, clip_limit, symbols, metrics, table
            )
            slack = budget - bits
            if slack >= 0 and inner_product * inner_product / energy > best_fit:
                best_inner_product, best_energy, best_fit = (
                    inner_product,
                    energy,
                    inner_product * inner_product / energy,
                )
                symbols, best_symbols = best_symbols, symbols
            if best_fit >= 0 and (
                attempt_count >= MAX_ATTEMPTS or 0 <= slack < TOLERATED_SLACK * dimension
            ):
                break
            power += (
                slack - 0.5 - length_deviation / 4 * (attempt_count if best_fit < 0 else 0)
            ) * power_per_bit
        if best_fit < 0:
            raise RuntimeError("no path through the trellis fits the budget")
        _write_symbols(best_symbols, words[message], start, stop, table)
        sums[message, 0], sums[message, 1], sums[message, 2] = (
            best_inner_product,
            best_energy,
            dimension,
        )


@compile_kernel()
def _dequantize_rows(
    rows: Floats,
    words: Keys,
    message_indices: Indices,
    start: int,
    stop: int,
    table: GaussianSymbolTable,
) -> None:
    edges, lookup, raw_bits, zero_index = (
        table.edges,
        table.lookup,
        table.raw_bits,
        table.zero_index,
    )
    for message in message_indices:
        row, message_words, path = rows[message], words[message], 0
        state = (
            read_bits(message_words, start, range_coder.WINDOW),
            1 << range_coder.WINDOW,
            start,
        )
        for i in range(len(row)):
            slot = range_coder.get_next_slot(state, PRECISION)
            index = np.int64(lookup[np.uint64(slot >> (PRECISION - LOOKUP_BITS))])
            while edges[np.uint64(index + 1)] <= slot:
                index += 1
            first_slot = edges[np.uint64(index)]
            slot_count = edges[np.uint64(index + 1)] - first_slot
            state = range_coder.consume_symbol(
                message_words, state, first_slot, slot_count, PRECISION, stop
            )
            symbol = (index - zero_index) << raw_bits
            if raw_bits:
                slot = range_coder.get_next_slot(state, raw_bits)
                state = range_coder.consume_symbol(message_words, state, slot, 1, raw_bits, stop)
                symbol += slot
            path = path << 1 & 63
            branch_class = BRANCH_CLASSES[np.uint64(path)]
            path |= (symbol ^ branch_class >> 1) & 1
            row[i] = (2 * symbol + 0.5) * (2 * (branch_class & 1) - 1)
