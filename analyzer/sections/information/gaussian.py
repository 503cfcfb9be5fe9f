"""Information terms for models with Gaussian output noise, from the matrix log p(θ_j | z_i).

Its diagonal mean minus its off-diagonal mean is I + L. Averaging the density over all compared
datasets bounds I from below, and over the other datasets from above (Poole et al., 2019).
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from fedgap.analyzer.io.logs import CellLog
from fedgap.analyzer.sections.information.estimates import InformationMeasures, InformationTerm
from fedgap.analyzer.stats.statistic import Statistic
from fedgap.protocol.arrays import Array, Doubles
from fedgap.protocol.logspace import compute_logsumexp
from fedgap.protocol.rounds.blocks import compute_chunk_boundaries

MIN_MIXTURE_RUNS = 4
_GAUSSIAN_GROUP_SIZE, _MIXTURE_GROUP_SIZE = 512, 32  # datasets
_MAX_LOADED_PARAMETERS = 1 << 25  # in memory at a time, unless one block has more
_MAX_SCORED_RUNS, _MIN_EFFECTIVE_RUNS = 8, 2.0

_LOW_NOISE_REASON = (
    "the noise is so small that the models tell the compared datasets apart, so the logs only "
    "bound this"
)


def estimate_gaussian_information(log: CellLog) -> list[InformationMeasures]:
    """Return [client] the measures if one run's Gaussian is all of P(θ | z_0), given the preamble."""
    preamble, deviations = log.cell.preamble, log.reports["deviation"][:, 0, 0]
    batches = _iter_dataset_groups(
        log, preamble.shared_by or _GAUSSIAN_GROUP_SIZE, not preamble.shared_by
    )
    parts = [
        [
            _compute_gaussian_terms(*client_arrays)
            for client_arrays in zip(models, centers, deviations, strict=True)
        ]
        for models, centers in batches
    ]
    results = []
    for lower, upper, total in _iter_client_terms(log, parts):
        if total.statistic is not None and _compute_midpoint(lower, upper).is_unreliable:
            ratio = total.value / preamble.model_size  # a Gaussian has the maximum entropy
            influence_values = total.statistic.influence_values / (2 + 2 * ratio)
            value = np.asarray(preamble.model_size / 2 * math.log1p(ratio))
            capacity = InformationTerm(
                Statistic(
                    value,
                    influence_values,
                    total.statistic.degrees_of_freedom,
                    log.dataset_clusters,
                )
            )
            upper = min(upper, capacity, key=lambda term: term.limits[1])
        mutual = _compute_midpoint(lower, upper)
        lautum = total - mutual
        if lautum.is_unreliable:
            lautum = InformationTerm.from_reason(_LOW_NOISE_REASON, *lautum.limits)
        if mutual.is_unreliable:
            mutual = InformationTerm.from_reason(
                _LOW_NOISE_REASON, lower.limits[0], upper.limits[1]
            )
        results.append(InformationMeasures(mutual, lautum, total))
    return results


def estimate_mixture_information(log: CellLog, randomness_reason: str) -> list[InformationMeasures]:
    """Return [client] the measures if runs differ, scoring each model against the other runs.

    A term is reported only if a dataset's runs overlap, and half of them give nearly the same
    value. Otherwise its reason includes `randomness_reason`.
    """
    deviations, parts = log.reports["deviation"][:, 0, 0], []
    reason = f"too few runs for so little noise, and {randomness_reason}"
    for models, centers in _iter_dataset_groups(log, _MIXTURE_GROUP_SIZE, False):
        parts.append(
            [
                _compute_mixture_terms(*client_arrays)
                for client_arrays in zip(models, centers, deviations, strict=True)
            ]
        )
        if len(parts) == 1 and all(rows[-1].mean() < _MIN_EFFECTIVE_RUNS for rows in parts[0]):
            return [InformationMeasures.from_reason(reason)] * len(deviations)
    results = []
    for lower, upper, total, *half_run_terms, effective_runs in _iter_client_terms(log, parts):
        mutual = _compute_midpoint(lower, upper)
        mutual = mutual.add_bias_bound(
            max(map(abs, (mutual - _compute_midpoint(*half_run_terms[:2])).limits))
        )
        total = total.add_bias_bound(max(map(abs, (total - half_run_terms[2]).limits)))
        # I = 0 if and only if L = 0
        unavailable = InformationTerm.from_reason(reason, lower.limits[0])
        lautum, has_overlap = total - mutual, effective_runs.value >= _MIN_EFFECTIVE_RUNS
        mutual, total = (
            term if has_overlap and not term.is_unreliable else unavailable
            for term in (mutual, total)
        )
        if lautum.is_unreliable or not has_overlap:
            lautum = InformationTerm.from_reason(reason)
        results.append(InformationMeasures(mutual, lautum, total))
    return results


