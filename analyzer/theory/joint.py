"""A finite joint distribution of (dataset, model), with its risk table: section 3 of [B].

It is built by enumeration, from logs, or from a user's tables.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from fedgap.analyzer.theory.dependence import Dependence
from fedgap.analyzer.theory.family import Family
from fedgap.analyzer.theory.measures import compute_expectation
from fedgap.analyzer.theory.tables import validate_gibbs_parameter
from fedgap.protocol.arrays import Doubles, Indices
from fedgap.protocol.config.distributions import (
    validate_distribution,
    validate_numbers,
    validate_weights,
)
from fedgap.protocol.errors import InputError
from fedgap.protocol.logspace import compute_logsumexp, to_log_space


@dataclass(frozen=True)
class Joint(Dependence):
    """One client's meta-algorithm P(θ | z_0), with the datasets z_0 as conditions.

    >>> joint = Joint.from_tables([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], risks=[[0, 1], [1, 0]])
    >>> round(joint.gap, 6), round(joint.data_dependent(2.0).first_form(), 6)
    (0.4, 0.4)
    """

    risks: Doubles  # [local dataset, model] L_k
    local: Indices  # [dataset] the row of `risks` that is the client's part of it

    @classmethod
    def from_tables(
        cls,
        datasets: ArrayLike,
        meta_algorithm: ArrayLike,
        risks: ArrayLike,
        local: ArrayLike | None = None,
    ) -> Self:
        """Build the joint distribution from probability tables.

        Args:
            datasets: [dataset] P(z_0).
            meta_algorithm: [dataset, model] P(θ | z_0).
            risks: [local dataset, model] L_k(z_k, θ).
            local: [dataset] The row of `risks` that is the client's part z_k. By default, z_k =
                z_0.

        Raises:
            InputError: If a table is not a distribution, or the shapes are inconsistent.
        """
        probabilities, conditionals = (
            validate_distribution(datasets, "datasets"),
            validate_distribution(meta_algorithm, "meta_algorithm"),
        )
        risk_table = validate_numbers(risks, "risks")
        local_indices = np.arange(len(probabilities)) if local is None else np.asarray(local)
        if (
            probabilities.ndim != 1
            or risk_table.ndim != 2
            or conditionals.shape != (len(probabilities), risk_table.shape[1])
        ):
            raise InputError(
                "datasets, meta_algorithm and risks should be [dataset], [dataset, model] and "
                f"[local dataset, model], not {probabilities.shape}, "
                f" {conditionals.shape} and {risk_table.shape}."
            )
        if (
            local_indices.shape != probabilities.shape
            or not np.isin(local_indices, np.arange(len(risk_table))).all()
        ):
            raise InputError(
                f"local: expected {len(probabilities)} indices below {len(risk_table)}, the row count "
                f"of risks, but received {local_indices}."
            )
        is_possible = probabilities > 0
        return cls(
            to_log_space(probabilities[is_possible]),
            to_log_space(conditionals[is_possible]),
            risk_table,
            local_indices[is_possible].astype(np.int64),
        )

    @cached_property
    def log_local_joint(self) -> Doubles:
        """[local dataset, model] log P(z_k, θ), with the other clients' data marginalized out."""
        result = np.empty(self.risks.shape)
        for model, column in enumerate(self.log_conditionals.T):
            log_joint = self.log_weights + column
            maxima = np.full(len(result), np.finfo(np.float64).min)
            np.maximum.at(maxima, self.local, log_joint)
            sums = np.bincount(self.local, np.exp(log_joint - maxima[self.local]), len(result))
            result[:, model] = to_log_space(sums) + maxima
        return result

    @cached_property
    def log_local(self) -> Doubles:
        """[local dataset] log P_{Z_k} of (32)."""
        return compute_logsumexp(self.log_local_joint)

    @cached_property
    def train_risk(self) -> float:
        """The expected training risk: Definition 11, and Lemma 3."""
        return float(compute_expectation(self.log_local_joint, self.risks).sum())

    @cached_property
    def test_risk(self) -> float:
        """The expected risk on an independent dataset: Definition 11, and Lemma 4."""
        return float(
            compute_expectation(self.log_local, compute_expectation(self.log_marginal, self.risks))
        )

    @property
    def gap(self) -> float:
        """G_k, the generalization error: Definition 12."""
        return self.test_risk - self.train_risk

    def data_dependent(self, lambda_: float, reference: ArrayLike | None = None) -> Family:
        """Return the closed forms with Gibbs measures on the models.

        Args:
            lambda_: The temperature λ, of either sign.
            reference: [model] The weights of Q_Θ. The default is P_Θ.

        Raises:
            InputError: If `lambda_` is 0 or not finite, or `reference` is invalid.
        """
        log_reference = _parse_log_reference(reference, self.log_marginal)
        risks = self.risks.T.take(self.local, axis=1).T  # model-major layout: faster sums
        return Family(
            self.log_weights,
            self.log_conditionals,
            risks,
            log_reference,
            validate_gibbs_parameter(lambda_),
        )

    def model_dependent(self, alpha: float, reference: ArrayLike | None = None) -> Family:
        """Return the closed forms with Gibbs measures on the client's datasets.

        The conditionals are the posteriors (56), one for each model of positive probability.

        Args:
            alpha: The temperature α, of either sign.
            reference: [local dataset] The weights of Q_Z. The default is P_{Z_k}.

        Raises:
            InputError: If `alpha` is 0 or not finite, or `reference` is invalid.
        """
        posteriors = Dependence.from_log_joint(self.log_local_joint.T)
        risks = self.risks.T[~np.isneginf(self.log_marginal)]
        log_reference = _parse_log_reference(reference, self.log_local)
        return Family(
            posteriors.log_weights,
            posteriors.log_conditionals,
            risks,
            log_reference,
            validate_gibbs_parameter(alpha),
        )


def _parse_log_reference(reference: ArrayLike | None, log_marginal: Doubles) -> Doubles:
    if reference is None:
        return log_marginal
    reference_weights = validate_weights(reference, "reference")
    if reference_weights.shape != log_marginal.shape:
        raise InputError(
            f"reference: expected {len(log_marginal)} weights, received shape {reference_weights.shape}."
        )
    return to_log_space(reference_weights)
