"""Expectations and information measures on log-probabilities, reduced over the last axis."""

import numpy as np

from fedgap.protocol.arrays import Doubles
from fedgap.protocol.errors import InputError
from fedgap.protocol.logspace import compute_logsumexp


class NotApplicable(InputError):
    """A condition of a result, such as absolute continuity, does not hold."""


def require_continuous(log_p: Doubles, log_q: Doubles, p_name: str, q_name: str) -> None:
    """Raise `NotApplicable` unless P ≪ Q. The message calls them `p_name` and `q_name`."""
    if np.isneginf(log_q).any() and (np.isneginf(log_q) & ~np.isneginf(log_p)).any():
        raise NotApplicable(
            f"{p_name} is not absolutely continuous with respect to {q_name}: it gives mass to an outcome "
            "to which the latter gives none."
        )


def compute_expectation(log_distribution: Doubles, values: Doubles) -> Doubles:
    """Return Σ P · values, ignoring outcomes of probability 0 and keeping other infinite values."""
    with np.errstate(invalid="ignore"):
        total = np.einsum("...i,...i->...", np.exp(log_distribution), values)
        if np.isnan(total).any():
            terms = np.where(np.isinf(values), values, np.exp(log_distribution) * values)
            total = np.where(np.isneginf(log_distribution), 0, terms).sum(axis=-1)
    return np.asarray(total)


def compute_log_ratio(log_p: Doubles, log_q: Doubles) -> Doubles:
    """Return log dP/dQ. It is NaN where neither has mass, which `compute_expectation` ignores."""
    with np.errstate(invalid="ignore"):
        return log_p - log_q


def compute_divergence(log_p: Doubles, log_q: Doubles) -> Doubles:
    """Return D(P ‖ Q), which is infinite unless P ≪ Q. Q need not be normalized."""
    return compute_expectation(log_p, compute_log_ratio(log_p, log_q))


def compute_cumulant(risks: Doubles, log_reference: Doubles, t: float | Doubles) -> Doubles:
    """Return K(t) = log ∫ exp(t L) dQ, of (64) and (73)."""
    return compute_logsumexp(t * risks + log_reference)


def compute_log_gibbs(
    risks: Doubles, log_reference: Doubles, parameter: float | Doubles
) -> Doubles:
    """Return the log Gibbs measure of Definitions 13 and 14, for a `parameter` of either sign."""
    t = -1 / parameter
    return t * risks + log_reference - compute_cumulant(risks, log_reference, t)[..., None]


def compute_gap_between(
    log_first: Doubles,
    log_second: Doubles,
    risks: Doubles,
    log_reference: Doubles,
    parameter: float,
) -> Doubles:
    """Return R(P_1) - R(P_2) in relative entropies: Lemmas 12 and 13."""
    require_continuous(log_first, log_reference, "The first measure", "the reference")
    require_continuous(log_second, log_reference, "The second measure", "the reference")
    log_gibbs = compute_log_gibbs(risks, log_reference, parameter)
    return parameter * (
        compute_divergence(log_first, log_gibbs)
        - compute_divergence(log_second, log_gibbs)
        + compute_divergence(log_second, log_reference)
        - compute_divergence(log_first, log_reference)
    )
