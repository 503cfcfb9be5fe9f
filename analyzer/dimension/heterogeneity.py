"""Each client's χ² divergence from the pooled data, and Δ (Chakraborty and Bartlett, equation 6).

A decision tree is fitted to separate the clients on half of each client's points, and the other
half is counted in its leaves. Binning cannot increase a divergence, so both are lower bounds.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from fedgap.analyzer.stats.estimate import Estimate, make_estimate, make_unknown_estimate
from fedgap.protocol.arrays import Doubles, Indices, Mask

SIGNIFICANCE_LEVEL = 0.01
_MIN_CLIENT_POINTS = 4
_PERMUTATION_COUNT = 399
_MAX_TREE_POINTS, _MAX_TREE_COLUMNS, _MAX_TREE_OUTPUTS, _MAX_DIRECTIONS = 25_000, 30, 16, 6


class Heterogeneity(NamedTuple):
    """Each client's χ², Δ, and the p-value of the hypothesis that the clients are identical."""

    chi_squared: list[Estimate]
    delta: Estimate
    p_value: float | None


def estimate_heterogeneity(
    points: Doubles, client_indices: Indices, client_count: int, generator: np.random.Generator
) -> Heterogeneity:
    """Estimate χ² and Δ from `points` [point, column], whose columns share one scale.

    `client_indices` [point] are in `range(client_count)`.
    """
    is_eligible = np.bincount(client_indices, minlength=client_count) >= _MIN_CLIENT_POINTS
    estimates = [
        make_unknown_estimate(f"unresolved: fewer than {_MIN_CLIENT_POINTS} complete rows")
    ] * client_count
    if is_eligible.sum() < 2 or not points.shape[1]:
        reason = (
            f"it takes two clients of {_MIN_CLIENT_POINTS} complete rows, and a column that varies"
        )
        unresolved = make_unknown_estimate(f"unresolved: {reason}")
        return Heterogeneity([unresolved] * client_count, unresolved, None)
    is_included = is_eligible[client_indices]
    points, client_indices = (
        points[is_included],
        (is_eligible.cumsum() - 1)[client_indices[is_included]],
    )
    is_held_out = _sample_half_mask(client_indices, generator)
    leaf_indices = _assign_leaves(points, client_indices, is_held_out, generator)
    client_indices = client_indices[is_held_out]
    counts = _count_leaf_points(client_indices, leaf_indices)
    observed = _compute_chi_squared(counts)
    permuted = np.array(
        [
            _compute_chi_squared(
                _count_leaf_points(generator.permutation(client_indices), leaf_indices)
            )
            for _ in range(_PERMUTATION_COUNT)
        ]
    )
    sizes = counts.sum(axis=1)
    p_value = _compute_p_value(observed, permuted, sizes)
    null_variances = permuted.var(axis=0) + 1e-12
    # The plug-in variance includes the null variance twice.
    variances = np.maximum(_compute_plug_in_variances(counts) - null_variances, null_variances)
    # The sampling error plus the maximum bias.
    half_widths = 2 * np.sqrt(variances) + np.abs(observed) / sizes
    for index, value, half_width in zip(
        np.flatnonzero(is_eligible), observed, half_widths, strict=True
    ):
        estimates[index] = make_estimate(
            max(value, 0), max(value - half_width, 0), max(value, 0) + half_width
        )
    value, low, high = _estimate_delta(observed, variances, sizes, generator)
    is_significant = p_value <= SIGNIFICANCE_LEVEL
    return Heterogeneity(
        estimates, make_estimate(value * is_significant, low * is_significant, high), p_value
    )


def compute_orlicz_delta(chi_squared: Doubles) -> float:
    """Return min(‖χ²‖_ψ1, 1) over equally likely clients: the t where exp(χ² / t) has mean 2."""
    values = np.maximum(chi_squared, 0)
    maximum = values.max()

    def compute_log_excess(scale: float) -> float:
        return float(maximum / scale + np.log(np.exp((values - maximum) / scale).mean() / 2))

    if compute_log_excess(1) >= 0:
        return 1.0
    return (
        float(brentq(compute_log_excess, 1e-9, 1, xtol=1e-6))
        if compute_log_excess(1e-9) > 0
        else 0.0
    )


def _sample_half_mask(client_indices: Indices, generator: np.random.Generator) -> Mask:
    """Return [point] a mask of a random half of each client's points."""
    order = np.lexsort((generator.random(len(client_indices)), client_indices))
    mask = np.zeros(len(client_indices), bool)
    mask[order[::2]] = True
    return mask