def _iter_dataset_groups(
    log: CellLog, group_size: int, join_blocks: bool
) -> Iterator[tuple[Array, Array]]:
    """Yield the models and centers [client, dataset, run, parameter] of each comparison group."""
    cell, blocks = log.cell, list(log.blocks)
    parameters_per_dataset = (
        cell.preamble.clients * cell.study.replicates.runs * cell.preamble.model_size
    )
    blocks_per_batch = (
        max(min(group_size, _MAX_LOADED_PARAMETERS // parameters_per_dataset) // cell.block, 1)
        if join_blocks
        else 1
    )
    for batch in np.array_split(np.arange(len(blocks)), max(len(blocks) // blocks_per_batch, 1)):
        tables = [log.read_models(blocks[index]) for index in batch]
        models, centers = (
            np.concatenate([table[name] for table in tables], axis=1)
            if len(tables) > 1
            else tables[0][name]
            for name in ("model", "centre")
        )
        for start, stop in pairwise(
            compute_chunk_boundaries(
                0, models.shape[1], 2 * group_size if join_blocks else group_size
            )
        ):
            yield models[:, start:stop], centers[:, start:stop]


def _iter_client_terms(log: CellLog, parts: list[list[Doubles]]) -> Iterator[list[InformationTerm]]:
    """Yield each client's terms, from `parts` [batch][client][term, dataset]."""
    for client_parts in zip(*parts, strict=True):
        with np.errstate(invalid="ignore"):  # a non-finite term is reported as unavailable
            yield [
                InformationTerm(Statistic.from_mean(row, log.dataset_clusters))
                for row in np.concatenate(client_parts, axis=1)
            ]


def _compute_midpoint(lower: InformationTerm, upper: InformationTerm) -> InformationTerm:
    """Return the midpoint of two bounds, which cancels their first-order biases."""
    return ((lower + upper) * 0.5).add_bias_bound(abs(upper.value - lower.value) / 2)


def _compute_log_densities(models: Array, centers: Array, deviation: float) -> Doubles:
    """Return [model, center] the log density, up to an additive constant for each model."""
    origin = centers[0].astype(np.float64)
    points, means = (models - origin) / deviation, (centers - origin) / deviation
    scores: Doubles = points @ means.T
    scores -= np.einsum("cp,cp->c", means, means) / 2
    return scores


def _compute_mutual_bounds(scores: Doubles) -> tuple[Doubles, Doubles]:
    """Return [dataset] log p(θ_j | z_j) - log mean_i p(θ_j | z_i), over all i and over i ≠ j.

    Their means bound I from below and above. The diagonal of `scores` [j, i] is overwritten.
    """
    diagonal, dataset_count = scores.diagonal().copy(), len(scores)
    np.fill_diagonal(scores, -np.inf)
    log_ratios = compute_logsumexp(scores) - diagonal
    return math.log(dataset_count) - np.logaddexp(0, log_ratios), math.log(
        dataset_count - 1
    ) - log_ratios


def _compute_gaussian_terms(models: Array, centers: Array, deviation: float) -> Doubles:
    """Return [term, dataset] the lower and upper bounds on I, and I + L.

    In I + L the noise is integrated out, which leaves a variance.
    """
    dataset_count, run_count, _ = models.shape
    with np.errstate(over="ignore", invalid="ignore"):
        bounds = [
            _compute_mutual_bounds(
                _compute_log_densities(models[:, run], centers[:, run], deviation)
            )
            for run in range(run_count)
        ]
        offsets = (centers - centers.mean(axis=0, dtype=np.float64)) / deviation
        total = (
            np.einsum("drp,drp->d", offsets, offsets)
            / run_count
            * dataset_count
            / (dataset_count - 1)
        )
        return np.vstack([np.mean(bounds, axis=0), total])


def _compute_mixture_terms(models: Array, centers: Array, deviation: float) -> Doubles:
    """Return [term, dataset] seven terms.

    They are the lower and upper bounds on I, and I + L; those three from half of the runs; and the
    effective number of runs.
    """
    dataset_count, run_count, parameter_count = models.shape
    scored_run_count, rows = min(run_count, _MAX_SCORED_RUNS), []
    with np.errstate(over="ignore", invalid="ignore"):
        points = models[:, :scored_run_count].reshape(-1, parameter_count)
        all_scores = _compute_log_densities(points, centers.reshape(-1, parameter_count), deviation)
        for run, scores in enumerate(
            np.moveaxis(
                all_scores.reshape(dataset_count, scored_run_count, dataset_count, run_count), 1, 0
            )
        ):
            other_runs, row = np.roll(scores, -run, axis=-1)[..., 1:], []
            for used_run_count in (run_count - 1, (run_count - 1) // 2):
                mixed = compute_logsumexp(other_runs[..., :used_run_count])
                total = (
                    (mixed.diagonal() - mixed.mean(axis=1)) * dataset_count / (dataset_count - 1)
                )
                row += [*_compute_mutual_bounds(mixed), total]
            same_dataset = other_runs[np.arange(dataset_count), np.arange(dataset_count)]
            rows.append(
                [
                    *row,
                    np.exp(
                        2 * compute_logsumexp(same_dataset) - compute_logsumexp(2 * same_dataset)
                    ),
                ]
            )
    return np.asarray(np.mean(rows, axis=0))
