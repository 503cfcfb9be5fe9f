"""Influence values, and the moments of the error that they imply.

An influence value is the contribution of one independent unit (a dataset, a row or a client) to an
estimate's error. The variance is the sum of their squares. They are linear in the estimate, so sums
and differences of estimates over the same units are automatically paired.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedgap.protocol.arrays import Array, Doubles, Indices


class ErrorMoments(NamedTuple):
    """The distribution of an estimate's error, up to its third moment."""

    variance: float = 0
    third_moment: float = 0  # The third central moment.
    variance_of_variance: float = (
        0  # The sampling variance of `variance`, which is itself an estimate.
    )

    @classmethod
    def from_influence(
        cls, first: Doubles, second: Doubles, degrees_of_freedom: float
    ) -> ErrorMoments:
        """Compute the moments from two measurements [unit] of the influence values.

        `first` and `second` have independent noise, or are the same array.
        """
        products, count = first * second, len(first)
        if degrees_of_freedom < 1 or count < 2:
            return cls(variance_of_variance=math.inf)
        total = float(products.sum())
        variance, empirical_variance = (
            max(total, 0),
            (products @ products - total**2 / count) * count / (count - 1),
        )
        third_moment = (
            float(products @ (first + second))
            / 2
            * math.sqrt(count * (count - 1))
            / max(count - 2, 1)
        )
        return cls(
            variance,
            third_moment,
            max(float(empirical_variance), 2 * variance**2 / degrees_of_freedom),
        )

    def add_independent(self, other: ErrorMoments) -> ErrorMoments:
        """Return the moments of the sum of two independent errors."""
        return ErrorMoments(*(a + b for a, b in zip(self, other, strict=True)))

    @property
    def degrees_of_freedom(self) -> float:
        """Satterthwaite's 2 variance² / Var(variance). Heavy tails lower it, and too few units give 0."""
        if not self.variance_of_variance:
            return math.inf
        if self.variance_of_variance == math.inf:
            return 0
        return max(2 * self.variance**2 / self.variance_of_variance, 1)

    @property
    def skewness(self) -> float:
        """The estimate's skewness, clipped to ±1, which is the most that a single unit can cause."""
        return float(np.clip(self.third_moment / self.variance**1.5, -1, 1)) if self.variance else 0


class RowInfluence(NamedTuple):
    """Influence values of a table's rows, groups or clients, as a sample from their population.

    Each is measured twice, on the even and on the odd datasets. The sum of the products estimates the
    variance without the replicates' noise, which is accounted for separately.
    """

    unit_ids: Indices  # [unit] IDs that are the same in every cell of a sweep.
    split_half_values: Doubles  # [2, unit]

    @classmethod
    def from_mean(cls, unit_ids: Indices, halves: Array) -> RowInfluence:
        """Return the influence values of a mean over rows.

        Args:
            unit_ids: [row] The independent unit to which each row belongs.
            halves: [2, row] Each row's value on the even and on the odd datasets; NaN if unknown.
        """
        is_finite = np.isfinite(halves)
        counts, values = (
            np.maximum(is_finite.sum(axis=1, keepdims=True), 1),
            np.where(is_finite, halves, 0),
        )
        influence_values = (
            (values - values.sum(axis=1, keepdims=True) / counts) * is_finite / counts
        )
        influence = cls.from_sum([cls(unit_ids, influence_values)])
        unit_count = len(influence.unit_ids)
        return influence.scale_by(math.sqrt(unit_count / max(unit_count - 1, 1)))

    @classmethod
    def from_sum(cls, parts: Sequence[RowInfluence]) -> RowInfluence:
        """Return the influence values of a sum of estimates, matching their units by ID."""
        if len(parts) == 2 and np.array_equal(parts[0].unit_ids, parts[1].unit_ids):
            return cls(parts[0].unit_ids, parts[0].split_half_values + parts[1].split_half_values)
        unit_ids, unit_indices = np.unique(
            np.concatenate([part.unit_ids for part in parts]), return_inverse=True
        )
        halves = np.concatenate([part.split_half_values for part in parts], axis=1)
        return cls(
            unit_ids, np.array([np.bincount(unit_indices, half, len(unit_ids)) for half in halves])
        )

    def scale_by(self, factor: float) -> RowInfluence:
        return RowInfluence(self.unit_ids, self.split_half_values * factor)

    def compute_moments(self) -> ErrorMoments:
        """Return the moments of the error that is due to sampling the units."""
        if not len(self.unit_ids):
            return ErrorMoments()
        even, odd = self.split_half_values
        return ErrorMoments.from_influence(even, odd, len(self.unit_ids) - 1)


NO_ROW_INFLUENCE = RowInfluence(np.zeros(0, np.int64), np.zeros((2, 0)))
