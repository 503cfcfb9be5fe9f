"""Information terms for models that are parameter vectors."""

import numpy as np

from fedgap.analyzer.estimators.cross_evaluation import estimate_cross_gap
from fedgap.analyzer.estimators.gaps import GapEstimator
from fedgap.analyzer.io.logs import CellLog
from fedgap.analyzer.sections.information import gaussian, point_models
from fedgap.analyzer.sections.information.budget import compute_entropy_bounds
from fedgap.analyzer.sections.information.estimates import (
    FamilyEstimates,
    InformationMeasures,
    InformationTerm,
    TriangleEstimates,
)
from fedgap.analyzer.sections.information.gibbs import estimate_marginal_to_gibbs
from fedgap.analyzer.sections.information.randomness import explain_unlogged_randomness
from fedgap.analyzer.sections.information.table_models import NO_REPEATS_REASON
from fedgap.analyzer.sections.traits.claims import TraitClaims
from fedgap.analyzer.stats.statistic import Statistic
from fedgap.analyzer.theory.references import GibbsReferences
from fedgap.protocol.arrays import Doubles

_NO_DENSITY_REASON = (
    "each final model is a single point in a continuous space, so it has no density to compare "
    "between datasets"
)
_ADAPTED_MODEL_REASON = (
    "a new client adapts the model first, so its gap is not the one that these terms explain"
)
_NO_TYPES_REASON = (
    "the client logged its distribution but not its dataset's type: "
    "give its Choice columns=turn.model.columns(turn.data, turn.sets)"
)


def estimate_information(
    log: CellLog, claims: TraitClaims
) -> tuple[str, list[InformationMeasures]]:
    """Return the name of the estimation method, and [client] the model's dependence on z_0."""
    if "law" in log.reports:
        return "none", [
            InformationMeasures.from_reason(_NO_TYPES_REASON)
        ] * log.cell.preamble.clients
    if log.cell.description.adapts and log.cell.clients_vary:
        return "none", [
            InformationMeasures.from_reason(_ADAPTED_MODEL_REASON)
        ] * log.cell.preamble.clients
    randomness_reason, has_noise = (
        explain_unlogged_randomness(log, claims),
        "deviation" in log.reports,
    )
    if randomness_reason is None and has_noise:
        return "gaussian", gaussian.estimate_gaussian_information(log)
    if randomness_reason is None:
        return "point", point_models.estimate_point_information(
            log, compute_entropy_bounds(log.cell, claims)
        )
    if has_noise and log.cell.study.replicates.runs >= gaussian.MIN_MIXTURE_RUNS:
        return "mixture", gaussian.estimate_mixture_information(log, randomness_reason)
    reason = randomness_reason if has_noise else _NO_DENSITY_REASON
    return "none", [InformationMeasures.from_reason(reason)] * log.cell.preamble.clients


def estimate_families(
    gaps: GapEstimator,
    references: GibbsReferences,
    measures: list[InformationMeasures],
    is_isolated: bool,
) -> list[tuple[FamilyEstimates, FamilyEstimates]]:
    """Return [client] the data-dependent and model-dependent estimates.

    `is_isolated` is whether a client's model is independent of the other clients' data.
    """
    log, gap = gaps.log, _compute_sampling_gap(gaps)
    local_measures = (
        measures
        if is_isolated
        else [_to_upper_bounds(client_measures) for client_measures in measures]
    )
    return list(
        zip(
            _estimate_family(log, measures, references.lambdas, False, gap),
            _estimate_family(log, local_measures, references.alphas, True, gap),
            strict=True,
        )
    )


def _estimate_family(
    log: CellLog,
    measures: list[InformationMeasures],
    parameters: Doubles,
    on_datasets: bool,
    gap: Statistic,
) -> list[FamilyEstimates]:
    """Return [client] the terms, with J = G / λ - (I + L) on the logged pairs of datasets.

    This equals (92) and (99): their log ratio is log p(θ | z) + L_k / λ, up to terms in only θ or
    only z, which cancel.
    """
    scaled_gap = gap * (1 / parameters)
    is_any_known = any(not client_measures.mutual.reason for client_measures in measures)
    to_gibbs = estimate_marginal_to_gibbs(log, parameters, on_datasets) if is_any_known else None
    results = []
    for client, client_measures in enumerate(measures):
        triangle = TriangleEstimates.from_terms(
            InformationTerm(scaled_gap[client]),
            client_measures.mutual,
            to_gibbs[client] if to_gibbs else client_measures.mutual,
        )
        j = (
            InformationTerm(reason=client_measures.total.reason)
            if client_measures.total.reason
            else InformationTerm(scaled_gap[client]) - client_measures.total
        )
        results.append(
            FamilyEstimates.from_measures(parameters[client], client_measures, j, triangle)
        )
    return results


def _to_upper_bounds(global_measures: InformationMeasures) -> InformationMeasures:
    """Return the measures for z_0 as upper bounds on those for z_k."""
    if global_measures.total.limits[1] == 0:
        return global_measures
    return InformationMeasures(
        *(
            InformationTerm.from_reason(NO_REPEATS_REASON, 0, term.limits[1])
            for term in global_measures
        )
    )


def _compute_sampling_gap(gaps: GapEstimator) -> Statistic:
    """Return [client] G under the sampling distribution.

    With a finite table, an independent dataset overlaps the training set.
    """
    cell, client_count = gaps.log.cell, gaps.log.cell.preamble.clients
    if not cell.population.drawn_share:
        return gaps.gap[:client_count].drop_row_influence()
    matrices = [part._replace(pair_mask=None) for part in gaps.get_risk_matrices("train")]
    return estimate_cross_gap(matrices, np.ones(client_count), gaps.log.dataset_clusters)[
        :client_count
    ]
