"""Mutual information between a row's membership in the training set and the model's output on it.

The row's margin is modeled as Gaussian, with variance s² and with means that differ by Δ between in
and out. With n_in and n_out datasets and ν = n_in + n_out - 2, an unbiased estimate of (Δ / s)² is

    d² = (Δ² / s²) (ν - 2) / ν - 1 / n_in - 1 / n_out.
"""

import math
from functools import lru_cache

import numpy as np

from fedgap.analyzer.sections.memorization.folds import RowMoments
from fedgap.protocol.arrays import Array, Doubles, Mask

_DISTANCES = np.linspace(0, 12, 241)  # grid of d; membership is certain above it
_BIN_COUNT = 16


def estimate_debiased_information(
    margins: RowMoments, shuffled: RowMoments, train_fraction: float
) -> tuple[Doubles, Doubles]:
    """Return [subset, row] d² and membership bits, minus their bias under shuffled membership.

    With few datasets both are slightly biased, since bits are nonlinear in d² and margins are not
    Gaussian, and the bias accumulates over rows. With shuffled membership, d² is close to
    (1 / n_in + 1 / n_out) ((n - 1) r² - 1), for the correlation r of membership and margin. That
    term has mean 0 for any margins, so subtracting it leaves the bias with little noise.
    """
    inverse_counts, count = (1 / shuffled.counts).sum(axis=0), shuffled.counts.sum(axis=0)
    between = shuffled.mean_difference**2 / inverse_counts
    linear = inverse_counts * (
        (count - 1) * between / (between + shuffled.squared_deviations.sum(axis=0)) - 1
    )
    separations, null_separations = estimate_separation(margins), estimate_separation(shuffled)
    slope = train_fraction * (1 - train_fraction) / (2 * math.log(2))  # of bits in d², at 0
    biases = (
        null_separations - linear,
        compute_membership_bits(null_separations, train_fraction) - slope * linear,
    )
    separation_bias, bits_bias = (np.where(np.isfinite(bias), bias, 0) for bias in biases)
    return separations - separation_bias, compute_membership_bits(
        separations, train_fraction
    ) - bits_bias


def estimate_separation(margins: RowMoments) -> Doubles:
    """Return [subset, row] d². It is infinite where membership determines the margin."""
    degrees_of_freedom = margins.counts.sum(axis=0) - 2
    ratios = np.where(
        margins.mean_difference == 0, 0, margins.mean_difference**2 / margins.variance
    )
    squares = ratios * (degrees_of_freedom - 2) / degrees_of_freedom - (1 / margins.counts).sum(
        axis=0
    )
    squares[(margins.mean_difference == 0) & (margins.variance == 0)] = 0
    return np.where(degrees_of_freedom > 4, squares, np.nan)


def compute_membership_bits(separations: Doubles, train_fraction: float) -> Doubles:
    """Return I(S; X) in bits, for S ~ Bernoulli(`train_fraction`) and X ~ N(S d, 1).

    It is extended to an odd function of d², so that noise cancels in a sum over rows.
    """
    bits = np.interp(
        np.abs(separations), _DISTANCES**2, _tabulate_information(train_fraction)
    ) / math.log(2)
    return np.asarray(np.sign(separations) * bits)


@lru_cache(64)
def _tabulate_information(train_fraction: float) -> Doubles:
    """Return I(S; X) in nats at each of `_DISTANCES`, by Gauss-Hermite quadrature."""
    points, weights = np.polynomial.hermite_e.hermegauss(48)
    # Log-likelihood ratio of the other component to the one that generated the point.
    log_ratios = _DISTANCES[:, None] * points - _DISTANCES[:, None] ** 2 / 2
    information = sum(
        -prior * np.logaddexp(math.log(prior), math.log1p(-prior) + log_ratios) @ weights
        for prior in (train_fraction, 1 - train_fraction)
    )
    return np.asarray(information / weights.sum())


def compute_gap_bound(losses: Array, trained: Mask) -> Doubles:
    """Return [row] the bound σ √(I / c) / (p (1 - p)) on |g_i|. docs/why.md has the proof.

    I is the mutual information of membership and the loss in 16 bins, and σ is the standard
    deviation of the bin means. The within-bin part of g_i is added, so the bound holds on the
    sample for any binning.
    """
    losses, (dataset_count, row_count) = losses.astype(np.float32, copy=False), losses.shape
    low, span = losses.min(axis=0), np.ptp(losses, axis=0)
    bins = np.minimum((losses - low) * (_BIN_COUNT / np.where(span > 0, span, 1)), _BIN_COUNT - 1)
    flat_indices = (
        (np.arange(row_count) * 2 + trained) * _BIN_COUNT + bins.astype(np.int64)
    ).ravel()
    joint, sums = (
        np.bincount(flat_indices, weights, row_count * 2 * _BIN_COUNT).reshape(
            row_count, 2, _BIN_COUNT
        )
        / dataset_count
        for weights in (None, losses.ravel())
    )
    membership_marginal, bin_marginal = (
        joint.sum(axis=2, keepdims=True),
        joint.sum(axis=1, keepdims=True),
    )
    information = np.nansum(
        joint * np.log(joint / membership_marginal / bin_marginal), axis=(1, 2)
    ).clip(0)
    bin_means = np.nan_to_num(sums.sum(axis=1, keepdims=True) / bin_marginal)
    variance = (bin_marginal * (bin_means - sums.sum(axis=(1, 2), keepdims=True)) ** 2).sum(
        axis=(1, 2)
    )
    within = np.diff(((sums - joint * bin_means) / membership_marginal).sum(axis=2))[:, 0]
    p = membership_marginal[:, 1, 0]
    c = np.where(np.isclose(p, 0.5), 2, np.log((1 - p) / p) / (1 - 2 * p))
    return np.asarray(np.sqrt(variance * information / c) / (p * (1 - p)) + np.abs(within))
