"""Sections 4 and 5.1 of [B] on plain probability tables.

The last axis indexes the outcomes, and the others broadcast. With risks over models and λ, a
function is the data-dependent statement; with risks over datasets and α, the model-dependent one.

The functions share these arguments: `distribution`, `first` and `second` are probabilities; `risks`
is L; `reference` is Q, which need not be normalized; and `parameter` is λ or α, of either sign.
They raise `InputError` for an invalid table, tables with different outcome counts or a `parameter`
of 0, and `NotApplicable` if a required absolute continuity fails.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from fedgap.analyzer.theory import measures
from fedgap.protocol.arrays import Doubles
from fedgap.protocol.config.distributions import (
    validate_distribution,
    validate_numbers,
    validate_weights,
)
from fedgap.protocol.errors import InputError
from fedgap.protocol.logspace import to_log_space

_VALIDATORS = {"risks": validate_numbers, "reference": validate_weights}


def relative_entropy(distribution: ArrayLike, reference: ArrayLike) -> Doubles:
    """Return D(P ‖ Q) in nats, which is infinite unless P ≪ Q.

    >>> round(float(relative_entropy([1, 0], [0.5, 0.5])), 4)
    0.6931
    """
    return measures.compute_divergence(
        *_parse_tables(distribution=distribution, reference=reference)
    )


def cumulant(risks: ArrayLike, reference: ArrayLike, t: float) -> Doubles:
    """Return K(t) = log ∫ exp(t L) dQ, of (64) and (73)."""
    risk_table, log_reference = _parse_tables(risks=risks, reference=reference)
    return measures.compute_cumulant(risk_table, log_reference, t)


def gibbs(risks: ArrayLike, reference: ArrayLike, parameter: float) -> Doubles:
    """Return the Gibbs measure (66) or (75).

    It minimizes `objective` if `parameter` is positive, and maximizes it otherwise.
    """
    risk_table, log_reference = _parse_tables(risks=risks, reference=reference)
    return np.exp(
        measures.compute_log_gibbs(risk_table, log_reference, validate_gibbs_parameter(parameter))
    )


def objective(
    distribution: ArrayLike, risks: ArrayLike, reference: ArrayLike, parameter: float
) -> Doubles:
    """Return R(P) + parameter · D(P ‖ Q), of (67), (68), (76) and (77)."""
    log_distribution, risk_table, log_reference = _parse_tables(
        distribution=distribution, risks=risks, reference=reference
    )
    measures.require_continuous(
        log_distribution, log_reference, "The distribution", "the reference"
    )
    penalty = validate_gibbs_parameter(parameter) * measures.compute_divergence(
        log_distribution, log_reference
    )
    return measures.compute_expectation(log_distribution, risk_table) + penalty


def optimum(risks: ArrayLike, reference: ArrayLike, parameter: float) -> Doubles:
    """Return -parameter · K(-1 / parameter), the optimum of `objective`: Lemmas 7 and 9."""
    return -validate_gibbs_parameter(parameter) * cumulant(risks, reference, -1 / parameter)


def risk_gap(first: ArrayLike, second: ArrayLike, risks: ArrayLike) -> Doubles:
    """Return R(P_1) - R(P_2), the gaps (82) and (83)."""
    log_first, log_second, risk_table = _parse_tables(first=first, second=second, risks=risks)
    return measures.compute_expectation(log_first, risk_table) - measures.compute_expectation(
        log_second, risk_table
    )


def gap_to_gibbs(
    distribution: ArrayLike, risks: ArrayLike, reference: ArrayLike, parameter: float
) -> Doubles:
    """Return R(P) - R(Gibbs) in relative entropies: Lemmas 10 and 11, a case of `gap_between`."""
    log_distribution, risk_table, log_reference = _parse_tables(
        distribution=distribution, risks=risks, reference=reference
    )
    log_gibbs = measures.compute_log_gibbs(
        risk_table, log_reference, validate_gibbs_parameter(parameter)
    )
    return measures.compute_gap_between(
        log_distribution, log_gibbs, risk_table, log_reference, parameter
    )


def gap_between(
    first: ArrayLike, second: ArrayLike, risks: ArrayLike, reference: ArrayLike, parameter: float
) -> Doubles:
    """Return R(P_1) - R(P_2) in relative entropies: Lemmas 12 and 13."""
    log_first, log_second, risk_table, log_reference = _parse_tables(
        first=first, second=second, risks=risks, reference=reference
    )
    return measures.compute_gap_between(
        log_first, log_second, risk_table, log_reference, validate_gibbs_parameter(parameter)
    )


def validate_gibbs_parameter(parameter: float) -> float:
    """Return `parameter`, λ or α. Raise `InputError` if it is 0 or not finite."""
    if not parameter or not math.isfinite(parameter):
        raise InputError(
            f"A Gibbs measure's parameter must be finite and not 0, but is {parameter}."
        )
    return parameter


def _parse_tables(**tables: ArrayLike) -> list[Doubles]:
    """Validate `tables`, and return the logarithm of all but `risks`."""
    arrays = {
        name: _VALIDATORS.get(name, validate_distribution)(table, name)
        for name, table in tables.items()
    }
    if len({table.shape[-1:] for table in arrays.values()}) > 1:
        shapes = ", ".join(f"{name} {table.shape}" for name, table in arrays.items())
        raise InputError(f"These tables do not have the same outcomes: {shapes}.")
    return [table if name == "risks" else to_log_space(table) for name, table in arrays.items()]
