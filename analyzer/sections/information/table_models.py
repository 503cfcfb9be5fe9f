"""Information terms for table models, from the distributions that the clients logged.

Equal datasets are pooled into one finite joint distribution, on which each term is computed from
its definition. A jackknife removes the first-order bias, and the interval is widened by the size of
that correction.
"""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedgap.analyzer.io.logs import CellLog
from fedgap.analyzer.sections.information import influence
from fedgap.analyzer.sections.information.estimates import (
    FamilyEstimates,
    FiniteFamilyEstimates,
    InformationMeasures,
    InformationTerm,
    TriangleEstimates,
)
from fedgap.analyzer.stats.statistic import Statistic
from fedgap.analyzer.theory import Family, Joint, NotApplicable
from fedgap.analyzer.theory.measures import compute_cumulant, compute_divergence
from fedgap.analyzer.theory.references import GibbsReferences
from fedgap.protocol import keys
from fedgap.protocol.arrays import Array, Doubles, Indices, Keys
from fedgap.protocol.logspace import compute_logsumexp
from fedgap.protocol.logspace import to_log_space as logarithm

_MAX_SINGLETON_FRACTION = 0.2  # of observations whose dataset occurs only once
_MAX_MARGINAL_BIAS = 0.25  # nats; it reaches 1 when no two datasets share a model
_MIN_EFFECTIVE_DATASETS = 10  # effective sample size of a Gibbs measure on datasets

_SINGLE_RUN_REASON = (
    "most datasets were run only once, so their runs' own randomness is unknown: "
    "raise replicates.runs"
)
NO_REPEATS_REASON = (
    "too few of the client's datasets are known to repeat to tell P(θ | z_k) from P(θ | z_0)"
)
_FEW_DATASETS_REASON = "there are too few datasets for so many models: raise replicates.datasets"
_ZERO_PROBABILITY_REASON = (
    "a model that occurs has no logged probability on some dataset, so lautum information is "
    "infinite or needs more runs"
)
FEW_DRAWS_REASON = (
    "the Gibbs measure rests on too few of the logged draws: raise λ or α, or replicates.datasets"
)


def has_tables(log: CellLog) -> bool:
    """Return whether the clients logged their distributions, dataset types and risk tables."""
    return log.cell.study.model.kind == "table" and {"law", "type", "table"} <= log.reports.keys()


def compute_type_keys(log: CellLog) -> tuple[Keys, Keys]:
    """Return hashes of the dataset types: [client, dataset] of z_k, and [dataset] of z_0."""
    local_keys = keys.fold_in(0, *np.moveaxis(log.reports["type"][:, :, 0], -1, 0))
    return local_keys, keys.fold_in(0, *local_keys)


def estimate_families(
    log: CellLog, references: GibbsReferences, is_isolated: bool
) -> list[tuple[FamilyEstimates, FamilyEstimates]]:
    """Return [client] the data-dependent and model-dependent estimates.

    `is_isolated` is whether a client's distribution is a function of its own dataset.
    """
    local_keys, global_keys = compute_type_keys(log)
    losses = np.asarray(log.cell.study.model.options["losses"])
    results = []
    for client, distributions in enumerate(log.reports["law"]):
        risks = log.reports["table"][client, :, 0]
        local = _EmpiricalJoint(
            log,
            distributions,
            risks,
            local_keys[client],
            is_isolated,
            is_global=len(local_keys) == 1,
        )
        pooled = (
            local
            if is_isolated
            else _EmpiricalJoint(log, distributions, risks, global_keys, False, True)
        )
        on_models = references.build_data_dependent(pooled.joint, client)
        on_datasets = references.build_model_dependent(local.joint, client)
        results.append(
            (
                pooled.estimate_data_dependent(on_models, references.priors is None),
                local.estimate_model_dependent(
                    on_datasets, losses[client] if losses.ndim > 2 else losses
                ),
            )
        )
    return results


