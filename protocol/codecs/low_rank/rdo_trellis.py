"""Rate-distortion-optimized search of the trellis in `dense.trellis` (Fischer and Wang, 1992).

Both quantizers include zero, and the search minimizes squared error + `RATE_MULTIPLIER` · bits.
Each coordinate has a separate distribution from `symbol_tables`.
"""

from typing import Any

import numpy as np

from fedgap.protocol.arrays import Array, Floats, Indices, Keys
from fedgap.protocol.codecs import range_coder, viterbi
from fedgap.protocol.codecs.dense.trellis import BRANCH_CLASSES
from fedgap.protocol.codecs.low_rank.symbol_tables import (
    ESCAPE,
    ESCAPE_BITS,
    PRECISION,
    StudentSymbolTables,
)
from fedgap.protocol.codecs.range_coder import CoderState
from fedgap.protocol.jit.compiler import compile_kernel
from fedgap.protocol.jit.simd import broadcast, load, select_if_less, store

RATE_MULTIPLIER = np.float32(0.34)  # squared steps per bit: 2 ln 2 times a coordinate's error
# For each butterfly: whether it uses the odd quantizer, and whether its straight branches are odd.
ODD, SWAPPED = ((BRANCH_CLASSES[:32:2] >> bit & 1).astype(np.float32) for bit in (0, 1))


@compile_kernel(inline="always")
def _compute_branch_costs(
    magnitude: np.float32, odd: int, distribution: int, raw_bits: int, costs: Any
) -> tuple[float, float]:
    """Return the costs of the even and the odd symbol whose points bracket `magnitude`."""
    lower, row = int((magnitude + np.float32(odd)) * np.float32(0.5)), np.uint64(distribution + odd)
    lower_error, upper_error = (
        magnitude - np.float32(max(2 * lower - odd, 0)),
        magnitude - np.float32(2 * lower + 2 - odd),
    )
    lower_cost = (
        lower_error * lower_error
        + RATE_MULTIPLIER * costs[row, np.uint64(min(lower >> raw_bits, ESCAPE))]
    )
    upper_cost = (
        upper_error * upper_error
        + RATE_MULTIPLIER * costs[row, np.uint64(min(lower + 1 >> raw_bits, ESCAPE))]
    )
    return upper_cost if lower & 1 else lower_cost, lower_cost if lower & 1 else upper_cost


@compile_kernel()
def search_path(
    targets: Floats, distributions: Indices, tables: StudentSymbolTables, decisions: Array
) -> float:
    """Run Viterbi's algorithm. Store the best path's symbols in `decisions`; return their bits."""
    metrics, raw_widths, costs = np.empty(32, np.float32), tables.raw_bits, tables.costs
    for state in range(32):
        metrics[state] = 1e9 if state else 0.0
    low, high, half = load(metrics, 0), load(metrics, 16), broadcast(np.float32(0.5))
    odd, swapped = load(ODD, 0), load(SWAPPED, 0)
    for i in range(len(targets)):
        magnitude, raw_bits = abs(targets[i]), raw_widths[np.uint64(distributions[i])]
        a0, a1 = _compute_branch_costs(magnitude, 0, distributions[i], raw_bits, costs)
        b0, b1 = _compute_branch_costs(magnitude, 1, distributions[i], raw_bits, costs)
        even_cost = select_if_less(odd, half, broadcast(a0), broadcast(b0))
        odd_cost = select_if_less(odd, half, broadcast(a1), broadcast(b1))
        straight = select_if_less(swapped, half, even_cost, odd_cost)
        crossing = select_if_less(swapped, half, odd_cost, even_cost)
        decisions[i], low, high = viterbi.extend_paths(low, high, straight, crossing)
        if i % 256 == 255:
            low, high = viterbi.normalize_metrics(low, high)
    store(metrics, 0, low)
    store(metrics, 16, high)
    state, bits = 0, 0.0
    for other in range(32):
        state = other if metrics[other] < metrics[state] else state
    for reverse_index in range(len(targets)):
        index = np.uint64(len(targets) - 1 - reverse_index)
        path = state | viterbi.get_decision_bit(decisions[index], state) << 5
        state, branch_class = path >> 1, BRANCH_CLASSES[np.uint64(path)]
        distribution = np.uint64(distributions[index] + (branch_class & 1))
        symbol = np.int64((abs(targets[index]) + np.float32(branch_class & 1)) * np.float32(0.5))
        symbol += (symbol ^ branch_class >> 1) & 1
        bits += (
            costs[distribution, np.uint64(min(symbol >> raw_widths[distribution], ESCAPE))] + 1e-5
        )  # rounded up
        decisions[index] = -symbol if targets[index] < 0 else symbol
    return bits


