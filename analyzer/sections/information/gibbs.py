"""The divergence from the marginal to the Gibbs measures whose reference is that marginal.

For dataset i that is mean_j L_ij / λ + log mean_j exp(-L_ij / λ), where L_ij is its risk under the
model of another dataset j. A jackknife over j corrects the logarithm's bias.
"""

import numpy as np

from fedgap.analyzer.io.logs import CellLog
from fedgap.analyzer.sections.information.estimates import InformationTerm
from fedgap.analyzer.sections.information.table_models import FEW_DRAWS_REASON
from fedgap.analyzer.stats.statistic import Statistic
from fedgap.analyzer.theory.measures import compute_log_gibbs
from fedgap.protocol.arrays import Array, Doubles
from fedgap.protocol.logspace import to_log_space as logarithm
from fedgap.protocol.rounds.messages import RiskKey

_CHUNK_ENTRIES = 1 << 16  # matrix entries at a time, to stay in the cache
# Limits on one draw's weight in a Gibbs measure, and on the bias relative to the estimate.
_MAX_DRAW_WEIGHT, _MAX_RELATIVE_BIAS = (0.5, 0.25)


def estimate_marginal_to_gibbs(
    log: CellLog, parameters: Doubles, on_datasets: bool
) -> list[InformationTerm]:
    """Return [client] the jackknifed divergence.

    `parameters` [client] is α if `on_datasets`, and λ otherwise.
    """
    sums = np.zeros((4, len(parameters), len(log.datasets)))
    for dataset_indices, risks in log.risks[RiskKey(log.cell.preamble.rounds, "train", "loss")]:
        group_count, group_size = dataset_indices.shape
        matrices = np.moveaxis(risks.reshape(-1, group_size, *risks.shape[3:]), 2, 1)
        matrices = matrices if on_datasets else np.swapaxes(matrices, -1, -2)
        scales, chunk_size = (
            np.repeat(parameters, group_count),
            max(_CHUNK_ENTRIES // matrices[0].size, 1),
        )
        parts = [
            _compute_dataset_terms(
                matrices[start : start + chunk_size],
                scales[start : start + chunk_size, None, None, None],
            )
            for start in range(0, len(matrices), chunk_size)
        ]
        sums[:, :, dataset_indices] = np.concatenate(parts, axis=1).reshape(
            4, -1, group_count, group_size
        )
    divergences, influences, biases, max_weights = sums
    value, bias = divergences.mean(axis=1), biases.mean(axis=1)
    sampling = Statistic.from_mean(divergences + influences, log.dataset_clusters)
    is_reliable = (bias <= _MAX_RELATIVE_BIAS * (value + bias) + 1e-12) & (
        max_weights.mean(axis=1) <= _MAX_DRAW_WEIGHT
    )
    is_reliable &= parameters > 0  # below 0, the Gibbs measure's normalizer may be infinite
    statistic = Statistic(
        value + bias,
        sampling.influence_values,
        sampling.degrees_of_freedom,
        sampling.dataset_clusters,
    )
    return [
        InformationTerm(statistic[client], bias[client])
        if is_reliable[client]
        else InformationTerm.from_reason(FEW_DRAWS_REASON)
        for client in range(len(is_reliable))
    ]


def _compute_dataset_terms(risks: Array, parameters: Doubles) -> Doubles:
    """Return [quantity, matrix, dataset] from `risks` [matrix, run, condition, outcome].

    The quantities are the divergence, its influence function, its bias and the largest weight.
    """
    group_size = risks.shape[-1]
    other_count = group_size - 1
    reference = logarithm((1 - np.eye(group_size)) / other_count)
    log_weights = compute_log_gibbs(risks.astype(np.float64, order="C"), reference, parameters)
    weights = np.exp(log_weights)
    log_weights[..., np.arange(group_size), np.arange(group_size)] = -np.log(other_count)
    averaging, shift = (
        np.full(group_size, 1 / other_count),
        group_size / other_count * np.log(other_count),
    )
    divergences = -(log_weights @ averaging) - shift
    influences = averaging @ (other_count * weights - log_weights)
    biases = np.zeros_like(influences)
    if other_count > 1:
        leave_one_out = logarithm(np.maximum(1 - weights, 0)) @ averaging + np.log(
            other_count / (other_count - 1)
        )
        biases = -(other_count - 1) * leave_one_out
    max_weights = weights.max(axis=-1)
    return np.asarray(np.mean([divergences, influences, biases, max_weights], axis=2))
