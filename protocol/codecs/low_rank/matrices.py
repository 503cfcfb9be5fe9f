"""Matrix views of a vector's tensors, and the singular vectors that `factor_coding` needs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedgap.protocol import keys
from fedgap.protocol.arrays import Doubles, Floats

Shapes = Sequence[Sequence[int]]
MIN_SIDE = 4  # a tensor with a shorter side is not factored
MIN_FACTORED_ENTRIES = 10_000  # matrix entries from which `shapes` is passed by default
MIN_UNBIASED_RATE = 0.2  # bits per coordinate
MAX_RANK = 384  # keeps the coding time linear in the number of entries
MIN_COMPONENT_VARIANCE = 0.75  # in squared steps; a weaker component costs more than it gains


class MatrixLayout(NamedTuple):
    """A tensor as a matrix: first axis by all other axes. A tensor that is not factored is one row."""

    start: int
    rows: int
    columns: int

    @property
    def rank(self) -> int:
        """Maximum number of components that are encoded."""
        return 0 if self.rows == 1 else min(self.rows, self.columns, MAX_RANK)

    @property
    def sides(self) -> tuple[int, int]:
        """(shorter side, longer side)."""
        return min(self.rows, self.columns), max(self.rows, self.columns)

    def get_view(self, vector: Floats) -> Floats:
        """Return this matrix as a view of `vector`, with the shorter side as the first axis."""
        entries = vector[self.start : self.start + self.rows * self.columns]
        matrix = entries.reshape(self.rows, self.columns)
        return matrix if self.rows <= self.columns else matrix.T


def list_matrix_layouts(shapes: Shapes) -> list[MatrixLayout]:
    """Return the layouts of the non-empty tensors in `shapes`, in ascending order of size."""
    layouts, start = [], 0
    for shape in shapes:
        size = math.prod(shape)
        rows = next((side for side in shape if side > 1), 1)
        rows = rows if min(rows, size // rows) >= MIN_SIDE else 1
        if size:
            layouts.append(MatrixLayout(start, rows, size // rows))
        start += size
    return sorted(layouts, key=lambda layout: layout.rows * layout.columns)


def count_matrix_entries(shapes: Shapes) -> int:
    """Return the total size of the tensors in `shapes` that can be factored."""
    return sum(
        layout.rows * layout.columns for layout in list_matrix_layouts(shapes) if layout.rank
    )


def should_pass_shapes(shapes: Shapes, bits: int, unbiased: bool) -> bool:
    """Return whether a link with a budget of `bits` passes `shapes` to its codec by default.

    In a small network, factoring would take far longer than training. At very low rates, the
    unbiased code of the factors' residual has more error than the flat code of the full vector.
    """
    min_bits = MIN_UNBIASED_RATE * sum(map(math.prod, shapes)) * unbiased
    return count_matrix_entries(shapes) >= MIN_FACTORED_ENTRIES and bits >= min_bits


class MatrixSpectrum:
    """A matrix's components in descending order of energy, with each one's effective value count."""

    def __init__(self, matrix: Floats, rank: int) -> None:
        self.matrix, self.rank, squares = matrix, rank, np.square(matrix)
        self.energies, self.directions = _compute_components(matrix, rank)
        # Small rows and columns cost few bits. Squared norms e count as (Σ √e)² / Σ e full ones.
        total = float(squares.sum(dtype=np.float64))
        effective_size = sum(float(np.sqrt(squares.sum(axis)).sum()) ** 2 for axis in (0, 1))
        effective_size = effective_size / total if total else 1.0
        self.effective_sizes = np.maximum(effective_size - 2 * np.arange(rank), effective_size / 4)
        self.residual_energy = max(total - self.energies.sum(), 0.0) if rank < len(matrix) else 0.0

    def select_directions(self, step: float) -> Floats:
        """Return the [component, row] directions worth encoding, times singular value / `step`."""
        count = np.count_nonzero(
            self.energies > MIN_COMPONENT_VARIANCE * step**2 * self.effective_sizes
        )
        lengths = np.sqrt(self.energies[:count, None]) / step
        return np.asarray(self.directions[:count] * lengths, np.float32)


def estimate_water_filling_bits(spectra: Sequence[MatrixSpectrum], steps: Doubles) -> Doubles:
    """Return [step] the approximate message length: ½ log2(variance / error) bits per value."""
    sizes = np.concatenate(
        [[*spectrum.effective_sizes, spectrum.matrix.size] for spectrum in spectra]
    )
    variances = (
        np.concatenate([[*spectrum.energies, spectrum.residual_energy] for spectrum in spectra])
        / sizes
    )
    ratios = variances / steps[:, None] ** 2
    rates = (
        np.log2(np.maximum(ratios / 0.2, 1))
        / 2
        * np.minimum(ratios / MIN_COMPONENT_VARIANCE, 1) ** 2
    )
    bits: Doubles = (rates * sizes).sum(axis=1)
    return bits


def _compute_components(matrix: Floats, rank: int) -> tuple[Doubles, Doubles]:
    """Return the `rank` largest squared singular values and their [component, row] left vectors.

    A truncated decomposition uses a randomized subspace (Halko, Martinsson and Tropp, 2011).
    """
    if not rank:
        return np.zeros(0), np.zeros((0, len(matrix)))
    basis = None
    if rank < len(matrix):
        random_matrix = (
            keys.uniform(keys.fold_in(0, np.arange(len(matrix))), rank).astype(np.float32) - 0.5
        )
        basis = np.linalg.qr(matrix @ (matrix.T @ random_matrix)).Q
        matrix = basis.T @ matrix
    float64_matrix = matrix.astype(np.float64)
    energies, vectors = np.linalg.eigh(float64_matrix @ float64_matrix.T)
    directions = (vectors if basis is None else basis @ vectors).T[::-1]
    return np.maximum(energies[::-1], 0), np.ascontiguousarray(directions)
