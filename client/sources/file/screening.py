"""Screening a column for target leakage, and for numbers that are codes for missing values."""

import numpy as np

from fedgap.client.sources.file.columns import TableColumn, sample_row_indices
from fedgap.protocol.arrays import Doubles, Indices

_MIN_SCREENED_ROWS = 20
_MIN_LEAKAGE_CORRELATION = 0.9
_MIN_LEAKAGE_VARIANCE_FRACTION = 0.97  # legitimate features of well-separated classes reach 0.9
_COMMON_MISSING_CODES = (0, -1, -9, -99, -999, -9999, 99, 999, 9999, 99999)


def detect_target_leakage(column: TableColumn, target: TableColumn) -> str | None:
    """Describe the evidence that `column` nearly determines `target`, or return None.

    `target` must have no missing values.
    """
    column, target = (item[sample_row_indices(len(item.values))] for item in (column, target))
    if len(column.present_values) < _MIN_SCREENED_ROWS:
        return None
    values, target = column.present_values, target[~column.is_missing]
    if target.is_categorical:
        fraction = _compute_explained_variance(
            values if column.is_categorical else _bin_values(values), target
        )
        evidence = f"it alone settles {fraction:.0%} of the classes' variance"
        return evidence if fraction >= _MIN_LEAKAGE_VARIANCE_FRACTION else None
    if column.is_categorical:
        strength = max(_compute_explained_variance(values, target), 0) ** 0.5
    else:
        strength = max(
            compute_absolute_correlation(values, target.values, ranked) for ranked in (False, True)
        )
    return f"correlation {strength:.2f}" if strength >= _MIN_LEAKAGE_CORRELATION else None


@np.errstate(all="ignore")  # either may be constant
def compute_absolute_correlation(
    first_values: Doubles, second_values: Doubles, ranked: bool
) -> float:
    """Return the absolute Pearson correlation or, if `ranked`, the Spearman correlation."""
    pair = (
        [_compute_ranks(first_values), _compute_ranks(second_values)]
        if ranked
        else [first_values, second_values]
    )
    return float(np.nan_to_num(abs(np.corrcoef(pair)[0, 1])))


def find_missing_codes(column: TableColumn) -> list[int]:
    """Return the common missing-value codes that are outliers in `column`, such as a weight of 0."""
    values = column[sample_row_indices(len(column.values))].present_values
    if (
        column.is_categorical
        or len(values) < _MIN_SCREENED_ROWS
        or not (is_code := np.isin(values, _COMMON_MISSING_CODES)).any()
    ):
        return []
    if (distinct_count := len(np.unique(values[~is_code]))) < 2:
        return []
    low, lower_quartile, upper_quartile, high = np.quantile(values[~is_code], [0, 0.25, 0.75, 1])
    codes = np.unique(values[is_code]).astype(int)
    distances = np.maximum(low - codes, codes - high)
    is_outlier = distances > max(upper_quartile - lower_quartile, (high - low) / 10)
    is_extreme = (abs(codes) >= 9) & (distances > 2 * (high - low))
    return [
        *map(int, codes[is_extreme | (is_outlier & (distinct_count >= 10))])
    ]  # with few levels, 0 may be one


def _bin_values(values: Doubles) -> Indices:
    """Return [row] the index of its quantile bin."""
    bin_count, edges = min(len(values) // 10, 100), np.unique(values)
    if len(edges) > bin_count:
        edges = np.quantile(values, np.linspace(0, 1, bin_count + 1))
    return np.searchsorted(edges, values)


def _compute_explained_variance(levels: Indices, target: TableColumn) -> float:
    """Return the fraction of the variance of `target` that `levels` explain, adjusted for chance."""
    _, levels, sizes = np.unique(levels, return_inverse=True, return_counts=True)
    row_count, values = len(levels), target.values
    if target.is_categorical:
        cells, counts = np.unique(levels * len(target.categories) + values, return_counts=True)
        within = row_count - (counts**2 / sizes[cells // len(target.categories)]).sum()
        total = row_count - (np.bincount(values) ** 2).sum() / row_count
    else:
        within = ((values - (np.bincount(levels, values) / sizes)[levels]) ** 2).sum()
        total = row_count * values.var()
    if not total or 2 * len(sizes) > row_count:
        return 0.0
    return float(1 - within / (row_count - len(sizes)) / (total / (row_count - 1)))


def _compute_ranks(values: Doubles) -> Indices:
    """Return twice the midranks. This avoids importing scipy.stats in every worker."""
    ordered = np.sort(values)
    return ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")
