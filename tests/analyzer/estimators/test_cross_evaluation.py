import numpy as np
import pytest

from fedgap.analyzer.estimators.cross_evaluation import RiskMatrices, estimate_cross_gap
from fedgap.analyzer.stats.statistic import Statistic


@pytest.mark.parametrize("group_size", [2, 4, 24])
@pytest.mark.parametrize("is_masked", [False, True])
def test_estimated_variance_matches_empirical_variance(group_size, is_masked):
    """Each "client" is an independent trial with dataset, model and interaction effects, and a gap of 1."""
    trial_count, dataset_count, generator = 3000, 48, np.random.default_rng(group_size)
    dataset_effects, model_effects, gap_noise = generator.normal(
        size=(3, trial_count, dataset_count // group_size, group_size)
    )
    risks = (
        10 * dataset_effects[..., None, :]
        + 10 * model_effects[..., None] * (not is_masked)
        - (1 + gap_noise[..., None]) * np.eye(group_size)
    )
    risks += 2 * generator.normal(size=risks.shape) * (1 - np.eye(group_size))
    pair_mask = generator.random(risks.shape) < 0.7 if is_masked else None
    dataset_indices = np.arange(dataset_count).reshape(-1, group_size)
    gap = estimate_cross_gap(
        [RiskMatrices(dataset_indices, risks, pair_mask)], np.ones(trial_count), None
    )
    values, estimated_variances = gap.value[:-1], (gap.influence_values[:-1] ** 2).sum(axis=1)
    assert abs(values.mean() - 1) < 4 * values.std() / np.sqrt(trial_count)
    assert estimated_variances.mean() / values.var() == pytest.approx(
        1, abs=4 * np.sqrt(2 / trial_count)
    )


def test_dependent_datasets_count_as_one_cluster():
    values = np.repeat(np.random.default_rng(0).normal(size=10), 7)
    moments = Statistic.from_mean(values, np.repeat(np.arange(10), 7)).compute_moments()
    independent = Statistic.from_mean(values[::7]).compute_moments()
    assert moments.degrees_of_freedom == pytest.approx(independent.degrees_of_freedom)
    assert moments.degrees_of_freedom < 9.01
    assert moments.variance**0.5 == pytest.approx(values[::7].std(ddof=1) / np.sqrt(10), rel=0.01)


def test_too_few_datasets_give_a_reason(analyze_study, make_small_study):
    gap = analyze_study(make_small_study({"replicates.datasets": 2}))["cells"][0]["mean"]["gap"]
    assert gap["value"] is None
    assert "replicates.datasets" in gap["reason"]