def _assign_leaves(
    points: Doubles, client_indices: Indices, is_held_out: Mask, generator: np.random.Generator
) -> Indices:
    """Return [held-out point] its leaf in a tree that is fitted to the other points.

    Reducing the squared error of the clients' one-hot vectors is equivalent to increasing χ². A
    random projection of those vectors makes the cost independent of the number of clients.
    """
    from sklearn.tree import DecisionTreeRegressor

    sizes = np.bincount(client_indices[is_held_out])
    rows = generator.permutation(np.flatnonzero(~is_held_out))[:_MAX_TREE_POINTS]
    features = _build_tree_features(points, client_indices, rows)
    shape = len(sizes), min(len(sizes), _MAX_TREE_OUTPUTS)
    targets = np.linalg.qr(generator.normal(size=shape))[0] / np.sqrt(sizes / sizes.sum())[:, None]
    leaf_count = max(4, int(min(np.sqrt(sizes.sum()), np.median(sizes))))
    tree = DecisionTreeRegressor(
        max_leaf_nodes=leaf_count,
        max_depth=16,
        min_samples_leaf=int(np.clip(len(rows) // (4 * leaf_count), 2, 20)),
        random_state=0,
    ).fit(features[rows], targets[client_indices[rows]])
    return np.unique(tree.apply(features[is_held_out]), return_inverse=True)[1]


def _build_tree_features(points: Doubles, client_indices: Indices, rows: Indices) -> Doubles:
    """Return the columns and oblique projections in which the clients' means differ most."""
    points = np.clip(points, -1e6, 1e6)
    sample = np.clip(points[rows], -3, 3)
    sample -= sample.mean(axis=0)
    sums = np.zeros((client_indices.max() + 1, points.shape[1]))
    np.add.at(sums, client_indices[rows], sample)
    means = (
        sums
        / np.sqrt(np.maximum(np.bincount(client_indices[rows], minlength=len(sums)), 1))[:, None]
    )
    columns = np.argsort(-(means**2).sum(axis=0) / (sample.var(axis=0) + 1e-12))[:_MAX_TREE_COLUMNS]
    eigenvalues, eigenvectors = np.linalg.eigh(sample.T @ sample / len(rows))
    whitening = eigenvectors / np.sqrt(np.abs(eigenvalues) + 1e-6)
    directions = np.linalg.svd(means @ whitening, full_matrices=False)[2]
    oblique = whitening @ directions[: min(_MAX_DIRECTIONS, len(sums) - 1, len(columns) - 1)].T
    return np.column_stack([points[:, columns], points @ oblique])


def _count_leaf_points(client_indices: Indices, leaf_indices: Indices) -> Doubles:
    """Return [client, leaf] the number of points."""
    shape = client_indices.max() + 1, leaf_indices.max() + 1
    flat = np.bincount(client_indices * shape[1] + leaf_indices, minlength=shape[0] * shape[1])
    return flat.reshape(shape).astype(np.float64)


def _compute_chi_squared(counts: Doubles) -> Doubles:
    """Return [client] χ² from pairs of points in one leaf. Its mean is 0 for identical clients."""
    sizes, pooled = counts.sum(axis=1), counts.sum(axis=0)
    pairs = (counts * (counts - 1)) @ (1 / np.maximum(pooled - 1, 1))
    values: Doubles = (pooled.sum() - 1) * pairs / (sizes * (sizes - 1))
    centered: Doubles = values - pooled[pooled > 1].sum() / pooled.sum()
    return centered


def _compute_plug_in_variances(counts: Doubles) -> Doubles:
    """Return [client] the delta-method variance of χ², due to its own and the others' points."""
    sizes, pooled = counts.sum(axis=1, keepdims=True), counts.sum(axis=0)
    ratios = counts / sizes / (pooled / pooled.sum())
    pooled_influence = ratios**2 / pooled.sum()
    variances = np.zeros(len(counts))
    for point_counts, influence in (
        (counts, 2 * ratios / sizes - pooled_influence),
        (pooled - counts, pooled_influence),
    ):
        mean = np.average(influence, axis=1, weights=point_counts, keepdims=True)
        variances += (point_counts * (influence - mean) ** 2).sum(axis=1)
    return variances


def _compute_p_value(observed: Doubles, permuted: Doubles, sizes: Doubles) -> float:
    """Return the p-value of a permutation test for many small differences or one outlying client."""
    draws = np.vstack([observed, permuted])
    scores = np.array([draws @ sizes, (draws / (draws.std(axis=0) + 1e-12)).max(axis=1)])
    scores = (scores - scores.mean(axis=1)[:, None]) / (scores.std(axis=1)[:, None] + 1e-9)
    max_scores = scores.max(axis=0)
    return float((max_scores >= max_scores[0] - 1e-6).mean())


def _estimate_delta(
    observed: Doubles, variances: Doubles, sizes: Doubles, generator: np.random.Generator
) -> tuple[float, float, float]:
    """Return Δ and its bootstrap interval over clients, after shrinking the noise out of χ²."""
    # Weights from each client's own variance would favor clients whose estimate of χ² is low.
    smoothed_variances = (variances * sizes).mean() / sizes
    between_variance = float(observed.var())
    for _ in range(20):
        weights = 1 / (between_variance + smoothed_variances)
        center = np.average(observed, weights=weights)
        between_variance = max(
            0, np.average((observed - center) ** 2 - variances, weights=weights**2)
        )
    shrinkage = np.sqrt(between_variance / (between_variance + variances))
    shrunk = center + shrinkage * (observed - center)
    value = compute_orlicz_delta(shrunk)
    # The variance is doubled, because the pooled error is common to all clients.
    standard_error = np.sqrt(2 / weights.sum())
    draws = [
        compute_orlicz_delta(
            generator.choice(shrunk, len(shrunk)) + generator.normal(0, standard_error)
        )
        for _ in range(200)
    ]
    low, high = np.quantile(draws, [0.025, 0.975])
    return value, min(low, value), max(high, value)
