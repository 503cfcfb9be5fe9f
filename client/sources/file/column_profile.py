"""Statistics of a column: the structure of its values, and their effect on held-out risk."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from fedgap.client.sources.file import column_names
from fedgap.client.sources.file.columns import TableColumn, sample_row_indices
from fedgap.client.sources.file.features import MIN_GROUP_ROWS, encode_feature
from fedgap.protocol.arrays import Array, Doubles, Indices

_FOLD_COUNT = 5
_RIDGE_PENALTY = 1.0  # in units of rows


class ColumnProfile(TableColumn):
    """A column, with statistics for inferring its role."""

    @cached_property
    def level_indices(self) -> Indices:
        """[row] The index among the distinct values, with missing as one value."""
        return np.unique(self.values, return_inverse=True)[1]

    @cached_property
    def distinct_count(self) -> int:
        """The number of distinct values that are not missing."""
        return len(np.unique(self.present_values))

    @cached_property
    def is_discrete(self) -> bool:
        """Whether it is categorical, integer, or a site column with repeated values such as 3.1."""
        is_site = column_names.is_name_of_kind(self.name, "site")
        has_repeats = MIN_GROUP_ROWS * self.distinct_count <= len(self.present_values)
        return (is_site and has_repeats) or not (self.present_values % 1).any()

    @property
    def is_dense(self) -> bool:
        """Whether it is discrete, with a range under 5 times `distinct_count`, as serial IDs are."""
        return self.is_discrete and bool(np.ptp(self.present_values) < 5 * self.distinct_count)

    @property
    def is_gapless(self) -> bool:
        """Whether it is discrete, with a range under 1.2 times `distinct_count`."""
        return self.is_discrete and bool(np.ptp(self.present_values) < 1.2 * self.distinct_count)

    def index_levels_within(self, owners: Indices) -> Indices:
        """Return [row] the index of its (owner, level) pair, from [row] `owners`."""
        pairs: Indices = owners * len(self.values) + self.level_indices
        return np.unique_inverse(pairs).inverse_indices

    def is_constant_in(self, units: Indices) -> bool:
        """Return whether the rows of each unit in [row] `units` have one value."""
        unit_values = np.empty(units.max() + 1, self.values.dtype)
        for rows in (slice(2000), slice(None)):  # the first rows usually suffice to refute it
            unit_values[units[rows]] = self.values[rows]
            if not np.array_equal(unit_values[units[rows]], self.values[rows], equal_nan=True):
                return False
        return True

    def encode_inputs(self, form: str = "as read") -> Array:
        """Return [sampled row, input] in the `form` "as read", "categories" or "curve" (a cubic)."""
        column = (
            TableColumn(self.name, self.level_indices, ("",) * (self.distinct_count + 1))
            if form == "categories"
            else self
        )
        values: Array = encode_feature(
            column[sample_row_indices(len(self.values))], True, True
        ).values
        if form == "curve" and not self.is_categorical:
            powers = np.hstack([values, values.clip(-3, 3) ** 2, values.clip(-3, 3) ** 3])
            values = powers - powers.mean(axis=0)
        return values


def count_distinct(units: Indices) -> int:
    """Return the number of distinct IDs in [row] `units`."""
    return int(np.count_nonzero(np.bincount(units)))


def is_contiguous(units: Indices) -> bool:
    """Return whether the rows of nearly every unit in [row] `units` are adjacent."""
    count, run_count = count_distinct(units), np.count_nonzero(np.diff(units)) + 1
    return bool(run_count - count < 0.2 * min(count, len(units) - count))


class RidgeResiduals:
    """The residuals of a ridge regression of `target` on `inputs`, on a sample of the rows.

    Classes are fitted as indicators, so their risk is the Brier score.
    """

    def __init__(self, target: ColumnProfile | None, inputs: Iterable[Array] = ()) -> None:
        self._residuals = None if target is None else target.encode_inputs().astype(float)
        if self._residuals is not None and (parts := [*inputs]):
            design = np.hstack(parts, dtype=float)
            self._residuals -= design @ _solve_ridge(design.T @ design, design.T @ self._residuals)

    def compute_risk_reduction(
        self, inputs: Array, units: Indices | None = None, owners: Indices | None = None
    ) -> float:
        """Return the fraction of the cross-validated risk that the additional `inputs` remove.

        The result is 0 unless it exceeds two standard errors.

        Args:
            inputs: [sampled row, input]
            units: [row] The units that are held out together. The default is single rows.
            owners: [row] If set, only differences among the rows of one owner count.
        """
        if self._residuals is None:
            return 0.0
        residuals, inputs = self._residuals, inputs.astype(float)
        if owners is not None:
            residuals, inputs = (
                _center_by_owner(array, owners[sample_row_indices(len(owners))])
                for array in (residuals, inputs)
            )
        units = (
            np.arange(len(residuals)) if units is None else units[sample_row_indices(len(units))]
        )
        units = np.unique(units, return_inverse=True)[1]
        folds = (np.random.default_rng(0).permutation(units.max() + 1) % _FOLD_COUNT)[units]
        gains, gram, moments = (residuals**2).sum(axis=1), inputs.T @ inputs, inputs.T @ residuals
        risk = gains.sum()
        for is_held_out in (folds == fold for fold in range(_FOLD_COUNT)):
            x, y = inputs[is_held_out], residuals[is_held_out]
            gains[is_held_out] -= (
                (y - x @ _solve_ridge(gram - x.T @ x, moments - x.T @ y)) ** 2
            ).sum(axis=1)
        totals = np.bincount(units, gains)
        is_significant = totals.sum() > 2 * totals.std() * len(totals) ** 0.5
        return float(totals.sum() / risk) if is_significant else 0.0


def is_named_code(column: ColumnProfile, target: ColumnProfile | None) -> bool:
    """Return whether `column` is named like an identifier, and its values are consistent with that.

    Years of `school` are not: a linear fit to them predicts about as well as categories.
    """
    if not (column.is_discrete and column_names.is_identifier(column.name)):
        return False
    if (
        column.is_categorical
        or not 8 <= column.distinct_count <= 100
        or is_contiguous(column.level_indices)
    ):
        return True
    linear_reduction = RidgeResiduals(target).compute_risk_reduction(column.encode_inputs())
    return not linear_reduction or linear_reduction < 0.8 * RidgeResiduals(
        target
    ).compute_risk_reduction(column.encode_inputs("categories"))


def _solve_ridge(gram: Doubles, moments: Doubles) -> Doubles:
    return np.linalg.solve(gram + _RIDGE_PENALTY * np.eye(len(gram)), moments).astype(float)


def _center_by_owner(values: Doubles, owners: Indices) -> Doubles:
    sums = np.zeros((owners.max() + 1, values.shape[1]))
    np.add.at(sums, owners, values)
    return values - sums[owners] / np.bincount(owners)[owners, None]
