"""Feature selection. A column is excluded only on evidence, which the study states."""

import re

import numpy as np

from fedgap.client.sources.file import column_names
from fedgap.client.sources.file.codes import (
    can_be_code,
    choose_folds,
    has_few_values,
    is_predictive_as_categories,
)
from fedgap.client.sources.file.column_profile import (
    ColumnProfile,
    RidgeResiduals,
    count_distinct,
    is_named_code,
)
from fedgap.client.sources.file.features import MAX_CATEGORY_COUNT, MIN_GROUP_ROWS
from fedgap.client.sources.file.screening import compute_absolute_correlation, detect_target_leakage
from fedgap.protocol.arrays import Indices

LEAKAGE_REASON = "nearly a copy of the target"
_DATE = re.compile(r"\d{1,4}([-/.])(\d{1,2}|[A-Za-z]{3})\1\d{1,4}|\d{1,2}:\d\d")
_MIN_COPY_CORRELATION = 0.995  # of ranks; a strong valid predictor reaches 0.99


def choose_features(
    columns: list[ColumnProfile],
    target: ColumnProfile | None,
    client_indices: Indices,
    group_indices: Indices | None,
) -> tuple[dict[str, str], list[str]]:
    """Return the excluded columns with reasons, and the numeric columns that are categorical.

    `client_indices` and `group_indices` are [row].
    """
    excluded = {
        column.name: reason
        for column in columns
        if (
            reason := explain_unusable_column(column)
            or _explain_leakage(column, target, client_indices)
        )
    }
    columns = [column for column in columns if column.name not in excluded]
    named_codes = {column.name for column in columns if is_named_code(column, target)}
    labeled_units = {
        column.name: _find_labeled_unit(
            column, column.name in named_codes, client_indices, group_indices
        )
        for column in columns
    }
    residuals = RidgeResiduals(
        target, (column.encode_inputs() for column in columns if not labeled_units[column.name])
    )
    codes = []
    for column in columns:
        name, is_low_cardinality = column.name, has_few_values(column)
        folds = choose_folds(column, client_indices, group_indices)
        if name in named_codes and (labeled_units[name] or not is_low_cardinality):
            excluded[name] = "an identifier, by its name and its values"
        elif labeled_units[name]:
            if not any(
                residuals.compute_risk_reduction(column.encode_inputs(encoding), *folds)
                for encoding in ("as read", "curve")
            ):
                excluded[name] = (
                    f"it labels the {labeled_units[name]}, and does not lower held-out risk"
                )
        elif is_low_cardinality and can_be_code(column):
            is_code = name in named_codes or is_predictive_as_categories(
                column, target, residuals, *folds
            )
            codes += [name] * is_code
    return excluded, codes


def explain_unusable_column(column: ColumnProfile) -> str | None:
    """Return why no model could learn from `column`, or None."""
    if (
        len(column.present_values) < min(MIN_GROUP_ROWS, len(column.values))
        or np.ptp(column.present_values) == 0
    ):
        return "too few different values"
    if column.is_categorical:
        counts = np.bincount(column.present_values)
        if (
            np.sort(counts[counts >= MIN_GROUP_ROWS])[-MAX_CATEGORY_COUNT:].sum()
            < len(column.present_values) / 2
        ):
            is_date = _DATE.match(column.categories[column.present_values[0]])
            return "a date, which is not read as a number" if is_date else "text with few repeats"
    return None


def _explain_leakage(
    column: ColumnProfile, target: ColumnProfile | None, client_indices: Indices
) -> str | None:
    """Return why `column` would be unavailable at prediction time, or None."""
    if target is None:
        return None
    if _is_follow_up_time(column, target, client_indices):
        return "the follow-up time of the event to predict"
    is_time_to_event = not target.is_categorical and column_names.is_name_of_kind(
        target.name, "follow-up", "span"
    )
    if (
        is_time_to_event
        and column.distinct_count <= 3
        and column_names.is_name_of_kind(column.name, "event")
    ):
        return "the event that ends the time to predict"
    if not detect_target_leakage(column, target):
        return None
    common_words = {*column_names.split_words(column.name)} & {
        *column_names.split_words(target.name)
    }
    if target.is_categorical or (
        common_words and not column_names.is_name_of_kind(column.name, "earlier")
    ):
        return LEAKAGE_REASON
    rank_correlation = compute_absolute_correlation(
        column.present_values, target.values[~column.is_missing], ranked=True
    )
    return LEAKAGE_REASON if rank_correlation >= _MIN_COPY_CORRELATION else None


def _is_follow_up_time(
    column: ColumnProfile, target: ColumnProfile, client_indices: Indices
) -> bool:
    """Return whether `column` is the follow-up time of the event `target`.

    The evidence is its name, or censoring: exactly the rows with no event have its maximum value.
    """
    if (
        not target.is_categorical
        or target.distinct_count > 3
        or column.is_categorical
        or column.distinct_count < 10
    ):
        return False
    is_maximum = column.values == column.present_values.max()
    class_fractions = [
        np.bincount(target.values[rows]) / max(rows.sum(), 1) for rows in (is_maximum, ~is_maximum)
    ]
    is_censored = (
        is_maximum.mean() > 0.2
        and class_fractions[0].max() > 0.99
        and column.present_values.min() >= 0
    )
    is_censored = (
        is_censored and np.append(class_fractions[1], [0, 0, 0])[class_fractions[0].argmax()] < 0.5
    )
    increments = np.diff(column.values[np.argsort(client_indices, kind="stable")])
    is_visit_time = (increments > 0).mean() > 0.7  # the times of repeated measurements rise
    is_duration = column_names.is_name_of_kind(column.name, "span") and not is_visit_time
    # For example, relapse_day for the target relapse.
    has_target_name = len(target.name) > 2 and target.name.lower() in column.name.lower()
    if (
        has_target_name
        and column.present_values.min() >= 0
        and not column_names.is_name_of_kind(column.name, "earlier")
    ):
        is_duration |= (
            RidgeResiduals(target).compute_risk_reduction(column.encode_inputs("curve")) > 0.25
        )
    return bool(
        is_censored or is_duration or column_names.is_name_of_kind(column.name, "follow-up")
    )


def _find_labeled_unit(
    column: ColumnProfile, is_named: bool, client_indices: Indices, group_indices: Indices | None
) -> str | None:
    """Return the unit that `column` appears to identify, such as "rows" or "clients", or None."""
    if not column.is_discrete or (column.distinct_count < 4 and not is_named):
        return None
    values, pair_count = column.present_values, column.index_levels_within(client_indices).max() + 1
    is_serial = is_named or (values.min() >= 1e5 and values.max() < 10 * values.min())
    restarts = (values == values.min()).sum() >= count_distinct(client_indices)
    if not column.is_categorical and restarts and (np.diff(values) == 1).mean() >= 0.9:
        return "rows"
    if (is_serial or column.is_dense) and column.distinct_count >= 0.98 * len(client_indices):
        return "rows"
    if (
        group_indices is not None
        and column.is_constant_in(group_indices)
        and pair_count == group_indices.max() + 1
    ):
        return "groups"
    is_nested = 1 < count_distinct(client_indices) <= column.distinct_count >= pair_count - 1
    if is_nested and (is_serial or column.is_gapless):
        return "clients" if column.is_constant_in(client_indices) else "parts of a client"
    return None
