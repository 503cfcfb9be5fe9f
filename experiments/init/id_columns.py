"""Infer which column identifies the clients, and which identifies groups of rows in a client."""

import re
from typing import NamedTuple

import numpy as np

from fedgap.client.sources.file import column_names
from fedgap.client.sources.file.column_profile import (
    ColumnProfile,
    RidgeResiduals,
    count_distinct,
    is_contiguous,
    is_named_code,
)
from fedgap.client.sources.pool import MIN_SUMMARIZED_ROWS
from fedgap.protocol.arrays import Indices

MIN_CLIENT_ROWS = 2 * MIN_SUMMARIZED_ROWS
_MIN_SUGGESTED_SCORE, _MIN_SELECTED_SCORE = 2, 4
_EDGE_COLUMN_COUNT = 60  # only this many columns at each end of a wide table are searched
_NUMBERED_LABEL = re.compile(r"[^\W\d][\w -]*\d+")  # as H12 or site_3


class ClientColumnCandidate(NamedTuple):
    """A column that may identify the clients."""

    is_confident: bool  # the evidence suffices to select it
    score: int
    column: ColumnProfile
    reasons: list[str]
    is_named: bool = False  # its name is that of an identifier


def rank_client_columns(
    columns: list[ColumnProfile], target: ColumnProfile | None
) -> list[ClientColumnCandidate]:
    """Return the candidates by descending evidence. A site precedes the people nested in it."""
    columns = _select_search_columns(columns)
    candidates = [
        _score_client_column(column, columns, target)
        for column in columns
        if _has_repeated_values(column, 2)
    ]
    candidates = [candidate for candidate in candidates if candidate.score >= _MIN_SUGGESTED_SCORE]
    candidates.sort(
        key=lambda candidate: (
            not candidate.is_confident,
            -candidate.score,
            not candidate.column.is_gapless,
        )
    )
    for location in (
        candidate
        for candidate in candidates
        if candidate.is_confident and column_names.is_name_of_kind(candidate.column.name, "site")
    ):
        if location.is_named and location.column.is_constant_in(candidates[0].column.level_indices):
            return [location, *(candidate for candidate in candidates if candidate is not location)]
    return candidates


def _score_client_column(
    column: ColumnProfile, columns: list[ColumnProfile], target: ColumnProfile | None
) -> ClientColumnCandidate:
    name, levels = column.name, column.level_indices
    name_score = is_named_code(column, target) * (
        4 if column_names.is_name_of_kind(name, "site") else 2
    )
    if not name_score and (column.distinct_count < 3 or column_names.is_name_of_kind(name, "time")):
        return ClientColumnCandidate(False, 0, column, [])
    has_contiguous_rows, constants = is_contiguous(levels), _find_constant_columns(columns, levels)
    if column.is_categorical:
        is_unordered, is_coded = True, all(map(_NUMBERED_LABEL.fullmatch, column.categories))
    else:
        others = [
            other
            for other in columns
            if has_contiguous_rows and other.name not in constants and not other.is_categorical
        ]
        curve = RidgeResiduals(
            target, [column.encode_inputs("curve"), *(other.encode_inputs() for other in others)]
        )
        is_unordered = curve.compute_risk_reduction(column.encode_inputs("categories")) > 0
        is_coded = (
            column.present_values.min() >= 10_000 and not (column.present_values % 10 == 0).all()
        )
    evidence = {
        "its name": name_score,
        "its values look like codes": 2 * bool(is_coded),
        "its rows stand together": 2 * has_contiguous_rows,
        "other columns are constant within it": int(len(constants) > 1),
        "its values have no order": int(is_unordered),
    }
    score = sum(evidence.values()) + (column.distinct_count >= 5)
    is_confident = (
        score >= _MIN_SELECTED_SCORE
        and bool(name_score or is_unordered)
        and _has_repeated_values(column, MIN_CLIENT_ROWS)
    )
    return ClientColumnCandidate(
        is_confident,
        score,
        column,
        [reason for reason, weight in evidence.items() if weight],
        bool(name_score),
    )


def find_group_column(
    columns: list[ColumnProfile], target: ColumnProfile | None, client_indices: Indices
) -> ColumnProfile | None:
    """Return a column whose values repeat within a client and identify a unit, such as a patient."""
    columns, client_count, candidates = (
        _select_search_columns(columns),
        count_distinct(client_indices),
        [],
    )
    client_constants = _find_constant_columns(columns, client_indices)
    for column in (
        column for column in columns if column.is_discrete and column.distinct_count > 1
    ):
        group_indices, is_named = (
            column.index_levels_within(client_indices),
            column_names.is_name_of_kind(column.name, "person"),
        )
        sizes, group_counts = (
            np.bincount(group_indices),
            np.bincount(client_indices[np.unique(group_indices, True)[1]]),
        )
        if (
            (sizes[group_indices] > 1).mean() < (1e-9 if is_named else 0.3)
            or (group_counts[client_indices] > 1).mean() < 0.9
            or len(column.present_values) < 0.95 * len(client_indices)
        ):
            continue
        is_nested = client_count > 1 and len(sizes) <= 1.02 * column.distinct_count
        is_numbered = (
            column.is_dense
            and column.distinct_count >= 10
            and not column_names.is_name_of_kind(column.name, "time")
        )
        if not (is_named or is_nested) and is_numbered:
            group_constants = (
                _find_constant_columns(columns, group_indices)
                - client_constants
                - _find_constant_columns(columns, column.level_indices)
            )
            is_numbered = bool(group_constants) or is_contiguous(group_indices)
            is_numbered = is_numbered and not RidgeResiduals(target).compute_risk_reduction(
                column.encode_inputs("curve"), group_indices
            )
        if is_named or is_nested or is_numbered:
            candidates.append(
                ((is_named, column_names.is_identifier(column.name), len(sizes)), column)
            )
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _has_repeated_values(column: ColumnProfile, min_mean_count: int) -> bool:
    """Return whether `column` is discrete, mostly present, and has `min_mean_count` rows a value."""
    min_row_count = max(min_mean_count * column.distinct_count, 0.7 * len(column.values))
    return (
        column.is_discrete
        and column.distinct_count > 1
        and len(column.present_values) >= min_row_count
    )


def _find_constant_columns(columns: list[ColumnProfile], units: Indices) -> set[str]:
    """Return the columns that are constant within each of `units`, but not nearly so overall."""
    repeat_fraction = 1 - count_distinct(units) / len(units)
    constants = (column for column in columns if column.is_constant_in(units))
    return {
        column.name
        for column in constants
        if repeat_fraction * (len(units) - np.bincount(column.level_indices).max()) >= 15
    }


def _select_search_columns(columns: list[ColumnProfile]) -> list[ColumnProfile]:
    middle = range(_EDGE_COLUMN_COUNT, len(columns) - _EDGE_COLUMN_COUNT)
    return [
        column
        for index, column in enumerate(columns)
        if index not in middle or column_names.is_identifier(column.name)
    ]
