"""Low-rank factor coding of a network's update, whose matrices are all close to low rank.

A matrix M is encoded as orthonormal directions U, near its left singular vectors, followed by the
least-squares weights U M. All factors of all tensors are quantized with one step size, which
allocates bits among them by reverse water-filling. A search finds the step that fills the budget.
Tensors that are not matrices, and the residual beyond `MAX_RANK`, are encoded entry by entry.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from fedgap.protocol.arrays import Bytes, Doubles, Floats, Keys
from fedgap.protocol.codecs import range_coder
from fedgap.protocol.codecs.bit_fields import allocate_words, from_words, to_words
from fedgap.protocol.codecs.bit_stream import FLOAT32_MAX, read_bits, write_bits
from fedgap.protocol.codecs.low_rank import adaptive, householder
from fedgap.protocol.codecs.low_rank.matrices import (
    MatrixLayout,
    MatrixSpectrum,
    estimate_water_filling_bits,
)
from fedgap.protocol.codecs.low_rank.rdo_trellis import RATE_MULTIPLIER
from fedgap.protocol.codecs.low_rank.symbol_tables import get_symbol_tables

STEP_BITS, STEP_SHIFT = 16, 45  # high bits of a float64: 9 of exponent, 7 of mantissa
STEP_CODE_OFFSET = (1023 - 256) << 7
MIN_RELATIVE_STEP = 2.0**-20  # relative to the vector's norm; the precision of float32
MAX_ATTEMPTS = 8
SLACK = 0.01  # fraction of the budget that may be wasted


class MatrixFactors(NamedTuple):
    """The quantized factors of one matrix. Weights and entries are integer multiples of the step."""

    basis: Floats  # [component, row]
    weights: Floats  # [component, column], still reflected
    entries: Floats  # [row, column], for as many of the first rows as were sent


@dataclass
class FactorWriter:
    """The state of a partially written message."""

    words: Keys
    state: range_coder.CoderState
    capacity: int  # the budget, minus the terminators of the factors not yet written
    dropped_bits: float = 0.0  # length of the vectors that did not fit
    dropped_energy: float = 0.0  # their energy, in squared steps

    def write_vectors(self, vectors: Floats, orthogonal: bool) -> Floats:
        """Write the leading [vector, coordinate] `vectors` that fit, and return them quantized.

        Inputs and outputs are in units of the step.
        """
        points, groups = np.zeros(vectors.shape, np.float32), householder.pack_lanes(vectors)
        count, self.state, dropped_bits = adaptive.write_vectors(
            groups, points, orthogonal, get_symbol_tables(), self.words, self.state, self.capacity
        )
        self.capacity, self.dropped_bits = (
            self.capacity + adaptive.END_BITS,
            self.dropped_bits + dropped_bits,
        )
        self.dropped_energy += float(np.square(points[count:]).sum()) if dropped_bits else 0.0
        return points[:count]

    def write_basis(self, spectrum: MatrixSpectrum, step: float) -> Floats:
        """Write a matrix's directions, and return them as an orthonormal [component, row] basis."""
        directions = spectrum.select_directions(step)
        return (
            householder.invert_reflections(self.write_vectors(directions, True), True)
            if spectrum.rank
            else directions
        )

    def write_weights_and_residual(
        self, spectrum: MatrixSpectrum, basis: Floats, fitted_weights: Floats, step: float
    ) -> MatrixFactors:
        """Write the `fitted_weights` of `basis`, then the residual's entries."""
        matrix, scale = spectrum.matrix, np.float32(1 / step)
        weights, entries = (
            self.write_vectors(fitted_weights * scale, True) if len(basis) else fitted_weights,
            matrix[:0],
        )
        if spectrum.rank < len(matrix):
            if spectrum.residual_energy > step**2 * matrix.size / 8:
                entries = (matrix - basis.T @ fitted_weights) * scale
            entries = self.write_vectors(entries, False)
        return MatrixFactors(basis, weights, entries)


class StepCandidate(NamedTuple):
    """A message at one step. `cost` values unused bits and dropped vectors as a budget fraction."""

    cost: float
    step_code: int
    writer: FactorWriter
    factors: list[MatrixFactors]


def encode(
    vector: Floats, layouts: list[MatrixLayout], start: int, stop: int
) -> tuple[Bytes, Floats]:
    """Encode a nonzero `vector` in bits `start` to `stop`. Return (payload, decoded vector)."""
    with _get_blas_controller().limit(limits=1):  # BLAS threads would change the rounding
        unit = math.ldexp(1, math.frexp(np.abs(vector).max())[1])
        scaled = np.divide(vector, unit, dtype=np.float64).astype(np.float32)
        spectra = [MatrixSpectrum(layout.get_view(scaled), layout.rank) for layout in layouts]
        best = _search_step(spectra, layouts, unit, float(np.linalg.norm(scaled)), start, stop)
        write_bits(best.writer.words, start, best.step_code, STEP_BITS)
        range_coder.finish_message(best.writer.words, best.writer.state, stop)
        decoded = _reconstruct_vector(
            best.factors, layouts, _decode_step(best.step_code), len(vector)
        )
    return from_words(best.writer.words[None], stop)[0], decoded


