"""Estimate the dimensions of a table's points, pooled and for each client."""

import math
from collections.abc import Mapping, Sequence
from itertools import compress
from os import PathLike

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from fedgap.analyzer.dimension import geometry, slopes
from fedgap.analyzer.dimension.covering import count_ball_points
from fedgap.analyzer.dimension.heterogeneity import SIGNIFICANCE_LEVEL, estimate_heterogeneity
from fedgap.analyzer.dimension.neighbors import NEIGHBOR_COUNTS, estimate_neighbor_dimensions
from fedgap.analyzer.dimension.result import (
    ClientDimensions,
    DimensionEstimates,
    DimensionResult,
    DimensionResultByClient,
)
from fedgap.analyzer.report.terminal import PrintableResult
from fedgap.analyzer.stats.estimate import ABSENT, Estimate, make_estimate, make_unknown_estimate
from fedgap.protocol import keys
from fedgap.protocol.arrays import Doubles, Indices
from fedgap.protocol.errors import InputError
from fedgap.protocol.tables import InputTable

_MIN_DISTINCT_POINTS, _MAX_POINTS = 50, 200_000


def dimension(
    points: str | PathLike[str] | InputTable | Mapping[str, ArrayLike] | ArrayLike,
    *,
    alpha: float = 2.0,
    client_column: str | None = None,
    features: Sequence[str] | None = None,
    standardize: bool = True,
) -> PrintableResult:
    """Estimate the α-entropic dimension and three others and, with a client column, χ² and Δ.

    Args:
        points: A file, a `Table`, an array [point, ...], or named columns (a dict or a data frame).
        alpha: The exponent α. The rates for a β-Hölder function use α = 2β.
        client_column: The column that identifies each row's client.
        features: The columns to use. By default, the numeric columns other than row numbers.
        standardize: Whether to scale each column separately. Pass False if they share one unit.

    Returns:
        The JSON of `fedgap dimension` as a dict, which prints as the command's tables.

    Raises:
        InputError: If `alpha` is not positive, the table is unreadable, or no feature is usable.
    """
    if not 0 < alpha < math.inf:
        raise InputError(f"alpha must be a positive number, not {alpha}.")
    table = points if isinstance(points, InputTable) else InputTable(points)
    client_key = None if client_column is None else table.resolve_name(client_column)
    labels = None if client_key is None else table.read_labels(client_key)
    columns, excluded = _select_features(table, features, client_key)
    matrix = np.column_stack(list(columns.values()))
    is_complete = ~np.isnan(matrix).any(axis=1) & (labels is None or labels.codes >= 0)
    matrix = matrix if is_complete.all() else matrix[is_complete]
    generator = np.random.default_rng(keys.derive_root_key(0, "dimension"))
    constant_columns = dict.fromkeys(
        compress(columns, ~geometry.find_varying_columns(matrix)), "constant"
    )
    # The matrix products are small, so more threads only add synchronization cost.
    with threadpool_limits(1):
        result = DimensionResult(
            **vars(
                _estimate_dimensions(matrix, alpha, standardize, generator, with_minkowski=True)
            ),
            alpha=float(alpha),
            points=len(matrix),
            incomplete_rows=len(table) - len(matrix),
            features=[name for name in columns if name not in constant_columns],
            left_out=excluded | constant_columns,
        )
        if labels is not None:
            client_indices = labels.codes[is_complete]
            result = _add_client_results(
                result, matrix, labels.values, client_indices, standardize, generator
            )
    return PrintableResult(result, result.build_blocks())


def _select_features(
    table: InputTable, features: Sequence[str] | None, client_column: str | None
) -> tuple[dict[str, Doubles], dict[str, str]]:
    """Return the feature columns by name, and the reason for excluding each other column."""
    if features is not None:
        names = [
            table.resolve_name(name)
            for name in ([features] if isinstance(features, str) else features)
        ]
        if not names or client_column in names:
            raise InputError(
                "features: expected at least one column, excluding the client column, "
                f"but received {names}."
            )
        return {name: table.read_numbers(name) for name in names}, {}
    excluded = {
        name: "text" for name in table.names if name != client_column and not table.is_numeric(name)
    }
    excluded |= {
        name: "row labels" for name in table.names if name in table.index_names - {client_column}
    }
    columns = {
        name: table.read_numbers(name)
        for name in table.names
        if name not in (client_column, *excluded)
    }
    excluded |= {name: "empty" for name, values in columns.items() if np.isnan(values).all()}
    counters = [name for name, values in columns.items() if _is_row_counter(values)]
    if any(np.ptp(columns[name]) != 0 for name in columns if name not in (*counters, *excluded)):
        excluded |= dict.fromkeys(counters, "row numbers")
    columns = {name: values for name, values in columns.items() if name not in excluded}
    if not columns:
        raise InputError(f"{table.source} has no column of numbers to measure.")
    return columns, excluded


