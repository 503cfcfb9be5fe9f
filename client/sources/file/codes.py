"""Detection of numeric columns that are not quantities: category codes and dates."""

import numpy as np

from fedgap.client.sources.file import column_names
from fedgap.client.sources.file.column_profile import ColumnProfile, RidgeResiduals, is_named_code
from fedgap.client.sources.file.columns import TableColumn
from fedgap.client.sources.file.features import MAX_CATEGORY_COUNT, MIN_GROUP_ROWS
from fedgap.protocol.arrays import Indices

_MIN_RISK_REDUCTION = 0.02  # the fraction of the risk that categories must remove
# These bound the time that `find_codes` adds to reading a wide table.
_MAX_REGRESSION_INPUTS, _MAX_TESTED_CATEGORIES = 200, 500
_MIN_DATE_FRACTION = 0.95  # the other values may be codes for missing dates
# Spreadsheets count days from 1900. These are the years 1910 to 2049, and 2000 to 2034.
_SERIAL_DATES, _RECENT_SERIAL_DATES = (3654, 54788), (36526, 49309)


def has_few_values(column: ColumnProfile) -> bool:
    """Return whether each value of `column` could be a category with its own input."""
    return column.distinct_count <= min(MAX_CATEGORY_COUNT, len(column.values) / MIN_GROUP_ROWS)


def choose_folds(
    column: ColumnProfile, owners: Indices, groups: Indices | None
) -> tuple[Indices | None, Indices | None]:
    """Return the `units` and `owners` for `RidgeResiduals.compute_risk_reduction`.

    `owners` and `groups` are [row], each row's client and group.
    """
    return (owners, None) if column.is_constant_in(owners) else (groups, owners)


def can_be_code(column: ColumnProfile) -> bool:
    """Return whether `column` is numeric and discrete, with more than two values."""
    return not column.is_categorical and column.is_discrete and column.distinct_count > 2


def is_predictive_as_categories(
    column: ColumnProfile,
    target: ColumnProfile | None,
    residuals: RidgeResiduals,
    *folds: Indices | None,
) -> bool:
    """Return whether `column` predicts `target` as categories, and better than a cubic does.

    `residuals` are those of the other columns, and `folds` is the result of `choose_folds`.
    """
    inputs = column.encode_inputs("categories")
    if residuals.compute_risk_reduction(inputs, *folds) < _MIN_RISK_REDUCTION:
        return False
    curve = RidgeResiduals(target, [column.encode_inputs("curve")])
    return column.distinct_count <= 8 or curve.compute_risk_reduction(inputs, *folds) > 0


def find_codes(
    columns: list[ColumnProfile],
    target: ColumnProfile | None,
    owners: Indices,
    groups: Indices | None,
) -> list[str]:
    """Return the names of the numeric `columns` that contain codes, by name or by held-out risk.

    `owners` and `groups` are [row], each row's client and its group.
    """
    candidates = [
        column for column in columns if can_be_code(column) and not detect_date_format(column)
    ]
    codes = {column.name for column in candidates if is_named_code(column, target)}
    unnamed = [
        column for column in candidates if column.name not in codes and has_few_values(column)
    ]
    unnamed.sort(key=lambda column: column.distinct_count)
    category_counts = np.cumsum([column.distinct_count for column in unnamed])
    unnamed = unnamed[: np.count_nonzero(category_counts <= _MAX_TESTED_CATEGORIES)]
    input_count = sum(
        min(column.distinct_count, MAX_CATEGORY_COUNT) if column.is_categorical else 1
        for column in columns
    )
    if unnamed and input_count <= _MAX_REGRESSION_INPUTS:
        residuals = RidgeResiduals(target, (column.encode_inputs() for column in columns))
        codes |= {
            column.name
            for column in unnamed
            if is_predictive_as_categories(
                column, target, residuals, *choose_folds(column, owners, groups)
            )
        }
    return [column.name for column in candidates if column.name in codes]


def detect_date_format(column: TableColumn) -> str | None:
    """Return "YYYYMMDD" or "serial date" if the numbers in `column` look like such dates."""
    if column.is_categorical or (values := column.present_values).max(initial=0) < _SERIAL_DATES[0]:
        return None
    is_integer, month, day = values % 1 == 0, values // 100 % 100, values % 100
    is_date = is_integer & (values >= 1900_01_01) & (values <= 2099_12_31)
    is_date &= (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)
    if is_date.mean() >= _MIN_DATE_FRACTION:
        return "YYYYMMDD"
    if column_names.is_name_of_kind(column.name, "date"):
        is_date = (values >= _SERIAL_DATES[0]) & (values <= _SERIAL_DATES[1])
        return "serial date" if is_date.mean() >= _MIN_DATE_FRACTION else None
    is_date = is_integer & (values >= _RECENT_SERIAL_DATES[0]) & (values <= _RECENT_SERIAL_DATES[1])
    is_serial = is_date.all() and not column_names.is_identifier(column.name)
    return "serial date" if is_serial and len(np.unique(values)) >= 20 else None