class _EmpiricalJoint:
    """The empirical distribution of (x, θ), over the models that occur.

    x is z_0 if `is_global`, and z_k otherwise. `is_exact` is whether x should determine the logged
    distribution.
    """

    def __init__(
        self,
        log: CellLog,
        distributions: Doubles,
        risks: Doubles,
        type_keys: Keys,
        is_exact: bool,
        is_global: bool,
    ) -> None:
        _, first_indices, self._type_indices = np.unique(
            type_keys, return_index=True, return_inverse=True
        )
        self._distributions, self._means, self._units = (
            distributions,
            distributions.mean(axis=1),
            log.dataset_clusters,
        )
        self._is_exact = is_exact and np.allclose(
            distributions, distributions[first_indices[self._type_indices], :1], rtol=1e-9, atol=0
        )
        self._is_global = is_global
        counts = np.bincount(self._type_indices)
        self._weights = counts / len(type_keys)
        conditionals = logarithm(_sum_by_type(self._means, self._type_indices) / counts[:, None])
        self.joint = Joint(
            np.log(self._weights), conditionals, risks[first_indices], np.arange(len(first_indices))
        )
        self._is_observed = ~np.isneginf(self.joint.log_marginal)
        self._marginal = np.exp(self.joint.log_marginal[self._is_observed])

    def estimate_data_dependent(self, family: Family, on_marginal: bool) -> FamilyEstimates:
        """Estimate `family`. `on_marginal` is whether its reference is the empirical marginal."""
        log_ratios = family.log_gibbs[:, self._is_observed] - family.log_marginal[self._is_observed]
        influence_table = influence.compute_gibbs_influence(
            log_ratios, self._weights, self._marginal, on_marginal
        )
        return self._estimate_family(family, influence_table, True)

    def estimate_model_dependent(self, family: Family, losses: Doubles) -> FamilyEstimates:
        """Estimate `family`, unless an unlogged dataset could dominate its Gibbs measure.

        Such a dataset's risk lies within the range of `losses` [point, model], which bounds its
        weight relative to the logged datasets.
        """
        log_ratios = family.log_gibbs - family.log_marginal
        influence_table = influence.compute_gibbs_influence(
            log_ratios, self._marginal, self._weights, True
        ).T
        t = -1 / family.parameter
        ratios = (t * losses[:, self._is_observed]).max(axis=0) - compute_cumulant(
            family.risks, family.log_reference, t
        )
        log_max_weight = float(compute_logsumexp(family.log_weights + ratios))
        is_gibbs_known = log_max_weight <= math.log(
            len(self._type_indices) / _MIN_EFFECTIVE_DATASETS
        )
        return self._estimate_family(family, influence_table, is_gibbs_known)

    def _estimate_family(
        self, family: Family, influence_table: Doubles, is_gibbs_known: bool
    ) -> FamilyEstimates:
        """`influence_table` is that of the divergence from the marginal to the Gibbs measures."""
        dataset_count, risks = len(self._type_indices), self.joint.risks[:, self._is_observed]
        gap_influence = (
            influence.compute_product_influence(risks, self._weights, self._marginal) - risks
        )
        plug_in_gap = self._build_term(family.gap, gap_influence) * (1 / family.parameter)
        scaled_gap = plug_in_gap * (dataset_count / (dataset_count - 1))
        to_gibbs = self._build_term(family.marginal_to_gibbs, influence_table)

        information = self._information
        triangle = TriangleEstimates.from_terms(
            scaled_gap,
            information.mutual,
            to_gibbs if is_gibbs_known else InformationTerm.from_reason(FEW_DRAWS_REASON),
        )
        try:
            bias = information.total.value - family.mutual_information - family.lautum_information
            j = _replace_value(
                scaled_gap - information.total,
                family.j + plug_in_gap.value / (dataset_count - 1) - bias,
            )
            bounds = family.j_bounds()
        except NotApplicable:
            j, bounds = (
                InformationTerm.from_reason(information.total.reason or _ZERO_PROBABILITY_REASON),
                None,
            )
        terms = FamilyEstimates.from_measures(family.parameter, information, j, triangle)
        return FiniteFamilyEstimates(**vars(terms), j_bounds=bounds)

    @cached_property
    def _information(self) -> InformationMeasures:
        """I and L, corrected for their bias."""
        joint = self.joint
        densities = (
            joint.log_conditionals[:, self._is_observed] - joint.log_marginal[self._is_observed]
        )
        plug_in = self._build_term(
            joint.mutual_information, np.where(np.isinf(densities), 0, densities)
        )
        # The other clients' data is drawn once per dataset.
        observations, type_indices = (self._means, self._type_indices)
        if self._is_global:
            observations, type_indices = (
                self._distributions.reshape(-1, observations.shape[1]),
                np.repeat(type_indices, self._distributions.shape[1]),
            )
        if not self._is_exact and (
            np.bincount(type_indices) == 1
        ).sum() > _MAX_SINGLETON_FRACTION * len(type_indices):
            return InformationMeasures.from_reason(
                _SINGLE_RUN_REASON if self._is_global else NO_REPEATS_REASON
            )
        within = (
            np.zeros(2)
            if self._is_exact
            else _compute_jackknife_correction(observations, type_indices, joint.log_marginal)
        )
        across = -_compute_jackknife_correction(
            self._means, np.zeros_like(self._type_indices), joint.log_marginal
        )
        if across[0] > _MAX_MARGINAL_BIAS:
            return InformationMeasures.from_reason(_FEW_DATASETS_REASON)
        bias_bound = np.abs(within) + np.abs(across)
        mutual = _replace_value(plug_in, plug_in.value + within[0] + across[0]).add_bias_bound(
            bias_bound[0]
        )
        lautum = InformationTerm.from_reason(_ZERO_PROBABILITY_REASON)
        if np.isfinite(densities).all() and np.isfinite(bias_bound[1]):
            bounded = np.maximum(densities, -700)  # so that exp(-density) stays finite
            influence_table = influence.compute_lautum_influence(
                bounded, self._weights, self._marginal
            )
            value = joint.lautum_information + within[1] + across[1]
            lautum = self._build_term(value, influence_table).add_bias_bound(bias_bound[1])
        return InformationMeasures(mutual, lautum, mutual + lautum)

    def _build_term(self, value: float, influence_table: Doubles) -> InformationTerm:
        """Return a term with `value` and the influence function `influence_table` [x, model]."""
        influence_values = np.einsum(
            "dm,dm->d", self._means[:, self._is_observed], influence_table[self._type_indices]
        )
        return _replace_value(
            InformationTerm(Statistic.from_mean(influence_values, self._units)), value
        )


