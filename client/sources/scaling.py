"""Standardization and imputation, with statistics of each dataset's training rows.

Statistics of all rows would leak held-out rows into the model, and bias its test risk downward.
For precision, a pool stores its rows standardized over the full table. Standardizing them again
cancels the table's statistics.

The statistics are exported with a model, so none is computed from fewer than `MIN_ROW_COUNT` rows:
the mean of one value is that value, and the mean and deviation of two values determine both.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fedgap.client.sources.data import PackedDatasets
from fedgap.protocol.arrays import Array, Doubles, Floats, Indices, Mask

MIN_ROW_COUNT = 5
_MIN_STANDARD_DEVIATION = 1e-12  # a column with a smaller one is treated as constant


class ScalerStatistics(NamedTuple):
    """The fitted statistics of `TableScaler`, with one row per dataset."""

    means: Floats  # [dataset, input]; also imputed for missing values
    factors: Floats  # [dataset, input] 1 / standard deviation, or 0 for an unused input
    target_centers: Doubles  # [dataset], or [dataset, target]
    scales: Doubles  # [dataset] of the target or, without one, of all features

    def concatenate_fields(self) -> Floats:
        """Return [dataset, value] the four fields concatenated, as logged with each model."""
        return np.hstack([field.reshape(len(field), -1) for field in self], dtype=np.float32)


class _Moments(NamedTuple):
    """Statistics of each column of a table over one dataset's training rows, all [column]."""

    means: Array
    variances: Doubles
    is_sparse: Mask  # under MIN_ROW_COUNT values; its mean and variance are set to 0
    is_near_constant: Mask  # under that many differ from the mode; set to the mode and 0


def _compute_moments(table: Array, is_missing: Mask | None, rows: Indices) -> _Moments:
    """Return the moments of `table[rows]`, excluding the values in `is_missing` [row, column]."""
    values = table.take(rows, axis=0)
    is_present: Any = True if is_missing is None else ~is_missing[rows]
    counts = np.full(table.shape[1], len(rows)) if is_missing is None else is_present.sum(axis=0)
    is_sparse = counts < MIN_ROW_COUNT

    # With at most 4 other values, the mode is the 5th smallest of any 9 or more values.
    prefix = slice(len(rows) - counts.min() + 2 * MIN_ROW_COUNT - 1)
    sample = np.where(True if is_missing is None else is_present[prefix], values[prefix], np.inf)
    modes = np.sort(sample, axis=0)[min(MIN_ROW_COUNT, len(rows)) - 1]
    other_counts = ((values != modes) & is_present).sum(axis=0)
    is_near_constant = (other_counts > 0) & (other_counts < MIN_ROW_COUNT)
    is_near_constant &= counts - other_counts >= MIN_ROW_COUNT

    divisors = np.maximum(counts, 1)
    means = (values.sum(axis=0, dtype=np.float64, where=is_present) / divisors).astype(table.dtype)
    values -= means
    variances = np.square(values, out=values).sum(0, np.float64, where=is_present) / divisors
    means[is_sparse], variances[is_sparse | is_near_constant] = 0, 0
    means[is_near_constant] = modes[is_near_constant]
    return _Moments(means, variances, is_sparse, is_near_constant)


@dataclass(frozen=True)
class TableScaler:
    """The standardization and imputation of a table's columns."""

    standardizes: bool
    is_numeric: Mask  # [input]; other inputs are category indicators, which are only centered
    target_kind: str  # "number", "class" or "none"
    is_missing: Mask | None  # [row, input]

    def fit_statistics(
        self, features: Floats, targets: Floats, train_rows: Sequence[Indices]
    ) -> ScalerStatistics:
        """Fit the statistics of each dataset to `train_rows[dataset]`, the rows of all its clients.

        A sparse numeric input gets the factor 0, unless the full training set is that small. A
        near-constant one keeps the table's scale, or gets 0 if it is near-constant there too.
        """

        @cache
        def count_other_values(column: int, mode: float) -> int:
            differs = features[:, column] != mode
            return int(
                np.sum(
                    differs if self.is_missing is None else differs & ~self.is_missing[:, column]
                )
            )

        means, factors = np.zeros((2, len(train_rows), features.shape[1]), np.float32)
        centers, scales = np.zeros((len(train_rows), *targets.shape[1:])), np.ones(len(train_rows))
        target_columns = targets.reshape(len(targets), -1).astype(np.float64)
        for dataset, rows in enumerate(train_rows):
            moments = _compute_moments(features, self.is_missing, rows)
            means[dataset], variances = moments.means, moments.variances
            if self.target_kind == "none":
                # The loss is on the features, and a common scale preserves its unit.
                scales[dataset] = np.sqrt(variances.mean()) or 1
                factors[dataset] = 1 / scales[dataset]
            else:
                deviations = np.where(
                    variances > _MIN_STANDARD_DEVIATION**2, np.sqrt(variances), np.inf
                )
                is_scaled = self.is_numeric & ~(moments.is_sparse | moments.is_near_constant)
                factors[dataset] = np.where(is_scaled, 1 / deviations, 1)
            if len(rows) >= MIN_ROW_COUNT:
                factors[dataset, self.is_numeric & moments.is_sparse] = 0
            for column in np.flatnonzero(self.is_numeric & moments.is_near_constant):
                if count_other_values(column, moments.means[column]) < MIN_ROW_COUNT:
                    factors[dataset, column] = 0
            if self.target_kind == "number":
                moments = _compute_moments(target_columns, None, rows)
                centers[dataset] = moments.means.reshape(targets.shape[1:])
                deviation = np.sqrt(moments.variances.mean())
                scales[dataset] = deviation if deviation > _MIN_STANDARD_DEVIATION else 1
        return ScalerStatistics(means, factors, centers, scales if self.standardizes else scales**0)

    def apply_statistics(
        self, data: PackedDatasets, statistics: ScalerStatistics, datasets: Indices
    ) -> None:
        """Transform each set of `data` in place, with the `statistics` of `datasets[set]`."""
        assert data.rows is not None
        boundaries = data.offsets[np.flatnonzero(np.diff(datasets, prepend=-1, append=-1))].tolist()
        for start, stop in pairwise(boundaries):
            dataset = datasets[data.offsets.searchsorted(start)]
            features, targets = data.features[start:stop], data.targets[start:stop]
            if self.is_missing is not None:
                np.copyto(
                    features,
                    statistics.means[dataset],
                    where=self.is_missing[data.rows[start:stop]],
                )
            if self.standardizes:
                features -= statistics.means[dataset]
                features *= statistics.factors[dataset]
                if self.target_kind == "number":
                    targets -= statistics.target_centers[dataset]
                    targets /= statistics.scales[dataset]