@compile_kernel(inline="always")
def _advance_path(path: int, symbol: int) -> tuple[int, int]:
    """Return the trellis path after `symbol`, shifted for the next one, and the symbol's point."""
    branch_class = BRANCH_CLASSES[np.uint64(path)]
    point = 2 * symbol - (branch_class & 1) * ((symbol > 0) - (symbol < 0))
    return (path | (symbol ^ branch_class >> 1) & 1) << 1 & 63, point


@compile_kernel()
def reconstruct_points(symbols: Array, points: Floats) -> None:
    """Fill `points` with the values that a path's `symbols` encode."""
    path = 0
    for i in range(len(points)):
        path, points[i] = _advance_path(path, symbols[i])


@compile_kernel()
def write_symbols(
    symbols: Array,
    distributions: Indices,
    tables: StudentSymbolTables,
    words: Keys,
    state: CoderState,
) -> CoderState:
    """Append a path's symbols to a message."""
    path, raw_widths, edges = 0, tables.raw_bits, tables.edges
    for i in range(len(symbols)):
        distribution = np.uint64(distributions[i] + (BRANCH_CLASSES[np.uint64(path)] & 1))
        magnitude, raw_bits = np.int64(abs(symbols[i])), raw_widths[distribution]
        high_bits = min(magnitude >> raw_bits, ESCAPE)
        first_slot = edges[distribution, np.uint64(high_bits)]
        slot_count = edges[distribution, np.uint64(high_bits + 1)] - first_slot
        state = range_coder.encode_symbol(words, state, first_slot, slot_count, PRECISION)
        if high_bits == ESCAPE:
            state = range_coder.encode_symbol(words, state, magnitude >> raw_bits, 1, ESCAPE_BITS)
        field = (magnitude & (1 << raw_bits) - 1) << 1 | (symbols[i] < 0)
        state = range_coder.encode_symbol(
            words, state, field, 1, raw_bits + (high_bits + raw_bits > 0)
        )
        path = _advance_path(path, symbols[i])[0]
    return state


@compile_kernel()
def read_points(
    points: Floats,
    distributions: Indices,
    tables: StudentSymbolTables,
    words: Keys,
    state: CoderState,
    stop: int,
) -> CoderState:
    """Fill `points` from the next symbols of a message. Every bit pattern is valid."""
    path, raw_widths, edges = 0, tables.raw_bits, tables.edges
    for i in range(len(points)):
        distribution = np.uint64(distributions[i] + (BRANCH_CLASSES[np.uint64(path)] & 1))
        slot, high_bits, raw_bits = (
            range_coder.get_next_slot(state, PRECISION),
            0,
            raw_widths[distribution],
        )
        while high_bits < ESCAPE and edges[distribution, np.uint64(high_bits + 1)] <= slot:
            high_bits += 1
        first_slot = edges[distribution, np.uint64(high_bits)]
        slot_count = edges[distribution, np.uint64(high_bits + 1)] - first_slot
        state = range_coder.consume_symbol(words, state, first_slot, slot_count, PRECISION, stop)
        width, field = raw_bits + (high_bits + raw_bits > 0), 0
        if high_bits == ESCAPE:
            high_bits = range_coder.get_next_slot(state, ESCAPE_BITS)
            state = range_coder.consume_symbol(words, state, high_bits, 1, ESCAPE_BITS, stop)
        if width:
            field = range_coder.get_next_slot(state, width)
            state = range_coder.consume_symbol(words, state, field, 1, width, stop)
        path, points[i] = _advance_path(
            path, (high_bits << raw_bits | field >> 1) * (1 - 2 * (field & 1))
        )
    return state