def _replace_value(term: InformationTerm, value: float) -> InformationTerm:
    """Return `term` with its uncertainty centered on `value`."""
    if term.statistic is None:
        return term
    return replace(term, statistic=replace(term.statistic, value=np.asarray(value)))


def _sum_by_type(distributions: Doubles, type_indices: Indices) -> Doubles:
    return np.array([np.bincount(type_indices, column) for column in distributions.T], np.float64).T


def _compute_jackknife_correction(
    distributions: Doubles, type_indices: Indices, log_marginal: Doubles
) -> Doubles:
    """Return the corrections to the means of D(P ‖ marginal) and D(marginal ‖ P).

    P is the mean of a type's `distributions`. A type with one observation overstates both by up to
    their full value, so half of it is subtracted.
    """
    totals, counts = _sum_by_type(distributions, type_indices), np.bincount(type_indices)
    other_counts = counts[type_indices] - 1

    def compute_divergences(means: Array) -> Doubles:
        log_means = logarithm(np.asfortranarray(means))
        return np.stack(
            [
                compute_divergence(log_means, log_marginal),
                compute_divergence(log_marginal, log_means),
            ]
        )

    full = compute_divergences(totals / counts[:, None])[:, type_indices]
    leave_one_out = compute_divergences(
        np.maximum(totals[type_indices] - distributions, 0) / np.maximum(other_counts, 1)[:, None]
    )
    with np.errstate(invalid="ignore"):  # an infinite divergence is reported as unavailable
        return np.asarray(
            np.where(other_counts, other_counts * (full - leave_one_out), -full / 2).mean(axis=1)
        )
