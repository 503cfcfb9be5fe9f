"""Per-row moments by fold of datasets, and the jackknife over folds.

Each quantity is computed on 11 *subsets* of the datasets: all of them, all but each of 8 folds (for
the jackknife over replicates), and the even and the odd folds (for the rows' influence values).
"""

import math
from typing import NamedTuple, Self

import numpy as np

from fedgap.analyzer.stats.influence import RowInfluence
from fedgap.analyzer.stats.statistic import Statistic
from fedgap.protocol.arrays import Array, Doubles, Indices, Mask

FOLD_COUNT = 8
ALL_FOLDS, LEAVE_ONE_OUT, HALVES = 0, slice(1, FOLD_COUNT + 1), slice(FOLD_COUNT + 1, None)
_SUBSET_MASKS = np.vstack(
    [np.ones(FOLD_COUNT), 1 - np.eye(FOLD_COUNT), np.arange(FOLD_COUNT) % 2 == [[0], [1]]]
)


class RowMoments(NamedTuple):
    """Moments of each row's values, as [2, subset, row]: in the training set, then out of it."""

    counts: Doubles
    means: Doubles  # NaN where the count is 0
    squared_deviations: Doubles  # summed over datasets

    @classmethod
    def from_values(cls, values: Array, trained: Mask, folds: Indices) -> Self:
        """Compute the moments of [dataset, row] `values`, given [dataset] fold indices."""
        shifted = values - values[0].astype(np.float64)  # makes a constant row exactly 0
        in_fold = (np.arange(FOLD_COUNT)[:, None] == folds).astype(np.float64)
        counts, sums, squares = np.empty((3, 2, len(_SUBSET_MASKS), values.shape[1]))
        for side, mask in enumerate((trained, ~trained)):
            masked = shifted * mask
            for totals, terms in zip(
                (counts, sums, squares), (mask, masked, masked * masked), strict=True
            ):
                totals[side] = _SUBSET_MASKS @ (in_fold @ terms)
        means = sums / counts
        return cls(counts, means + values[0], np.maximum(squares - sums * means, 0))

    @property
    def mean_difference(self) -> Doubles:
        """[subset, row] The mean out of the training set, minus the mean in it."""
        return np.asarray(self.means[1] - self.means[0])

    @property
    def variance(self) -> Doubles:
        """[subset, row] The pooled variance of the two groups."""
        return np.asarray(self.squared_deviations.sum(axis=0) / (self.counts.sum(axis=0) - 2))


def compute_jackknife(subset_values: Doubles, row_influence: RowInfluence) -> Statistic:
    """Return the statistic of [subset] values, with one influence value for each fold."""
    influence_values = (
        subset_values[LEAVE_ONE_OUT].mean() - subset_values[LEAVE_ONE_OUT]
    ) * math.sqrt((FOLD_COUNT - 1) / FOLD_COUNT)
    return Statistic(
        np.asarray(subset_values[ALL_FOLDS]),
        influence_values,
        FOLD_COUNT - 1,
        None,
        [row_influence],
    )


def average_rows(subset_values: Doubles, units: Indices) -> Statistic:
    """Return the mean over rows of [subset, row] values, ignoring those that are not finite."""
    is_finite = np.isfinite(subset_values)
    means = np.where(is_finite, subset_values, 0).sum(axis=1) / is_finite.sum(axis=1)
    return compute_jackknife(means, RowInfluence.from_mean(units, subset_values[HALVES]))
