"""Dimension estimates from nearest-neighbor distances.

Both are maximum-likelihood estimates under a locally uniform density: Levina and Bickel (2004) with
ten neighbors, and TwoNN (Facco, d'Errico, Rodriguez and Laio, 2017) with two.
"""

import numpy as np

from fedgap.analyzer.stats.estimate import Estimate, make_estimate, make_unknown_estimate
from fedgap.protocol.arrays import Doubles

NEIGHBOR_COUNTS = {"levina_bickel": 10, "twonn": 2}
_DRIFT_NEIGHBOR_FACTOR = 4
_MAX_QUERIES = 4000


def estimate_neighbor_dimensions(
    points: Doubles, generator: np.random.Generator
) -> dict[str, Estimate]:
    """Return the estimates in `NEIGHBOR_COUNTS`, from over 40 distinct `points` [point, axis]."""
    from sklearn.neighbors import NearestNeighbors

    queries = points[generator.permutation(len(points))[:_MAX_QUERIES]]
    search = NearestNeighbors(
        n_neighbors=_DRIFT_NEIGHBOR_FACTOR * max(NEIGHBOR_COUNTS.values()) + 1,
        algorithm="kd_tree" if points.shape[1] <= 7 else "brute",
    ).fit(points)
    nearest = search.kneighbors(queries, return_distance=False)
    # Recompute by subtraction: a search by inner products loses precision at small distances.
    distances = np.sort(
        [np.linalg.norm(points[indices] - queries, axis=1) for indices in nearest.T], 0
    )[1:]
    is_tied = (distances[0] == 0) | (distances[1] - distances[0] <= 1e-6 * distances[1])
    if is_tied.mean() > 0.1:
        return dict.fromkeys(
            NEIGHBOR_COUNTS, make_unknown_estimate("unresolved: neighbours tie, as on a grid")
        )
    log_distances = np.log(distances[:, ~is_tied])
    query_fraction = log_distances.shape[1] / len(points)
    return {
        name: _estimate_dimension(log_distances, neighbor_count, query_fraction)
        for name, neighbor_count in NEIGHBOR_COUNTS.items()
    }


def _estimate_dimension(
    log_distances: Doubles, neighbor_count: int, query_fraction: float
) -> Estimate:
    """Estimate the dimension from `log_distances` [neighbor, query].

    The interval includes the larger of two biases: the drift at four times `neighbor_count`,
    extrapolated to radius 0, and the boundary bias at this radius. As `query_fraction` approaches
    1, queries share neighbors, which about doubles the variance.
    """
    log_ratios, wide_log_ratios = (
        log_distances[k - 1] - log_distances[: k - 1].mean(axis=0)
        for k in (neighbor_count, _DRIFT_NEIGHBOR_FACTOR * neighbor_count)
    )
    value = 1 / log_ratios.mean()
    noise = 2 * value**2 * log_ratios.std() * np.sqrt((1 + query_fraction) / len(log_ratios))
    growth = np.expm1(
        (
            log_distances[_DRIFT_NEIGHBOR_FACTOR * neighbor_count - 1]
            - log_distances[neighbor_count - 1]
        ).mean()
    )
    drift = abs(value - 1 / wide_log_ratios.mean()) * max(1, 1 / growth)
    boundary_bias = value * min(np.exp(log_distances[neighbor_count - 1].mean()), 1) / 3
    half_width = noise + max(drift, boundary_bias)
    return make_estimate(value, max(value - half_width, 0), value + half_width)
