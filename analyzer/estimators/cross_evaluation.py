"""The cross-evaluation estimator of the gap.

Let M[j, i] be the risk of dataset j's model on dataset i. The gap is the mean of M[j, i] - M[i, i]
over the pairs i ≠ j of an evaluation group, so each dataset's difficulty cancels.

Pairs that have a dataset in common are dependent, so the variance is that of a U-statistic. Let e_ij
be the centered, weighted term of the pair {i, j}, and s_i = Σ_j e_ij. The variance is
Σ_i s_i² - Σ_{i<j} e_ij²: the sum of the products of all overlapping pairs, each counted once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedgap.analyzer.stats.statistic import Statistic
from fedgap.protocol.arrays import Array, Doubles, Indices, Mask

_CHUNK_ENTRIES = 1 << 17  # Matrix entries processed at a time.


class RiskMatrices(NamedTuple):
    """The risk matrices of the evaluation groups of one size, averaged over runs."""

    dataset_indices: Indices  # [group, dataset]
    risks: Array  # [client, group, training dataset, evaluation dataset]
    pair_mask: Mask | None = None  # The same shape: the usable pairs. None if all are usable.


def estimate_in_sample_risk(
    matrices: Sequence[RiskMatrices], dataset_clusters: Array | None
) -> Statistic:
    """Return [client + 1] each model's risk on its own dataset, ending with the mean over clients."""
    values = np.empty((len(matrices[0].risks), sum(part.dataset_indices.size for part in matrices)))
    for part in matrices:
        values[:, part.dataset_indices] = np.diagonal(part.risks, axis1=-2, axis2=-1)
    return Statistic.from_mean(np.vstack([values, values.mean(axis=0)]), dataset_clusters)


def estimate_cross_gap(
    matrices: Sequence[RiskMatrices], factors: Doubles, dataset_clusters: Array | None
) -> Statistic:
    """Return [client + 1] the off-diagonal minus the diagonal risk, ending with the mean over clients.

    Args:
        matrices: One item for each group size.
        factors: [client] Multipliers that correct for overlapping training sets.
        dataset_clusters: [dataset] Labels of dependent datasets, or None if all are independent.
    """
    client_count, dataset_count = len(factors), sum(part.dataset_indices.size for part in matrices)
    chunk_size = max(_CHUNK_ENTRIES // sum(part.risks[0].size for part in matrices), 1)
    pooled = [
        _PairTerms(part.dataset_indices, *np.zeros((2, 1, *part.risks.shape[1:])))
        for part in matrices
    ]
    chunk_results = []
    for start in range(0, client_count, chunk_size):
        pairs = [
            _compute_pair_terms(part, slice(start, start + chunk_size), factors)
            for part in matrices
        ]
        chunk_results.append(_compute_u_statistic(pairs, dataset_count, dataset_clusters is None))
        for total, pair in zip(pooled, pairs, strict=True):
            total.weighted_gaps[0] += pair.weighted_gaps.sum(axis=0)
            total.weights[0] += np.broadcast_to(pair.weights, pair.weighted_gaps.shape).sum(axis=0)
    chunk_results.append(_compute_u_statistic(pooled, dataset_count, dataset_clusters is None))
    values, influence = (np.concatenate(arrays) for arrays in zip(*chunk_results, strict=True))
    group_count = sum(len(part.dataset_indices) for part in matrices)
    return Statistic(
        values,
        influence,
        dataset_count - group_count - 1 if dataset_count > 3 else 0,
        dataset_clusters,
    )


class _PairTerms(NamedTuple):
    dataset_indices: Indices
    weighted_gaps: Doubles  # [client, group, dataset, dataset] Each pair's gap times its weight.
    weights: Doubles  # The same shape, or with a client axis of length 1.


def _compute_pair_terms(part: RiskMatrices, clients: slice, factors: Doubles) -> _PairTerms:
    risks, group_size = part.risks[clients].astype(np.float64), part.dataset_indices.shape[1]
    weights = np.broadcast_to(
        (1 - np.eye(group_size)) / max(group_size - 1, 1), (1, *risks.shape[1:])
    )
    if part.pair_mask is not None:
        weights = weights * part.pair_mask[clients]
    gaps = risks - np.diagonal(risks, axis1=-2, axis2=-1)[..., None, :]
    return _PairTerms(
        part.dataset_indices, gaps * weights * factors[clients, None, None, None], weights
    )


def _compute_u_statistic(
    pairs: list[_PairTerms], dataset_count: int, are_independent: bool
) -> tuple[Doubles, Doubles]:
    """Return the weighted means [client] and their influence values [client, dataset]."""
    with np.errstate(
        invalid="ignore", divide="ignore"
    ):  # Without a usable pair, the result is NaN.
        total = np.sum([pair.weights.sum(axis=(1, 2, 3)) for pair in pairs], axis=0)
        value = np.sum([pair.weighted_gaps.sum(axis=(1, 2, 3)) for pair in pairs], axis=0) / total
        mean, scale = value[:, None, None, None], np.reshape(total, (-1, 1, 1, 1))
        errors = [
            (pair.dataset_indices, (pair.weighted_gaps - mean * pair.weights) / scale)
            for pair in pairs
        ]
        influence, pair_squares = _sum_overlapping_pairs(errors, dataset_count)
        if not are_independent:  # The clusters are entire groups, which count each pair twice.
            return value, influence / 2
        weights = [(pair.dataset_indices, pair.weights / scale) for pair in pairs]
        weight_influence, weight_squares = _sum_overlapping_pairs(weights, dataset_count)
        squares = (influence**2).sum(axis=1)
        # Bessel's correction: centering on the estimate multiplies the variance by 1 - Σ s_i² + Σ
        # e_ij², with s and e computed from the weights.
        bessel_factor = np.maximum(1 - (weight_influence**2).sum(axis=1) + weight_squares, 0.01)
        variance = np.maximum(squares - pair_squares, pair_squares) / bessel_factor
        return value, influence * np.sqrt(variance / np.where(squares > 0, squares, 1))[:, None]


def _sum_overlapping_pairs(
    terms: list[tuple[Indices, Doubles]], dataset_count: int
) -> tuple[Doubles, Doubles]:
    """Return s_i [client, dataset] and Σ_{i<j} e_ij² [client], from the ordered pairs' terms."""
    influence, pair_squares = (
        np.empty((len(terms[0][1]), dataset_count)),
        np.zeros(len(terms[0][1])),
    )
    for dataset_indices, values in terms:
        symmetric_terms = values + np.swapaxes(values, -1, -2)
        influence[:, dataset_indices] = symmetric_terms.sum(axis=-1)
        pair_squares += np.einsum("kgij,kgij->k", symmetric_terms, symmetric_terms) / 2
    return influence, pair_squares
