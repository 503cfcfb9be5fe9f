"""Mutual and lautum information between a condition and an outcome."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from fedgap.analyzer.theory.measures import compute_divergence, compute_expectation
from fedgap.protocol.arrays import Doubles
from fedgap.protocol.config.distributions import validate_distribution, validate_numbers
from fedgap.protocol.errors import InputError
from fedgap.protocol.logspace import compute_logsumexp, normalize_log_weights, to_log_space


@dataclass(frozen=True)
class Dependence:
    """A distribution of conditions with full support, and of the outcomes given each condition."""

    log_weights: Doubles  # [condition]
    log_conditionals: Doubles  # [condition, outcome]

    @classmethod
    def from_log_joint(cls, log_joint: Doubles) -> Self:
        """Build from log P(condition, outcome), dropping the conditions of probability 0."""
        log_weights = compute_logsumexp(log_joint)
        is_possible = ~np.isneginf(log_weights)
        return cls(log_weights[is_possible], normalize_log_weights(log_joint[is_possible]))

    @cached_property
    def log_marginal(self) -> Doubles:
        """[outcome] (55), or P_{Z_k} where the outcomes are datasets."""
        return compute_logsumexp(self.log_weights[:, None] + self.log_conditionals, axis=0)

    @cached_property
    def mutual_information(self) -> float:
        """I, the mean divergence of a conditional distribution from the marginal."""
        return self.compute_mean(compute_divergence(self.log_conditionals, self.log_marginal))

    @cached_property
    def lautum_information(self) -> float:
        """L, the mean divergence of the marginal from a conditional. It may be infinite."""
        return self.compute_mean(compute_divergence(self.log_marginal, self.log_conditionals))

    def compute_mean(self, values: Doubles) -> float:
        """Return the expectation of `values` [condition]."""
        return float(compute_expectation(self.log_weights, values))


def mutual_information(joint: ArrayLike) -> float:
    """Return I(X; Y) in nats, from the table `joint` of P(x, y).

    Raises:
        InputError: If `joint` is not a distribution with two axes.
    """
    return _parse_joint(joint).mutual_information


def lautum_information(joint: ArrayLike) -> float:
    """Return L(X; Y) = D(P_X P_Y ‖ P_XY) in nats (Palomar and Verdú, 2008).

    Args:
        joint: The table of P(x, y).

    Raises:
        InputError: If `joint` is not a distribution with two axes.
    """
    return _parse_joint(joint).lautum_information


def _parse_joint(joint: ArrayLike) -> Dependence:
    table = validate_numbers(joint, "joint")
    if table.ndim != 2:
        raise InputError(f"joint: expected a table with two axes, received {table.ndim}.")
    return Dependence.from_log_joint(
        to_log_space(validate_distribution(table.reshape(-1), "joint")).reshape(table.shape)
    )
