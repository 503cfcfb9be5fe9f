"""The closed forms of the generalization error: sections 5.2 to 7 of [B].

The data-dependent results condition on z_0 and have models as outcomes. The model-dependent ones
condition on θ_k and have the client's datasets as outcomes. They are otherwise identical, so one
class implements both. Each docstring cites the data-dependent statement first.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedgap.analyzer.theory import measures, thresholds
from fedgap.analyzer.theory.dependence import Dependence
from fedgap.analyzer.theory.measures import (
    compute_divergence,
    compute_expectation,
    require_continuous,
)
from fedgap.protocol.arrays import Doubles

_CONDITIONAL, _MARGINAL, _REFERENCE = "a conditional distribution", "the marginal", "the reference"


class Triangle(NamedTuple):
    """The squared sides of Figures 3 and 4: scaled_gap + own = to_marginal + marginal_to_gibbs."""

    scaled_gap: float
    own: float
    to_marginal: float
    marginal_to_gibbs: float
    hypotenuse: float


@dataclass(frozen=True)
class Family(Dependence):
    """The data-dependent or model-dependent terms, each computed from its own definition.

    A theorem whose absolute-continuity condition fails raises `NotApplicable`.
    """

    risks: Doubles  # [condition, outcome] L_k
    log_reference: Doubles  # [outcome] Q
    parameter: float  # λ or α

    @cached_property
    def log_gibbs(self) -> Doubles:
        """[condition, outcome] Definitions 13 and 14."""
        return measures.compute_log_gibbs(self.risks, self.log_reference, self.parameter)

    @cached_property
    def gap(self) -> float:
        """G as the mean of a gap: Lemmas 14 and 15."""
        test_risks = compute_expectation(self.log_marginal, self.risks)
        return self.compute_mean(
            test_risks - compute_expectation(self.log_conditionals, self.risks)
        )

    @cached_property
    def j(self) -> float:
        """J of (92) and (99)."""
        ratios = self._compute_log_ratios()
        return self.compute_mean(
            compute_expectation(self.log_marginal, ratios)
            - compute_expectation(self.log_conditionals, ratios)
        )

    @cached_property
    def divergence_to_own_gibbs(self) -> float:
        """The mean divergence from a conditional to the Gibbs measure of the same condition."""
        return self.compute_mean(compute_divergence(self.log_conditionals, self.log_gibbs))

    @cached_property
    def divergence_to_other_gibbs(self) -> float:
        """The mean divergence from a conditional to the Gibbs measure of an independent condition.

        A divergence is linear in log Q, so log Q is averaged first.
        """
        mean_log_gibbs = compute_expectation(self.log_weights, self.log_gibbs.T)
        return self.compute_mean(compute_divergence(self.log_conditionals, mean_log_gibbs))

    @cached_property
    def marginal_to_gibbs(self) -> float:
        """The mean divergence from the marginal to the Gibbs measure of a condition."""
        return self.compute_mean(compute_divergence(self.log_marginal, self.log_gibbs))

    def gap_in_divergences(self) -> float:
        """Return G by Lemmas 16 and 17."""
        self._require_dominated()
        return self.compute_mean(
            measures.compute_gap_between(
                self.log_marginal,
                self.log_conditionals,
                self.risks,
                self.log_reference,
                self.parameter,
            )
        )

    def j_bounds(self, threshold: float | None = None) -> thresholds.Bounds:
        """Return the bounds on J of Theorems 18 and 22.

        Args:
            threshold: γ > 0. By default, each bound uses the γ that makes it tightest.
        """
        is_possible = ~np.isneginf(self.log_marginal)
        log_weights = self.log_weights[:, None]
        product, joint = (
            np.exp(log_weights + log_distribution)
            for log_distribution in (self.log_marginal, self.log_conditionals)
        )
        ratios, product, joint = (
            table.T[is_possible].reshape(-1)
            for table in (self._compute_log_ratios(), product, joint)
        )
        return thresholds.compute_j_bounds(ratios, product, joint, threshold)

    def first_form(self) -> float:
        """Return G = parameter · (I + L + J): Theorems 19 and 23."""
        require_continuous(self.log_reference, self.log_marginal, "The reference", _MARGINAL)
        return self.parameter * (self.j + self.mutual_information + self.lautum_information)

    def second_form(self) -> float:
        """Return G = parameter · (other - own): Theorems 20 and 24."""
        self._require_dominated()
        return self.parameter * (self.divergence_to_other_gibbs - self.divergence_to_own_gibbs)

    def triangle(self) -> Triangle:
        """Return the terms of the Pythagorean identities: Theorems 21 and 25."""
        self._require_dominated()
        return Triangle(
            self.gap / self.parameter,
            self.divergence_to_own_gibbs,
            self.mutual_information,
            self.marginal_to_gibbs,
            self.divergence_to_other_gibbs,
        )

    def _require_dominated(self) -> None:
        """Require marginal ≪ reference, which implies the same of every conditional."""
        require_continuous(self.log_marginal, self.log_reference, "The marginal", _REFERENCE)

    def _compute_log_ratios(self) -> Doubles:
        """Return [condition, outcome] log-likelihood ratios, finite on the marginal's support."""
        self._require_dominated()
        require_continuous(self.log_marginal, self.log_conditionals, "The marginal", _CONDITIONAL)
        return measures.compute_log_ratio(self.log_conditionals, self.log_gibbs)
