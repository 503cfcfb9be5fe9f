"""χ² and Δ against their closed forms."""

import itertools

import numpy as np
import pytest
from scipy.stats import binom

from fedgap.analyzer.dimension.heterogeneity import (
    SIGNIFICANCE_LEVEL,
    compute_orlicz_delta,
    estimate_heterogeneity,
)


def estimate_shifted_cubes(shifts, sizes, seed, noise_column_count=0):
    generator = np.random.default_rng(seed)
    clients = np.repeat(np.arange(len(shifts)), sizes)
    shifts = np.pad(shifts, [(0, 0), (0, noise_column_count)])
    points = shifts[clients] + generator.random((len(clients), shifts.shape[1]))
    return estimate_heterogeneity(points, clients, len(shifts), generator)


def count_covered(estimates, expected_values):
    return sum(
        estimate.low <= expected <= estimate.high
        for estimate, expected in zip(estimates, expected_values, strict=True)
    )


@pytest.mark.parametrize(
    ("size", "shift", "copies", "points", "noise_column_count"),
    [(1, 0.3, 1, 4000, 0), (1, 0.3, 50, 200, 0), (2, 0.2, 3, 1000, 10), (3, 0.1, 2, 2000, 0)],
)
def test_states_on_the_corners_of_a_cube(size, shift, copies, points, noise_column_count):
    corners = np.array(list(itertools.product([0, shift], repeat=size)) * copies)
    result = estimate_shifted_cubes(corners, points, 0, noise_column_count)
    expected = (1 + shift) ** size - 1
    assert count_covered(result.chi_squared, [expected] * len(corners)) >= binom.ppf(
        0.005, len(corners), 0.95
    )
    assert result.delta.low <= expected / np.log(2) <= result.delta.high
    assert result.delta.high - result.delta.low < expected / np.log(2)
    assert result.p_value <= SIGNIFICANCE_LEVEL


def test_states_spread_over_a_segment():
    shift, states = 0.3, (np.arange(30) + 0.5) / 30
    result = estimate_shifted_cubes(shift * states[:, None], 2000, 0)
    expected_values = -shift - shift * np.log(states * (1 - states))
    assert count_covered(result.chi_squared, expected_values) >= binom.ppf(0.005, 30, 0.95)
    assert result.delta.low <= 1.8988676 * shift <= result.delta.high


def test_pooled_distribution_weights_clients_by_size():
    result = estimate_shifted_cubes(np.array([[0], [5]]), [900, 100], 0)
    assert count_covered(result.chi_squared, [1 / 9, 9]) == 2
    assert result.chi_squared[1].low > 8
    assert result.delta.value == 1


def test_single_outlying_client_is_detected():
    shifts = np.zeros((40, 1))
    shifts[7] = 0.4
    result = estimate_shifted_cubes(shifts, 100, 0)
    assert result.p_value <= SIGNIFICANCE_LEVEL
    assert np.argmax([estimate.value for estimate in result.chi_squared]) == 7


def test_identical_clients_have_uniform_p_values():
    sizes = [6, 20, 40, 80, 150]
    p_values = np.array(
        [estimate_shifted_cubes(np.zeros((5, 2)), sizes, seed).p_value for seed in range(30)]
    )
    assert (p_values <= SIGNIFICANCE_LEVEL).sum() <= binom.ppf(0.995, 30, SIGNIFICANCE_LEVEL)
    assert abs(p_values.mean() - 0.5) < 3 / np.sqrt(12 * 30)


def test_orlicz_delta_matches_closed_forms():
    states = (np.arange(100_000) + 0.5) / 100_000
    chi_squared = -0.1 - 0.1 * np.log(states * (1 - states))
    assert compute_orlicz_delta(chi_squared) == pytest.approx(0.18988676, rel=2e-3)
    assert compute_orlicz_delta(np.full(3, 0.2)) == pytest.approx(0.2 / np.log(2), abs=1e-5)
    assert compute_orlicz_delta(np.zeros(3)) == 0
    assert compute_orlicz_delta(np.array([0, 2 * np.log(2)])) == 1