def _is_row_counter(values: Doubles) -> bool:
    """Return whether `values` are consecutive integers, in any order."""
    return bool(np.ptp(values) == len(values) - 1 > 9 and (np.diff(np.sort(values)) == 1).all())


def _estimate_dimensions(
    points: Doubles,
    alpha: float,
    standardize: bool,
    generator: np.random.Generator,
    with_minkowski: bool = False,
) -> DimensionEstimates:
    if len(points) > _MAX_POINTS:
        points = points[generator.choice(len(points), _MAX_POINTS, replace=False)]
    points = points[:, geometry.find_varying_columns(points)]
    point_ids = (
        geometry.label_distinct_points(points) if points.size else np.zeros(len(points), np.int64)
    )
    duplicate_counts = np.bincount(point_ids)
    if len(duplicate_counts) < _MIN_DISTINCT_POINTS:
        reason = f"unresolved: it takes {_MIN_DISTINCT_POINTS} distinct points, not {len(duplicate_counts)}"
        names = ["entropic", *NEIGHBOR_COUNTS] + ["minkowski"] * with_minkowski
        return DimensionEstimates(**dict.fromkeys(names, make_unknown_estimate(reason)))
    points = geometry.rotate_to_principal_axes(geometry.rescale_columns(points, standardize))
    balls = count_ball_points(points, duplicate_counts[point_ids], generator)
    return DimensionEstimates(
        entropic=slopes.estimate_entropic_dimension(balls, alpha),
        minkowski=slopes.estimate_minkowski_slope(balls) if with_minkowski else ABSENT,
        **estimate_neighbor_dimensions(
            points[np.unique(point_ids, return_index=True)[1]], generator
        ),
    )


def _add_client_results(
    pooled: DimensionResult,
    points: Doubles,
    names: Sequence[str],
    client_indices: Indices,
    standardize: bool,
    generator: np.random.Generator,
) -> DimensionResultByClient:
    varying = points[:, geometry.find_varying_columns(points)]
    scaled = geometry.rescale_columns(varying, standardize=True) if varying.size else varying
    heterogeneity = estimate_heterogeneity(scaled, client_indices, len(names), generator)
    ends = np.bincount(client_indices, minlength=len(names)).cumsum()
    rows_by_client = np.split(np.argsort(client_indices, kind="stable"), ends[:-1])
    client_results = [
        ClientDimensions(
            name=name,
            points=len(row_indices),
            chi_squared=chi_squared,
            **vars(_estimate_dimensions(points[row_indices], pooled.alpha, standardize, generator)),
        )
        for name, row_indices, chi_squared in zip(
            names, rows_by_client, heterogeneity.chi_squared, strict=True
        )
    ]
    return DimensionResultByClient(
        **vars(pooled),
        clients=client_results,
        largest_client=DimensionEstimates(
            **{
                key: _estimate_max_dimension(client_results, key)
                for key in ("entropic", *NEIGHBOR_COUNTS)
            }
        ),
        delta=heterogeneity.delta,
        p_value=heterogeneity.p_value,
        distinguishable=heterogeneity.p_value is not None
        and heterogeneity.p_value <= SIGNIFICANCE_LEVEL,
    )


def _estimate_max_dimension(clients: list[ClientDimensions], name: str) -> Estimate:
    """Return the maximum over `clients` of the estimate `name`; unknown if any is unresolved."""
    known = [estimate for client in clients if (estimate := getattr(client, name)).is_known]
    if len(known) < len(clients):
        reason = f"unresolved for {len(clients) - len(known)} of {len(clients)} clients"
        suffix = (
            f"; the others reach {max(estimate.value for estimate in known):.3g}" if known else ""
        )
        return make_unknown_estimate(reason + suffix)
    # The maximum of noisy estimates is biased upward, so the margins grow with their number.
    values, lows, highs = np.array(
        [(estimate.value, estimate.low, estimate.high) for estimate in known]
    ).T
    margins = (values - lows) * max(1, math.sqrt(2 * math.log(20 * len(known))) / 2.45)
    return make_estimate(values.max(), max((values - margins).max(), 0), highs.max())
