"""Sections 4 and 5.1 of Bermudez et al., against a numerical optimizer and the package `dit`."""

import dit
import numpy as np
import pytest
from dit.other import lautum_information
from scipy.optimize import minimize
from scipy.special import softmax

from fedgap import InputError, theory


@pytest.mark.parametrize("parameter", [0.3, 2.0, -0.5, -3.0])
@pytest.mark.parametrize("seed", range(4))
def test_gibbs_measure_optimizes_objective(seed, parameter):
    generator = np.random.default_rng(seed)
    risks, reference = generator.random(5), generator.random(5) + 0.1  # of any mass

    def compute_cost(logits):
        distribution = softmax(logits)
        return np.sign(parameter) * (
            distribution @ risks + parameter * distribution @ np.log(distribution / reference)
        )

    best = minimize(compute_cost, np.zeros(5), method="BFGS", options={"gtol": 1e-10})
    distribution = theory.gibbs(risks, reference, parameter)
    assert distribution == pytest.approx(softmax(best.x), abs=1e-5)
    value = np.sign(parameter) * best.fun
    assert theory.optimum(risks, reference, parameter) == pytest.approx(value, abs=1e-9)
    assert theory.objective(distribution, risks, reference, parameter) == pytest.approx(
        value, abs=1e-9
    )


@pytest.mark.parametrize("parameter", [0.01, 1.0, -2.0])
def test_relative_entropy_gaps_equal_risk_gaps(parameter):
    generator = np.random.default_rng(0)
    first, second = generator.dirichlet(np.ones(6), (2, 50))
    first[:, 0], first[:, 1] = 0, first[:, :2].sum(axis=1)
    risks, reference = generator.random((50, 6)), generator.random(6)
    gap = ((first - second) * risks).sum(axis=1)
    assert theory.risk_gap(first, second, risks) == pytest.approx(gap)
    assert theory.gap_between(first, second, risks, reference, parameter) == pytest.approx(gap)
    gibbs = theory.gibbs(risks, reference, parameter)
    to_gibbs = ((first - gibbs) * risks).sum(axis=1)
    assert theory.gap_to_gibbs(first, risks, reference, parameter) == pytest.approx(to_gibbs)


def test_low_temperature_does_not_overflow():
    assert theory.gibbs([1000, 1001], [1, 1], 1e-6) == pytest.approx([1, 0])
    assert theory.optimum([1000, 1001], [1, 1], -1e-6) == pytest.approx(1001)


@pytest.mark.parametrize("seed", range(5))
def test_information_agrees_with_dit(seed):
    table = np.random.default_rng(seed).dirichlet(np.ones(12)).reshape(3, 4)
    distribution = dit.Distribution([f"{x}{y}" for x, y in np.ndindex(3, 4)], table.ravel())
    bits = dit.shannon.mutual_information(distribution, [0], [1]), lautum_information(distribution)
    nats = theory.mutual_information(table), theory.lautum_information(table)
    assert np.array(nats) / np.log(2) == pytest.approx(bits, abs=1e-10)


def test_absolute_continuity_is_checked():
    assert theory.lautum_information([[0.5, 0], [0.25, 0.25]]) == np.inf
    assert theory.relative_entropy([0.5, 0.5], [1, 0]) == np.inf
    with pytest.raises(theory.NotApplicable, match="first measure is not absolutely continuous"):
        theory.gap_between([0.5, 0.5], [1, 0], [0, 1], [1, 0], 1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.gibbs([0, 1], [1, 1], 0), "not 0"),
        (lambda: theory.gibbs([0, 1], [1, 1, 1], 1), "same outcomes"),
        (lambda: theory.gibbs([0, np.nan], [1, 1], 1), "risks"),
        (lambda: theory.relative_entropy([0.5, 0.6], [1, 1]), "distribution"),
        (lambda: theory.mutual_information([0.5, 0.5]), "two axes"),
        (lambda: theory.Joint.from_tables([1], [[0.5, 0.5]], [[0, 1, 2]]), "should be"),
    ],
)
def test_invalid_tables_raise_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
