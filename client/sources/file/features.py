"""Encoding of columns as model inputs.

The encoding's constants are stored in the manifest, so none may reveal a single row. They are
rounded means and deviations of at least `MIN_GROUP_ROWS` rows, never a median or an extreme, and
the name of a category with fewer rows is not stored.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fedgap.client.sources.file.columns import TableColumn
from fedgap.protocol.arrays import Floats, Indices
from fedgap.protocol.errors import InputError
from fedgap.protocol.tables.formats import check_size, describe_setting

MIN_GROUP_ROWS = 5
MAX_CATEGORY_COUNT = 100
_MAX_MAGNITUDE = 1e18  # the square of a larger value nearly overflows float32


class EncodedFeature(NamedTuple):
    """One encoded column, and the constants of its encoding for the manifest."""

    values: Floats  # [row, input]; no inputs if the column has too few values
    details: dict[str, Any]


def encode_feature(column: TableColumn, is_centered: bool, is_scaled: bool) -> EncodedFeature:
    """Encode `column`, imputing its mean for missing values, or its category frequencies.

    Raises:
        InputError: A value exceeds `_MAX_MAGNITUDE`.
    """
    row_count = len(column.values)
    details: dict[str, Any] = {
        "name": column.name,
        "missing": row_count - len(column.present_values),
    }
    if column.is_categorical:
        return _encode_indicators(column, is_centered, details)
    if len(column.present_values) < min(MIN_GROUP_ROWS, row_count):
        return EncodedFeature(np.empty((row_count, 0), np.float32), details)
    center, deviation = compute_center_and_scale(column)
    scale = deviation if is_scaled and deviation else 1.0
    filled = np.where(column.is_missing, center, column.values)
    values = ((filled - center) / scale if is_centered else filled).astype(np.float32)
    return EncodedFeature(values[:, None], details | {"centre": center, "scale": scale})


def compute_center_and_scale(column: TableColumn) -> tuple[float, float]:
    """Return the mean and standard deviation, rounded to the deviation's third digit.

    If under `MIN_GROUP_ROWS` values differ from the mode, those statistics would disclose them. The
    result is then the mode, and the power of ten nearest to the deviation.

    Raises:
        InputError: A value exceeds `_MAX_MAGNITUDE`.
    """
    name, values = column.name, column.present_values
    low, high = float(values.min()), float(values.max())
    if abs(extreme := max(low, high, key=abs)) > _MAX_MAGNITUDE:
        hint = (
            f"Rescale it or, if that means missing, {describe_setting('missing', [extreme], name)}"
        )
        raise InputError(
            f"Column {name!r} has {extreme:g}, which is past {_MAX_MAGNITUDE:g}. {hint}."
        )
    deviation = float(values.std())
    if low == high or not deviation:
        return low, 0.0
    # This is the mode whenever under MIN_GROUP_ROWS values differ from the mode.
    mode = np.sort(values[: 2 * MIN_GROUP_ROWS - 1])[:MIN_GROUP_ROWS][-1]
    other_count = np.count_nonzero(values != mode)
    if other_count < MIN_GROUP_ROWS <= len(values) - other_count:
        return float(mode), 10.0 ** round(math.log10(deviation))
    decimals = 2 - math.floor(math.log10(deviation))
    return round(float(values.mean()), decimals), round(deviation, decimals)


def check_inputs(columns: list[TableColumn], rows: Indices) -> None:
    """Raise `InputError` if encoding these `rows` of `columns` would exceed the size limit."""
    input_count = sum(
        len(find_common_categories(column[rows])[0]) if column.is_categorical else 1
        for column in columns
    )
    subject = f"data.features, as {len(rows):,} rows of {input_count:,} inputs"
    check_size(f"{subject} with one for each category,", 4 * len(rows) * input_count)


def find_common_categories(column: TableColumn) -> tuple[Indices, Indices, int]:
    """Return the categories that get an input, [category] row counts, and the number of rare ones."""
    counts = np.bincount(column.present_values, minlength=len(column.categories))
    most_frequent = np.argsort(-counts, kind="stable")[:MAX_CATEGORY_COUNT]
    common_codes = np.sort(most_frequent[counts[most_frequent] >= MIN_GROUP_ROWS])
    rare_count = int(np.count_nonzero(counts)) - len(common_codes)
    return (
        common_codes[1:] if len(common_codes) <= 2 and not rare_count else common_codes,
        counts,
        rare_count,
    )


def _encode_indicators(
    column: TableColumn, is_centered: bool, details: dict[str, Any]
) -> EncodedFeature:
    """One-hot encode the common categories, with a single input for a binary column.

    Indicators are not scaled, because that would amplify the infrequent ones.
    """
    common_codes, counts, rare_count = find_common_categories(column)
    frequencies = np.round(counts[common_codes] / max(int(counts.sum()), 1), 4)
    # [category, input], with a last row for the missing values
    inputs = (
        np.vstack([np.arange(len(counts))[:, None] == common_codes, frequencies])
        - is_centered * frequencies
    )
    names = [column.categories[code] for code in common_codes]
    details |= {"categories": names, "shares": frequencies.tolist(), "rare_categories": rare_count}
    if len(common_codes) == 1 and not rare_count:  # the first of two categories has no input
        details["baseline_category"] = column.categories[np.flatnonzero(counts)[0]]
    return EncodedFeature(inputs.astype(np.float32)[column.values], details)