def decode(
    payload: Bytes, layouts: list[MatrixLayout], dimension: int, start: int, stop: int
) -> Floats:
    """Return the decoded vector that `encode` returned. Every bit pattern gives finite values."""
    words, position = to_words(payload[None])[0], start + STEP_BITS
    state = (read_bits(words, position, range_coder.WINDOW), 1 << range_coder.WINDOW, position)

    def read_points(vector_count: int, size: int, orthogonal: bool) -> Floats:
        nonlocal state
        points = np.zeros((vector_count, size), np.float32)
        if vector_count:
            vector_count, state = adaptive.read_vectors(
                points, orthogonal, get_symbol_tables(), words, state, stop
            )
        return points[:vector_count]

    bases = [
        householder.invert_reflections(read_points(layout.rank, layout.sides[0], True), True)
        for layout in layouts
    ]
    factors = []
    for layout, basis in zip(layouts, bases, strict=True):
        row_count, column_count = layout.sides
        weights = read_points(len(basis), column_count, True)
        factors.append(
            MatrixFactors(
                basis,
                weights,
                read_points(row_count * (layout.rank < row_count), column_count, False),
            )
        )
    with _get_blas_controller().limit(limits=1):
        return _reconstruct_vector(
            factors, layouts, _decode_step(read_bits(words, start, STEP_BITS)), dimension
        )


def _search_step(
    spectra: list[MatrixSpectrum],
    layouts: list[MatrixLayout],
    unit: float,
    norm: float,
    start: int,
    stop: int,
) -> StepCandidate:
    """Find the step that fills the budget, correcting the water-filling estimate at each attempt.

    After the first attempts the bases are reused, and only the weights are encoded again.
    """
    log_steps = math.log(norm) + np.linspace(0, math.log(MIN_RELATIVE_STEP), 61)
    log_lengths = np.log(estimate_water_filling_bits(spectra, np.exp(log_steps)) + 8 * len(layouts))
    terminator_count = sum(
        2 * bool(layout.rank) + (layout.rank < layout.sides[0]) for layout in layouts
    )
    header = (0, 1 << range_coder.WINDOW, start + STEP_BITS)
    log_target, excess, gain, candidates = math.log(stop), math.inf, 1.0, list[StepCandidate]()
    while len(candidates) < MAX_ATTEMPTS:
        step_code = _encode_step(math.exp(np.interp(log_target, log_lengths, log_steps)) * unit)
        if any(step_code == item.step_code for item in candidates):
            break
        step = _decode_step(step_code) / unit
        if recodes_bases := abs(excess) > 0.05 * 3 ** max(len(candidates) - 1, 0):
            basis_writer = FactorWriter(
                allocate_words(1, stop)[0], header, stop - terminator_count * adaptive.END_BITS - 1
            )
            bases = [basis_writer.write_basis(spectrum, step) for spectrum in spectra]
            fitted_weights = [
                basis @ item.matrix for basis, item in zip(bases, spectra, strict=True)
            ]
        writer = replace(basis_writer, words=basis_writer.words.copy())
        factors = [
            writer.write_weights_and_residual(*item, step)
            for item in zip(spectra, bases, fitted_weights, strict=True)
        ]
        previous_excess, excess = (
            excess,
            (adaptive.count_used_bits(writer.state) + writer.dropped_bits) / writer.capacity - 1,
        )
        cost = abs(writer.dropped_energy / float(RATE_MULTIPLIER) / writer.capacity - excess)
        candidates.append(StepCandidate(cost, step_code, writer, factors))
        if cost <= SLACK:
            break
        gain = (
            1
            if recodes_bases
            else gain * min(max(previous_excess / (previous_excess - excess or 1), 0.5), 3)
        )
        log_target -= gain * math.log1p(excess + SLACK / 3)
    return min(candidates, key=lambda item: item.cost)


def _reconstruct_vector(
    factors: list[MatrixFactors], layouts: list[MatrixLayout], step: float, dimension: int
) -> Floats:
    vector = np.zeros(dimension, np.float32)
    for layout, (basis, weights, entries) in zip(layouts, factors, strict=True):
        matrix = _multiply_exactly(
            basis[: len(weights)].T, householder.invert_reflections(weights.copy(), False)
        )
        matrix[: len(entries)] += entries
        matrix *= step
        layout.get_view(vector)[:] = np.clip(matrix, -FLOAT32_MAX, FLOAT32_MAX, out=matrix)
    return vector


def _multiply_exactly(left: Floats, right: Floats) -> Doubles:
    """Round both factors to 22 bits and multiply. Float64 sums are then exact in any order."""
    rounded = []
    for factor in (left, right):
        resolution = math.ldexp(1, math.frexp(np.abs(factor).max(initial=0))[1] - 22)
        rounded.append(np.rint(np.divide(factor, resolution, dtype=np.float64)) * resolution)
    product: Doubles = rounded[0] @ rounded[1]
    return product


def _encode_step(step: float) -> int:
    return (int(np.float64(step).view(np.int64)) >> STEP_SHIFT) - STEP_CODE_OFFSET


def _decode_step(step_code: int) -> float:
    return float(np.int64(step_code + STEP_CODE_OFFSET << STEP_SHIFT).view(np.float64))


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
