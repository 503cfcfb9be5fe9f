"""Estimates of risks and gaps from row scores.

Row i's gap g_i is its mean loss under the models that did not train on it, minus its mean loss under
those that did. A client's train risk, test risk and gap are the means of these over its rows. Each
row's difficulty cancels from the gap, and no overlap correction is needed.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedgap.analyzer.io.logs import CellLog, RowMetadata, RowScores
from fedgap.analyzer.stats.influence import NO_ROW_INFLUENCE, RowInfluence
from fedgap.analyzer.stats.statistic import Statistic
from fedgap.protocol.arrays import Doubles, Mask
from fedgap.protocol.log.row_tables import RowScoreKey

MIN_DATASET_COUNT = 4  # With fewer datasets, intervals are over rows only.


class RowRisks(NamedTuple):
    """Scalar statistics of one member, or [member + 1] ending with the mean over members."""

    train: Statistic
    test: Statistic
    gap: Statistic


def estimate_row_risks(log: CellLog, round_number: int, metric: str) -> RowRisks:
    """Estimate each member's `metric` at the checkpoint `round_number`, given that it participates."""
    scores_by_member = log.row_scores[RowScoreKey(round_number, "final")]
    parts = [
        _estimate_member_risks(log, log.row_metadata[member], scores_by_member[member], metric)
        if member in scores_by_member
        else (make_missing_statistic(log),) * 3
        for member in range(len(log.cell.population.names))
    ]
    return RowRisks(*map(Statistic.stack_with_mean, zip(*parts, strict=True)))


def compute_row_means(log: CellLog, scores: RowScores, metric: str, entry_mask: Mask) -> Doubles:
    """Return [3, row] each row's mean score over all, the even and the odd datasets.

    Only the entries in `entry_mask`, [dataset, row], are included.
    """
    is_even = log.datasets[scores.dataset_indices] % 2 == 0
    is_too_few = len(is_even) < MIN_DATASET_COUNT
    weights = np.array([is_even | ~is_even, is_even | is_too_few, ~is_even | is_too_few], float)
    with np.errstate(invalid="ignore"):
        means: Doubles = (weights @ (scores.get_metric(metric) * entry_mask)) / (
            weights @ entry_mask
        )
    return means


def compute_row_influence(
    log: CellLog, member: int, values: ArrayLike, row_mask: Mask | slice = slice(None)
) -> RowInfluence:
    """Return the influence values of a mean over a member's rows, of which only some may be scored.

    Args:
        log: The cell's logs.
        member: The member's index.
        values: [2, row] or [row] Values on the selected rows.
        row_mask: Selects among the member's scored rows.
    """
    unit_ids = log.row_metadata[member].unit
    influence = RowInfluence.from_mean(
        unit_ids[row_mask], np.broadcast_to(values, (2, len(unit_ids[row_mask])))
    )
    if log.is_test_set:  # Every row of a test set is scored.
        return influence
    return influence.scale_by(
        math.sqrt(log.row_metadata[member].unit_count / log.cell.population.unit_counts[member])
    )


def make_missing_statistic(log: CellLog) -> Statistic:
    """Return the NaN statistic of a member that has no scores."""
    return Statistic(
        np.asarray(np.nan), np.zeros(len(log.datasets)), 0, log.dataset_clusters, [NO_ROW_INFLUENCE]
    )


def estimate_masked_mean(
    log: CellLog,
    scores: RowScores,
    metric: str,
    entry_mask: Mask,
    row_mask: Mask,
    pivotal_mask: Mask | None = None,
) -> tuple[Statistic, Doubles]:
    """Estimate the mean over rows of each row's mean score.

    Args:
        log: The cell's logs.
        scores: One member's scores.
        metric: "loss" or "error".
        entry_mask: [dataset, row] The entries that each row's mean includes.
        row_mask: [row] The rows that the overall mean includes.
        pivotal_mask: [dataset, row] The entries without which the row would not be in `row_mask`.

    Returns:
        The statistic, and [2, row] each row's mean over the even and over the odd datasets.
    """
    means = compute_row_means(log, scores, metric, entry_mask)
    entry_counts, dataset_count = entry_mask.sum(0), len(scores.dataset_indices)
    row_means, row_count = np.where(row_mask, means[0], 0), max(row_mask.sum(), 1)
    value = row_means.sum() / row_count if row_mask.any() else np.nan
    weights = row_mask / np.sqrt(np.maximum(entry_counts * (entry_counts - 1), 1)) / row_count
    errors = ((scores.get_metric(metric) - row_means) * entry_mask) @ weights
    if pivotal_mask is not None:
        errors += pivotal_mask @ (row_mask * (row_means - value) / row_count)
    influence = np.zeros(len(log.datasets))
    influence[scores.dataset_indices] = errors - errors.mean()
    degrees_of_freedom = dataset_count - 1 if dataset_count >= MIN_DATASET_COUNT else 0
    return Statistic(np.asarray(value), influence, degrees_of_freedom, log.dataset_clusters), means[
        1:
    ]


def _estimate_member_risks(
    log: CellLog, metadata: RowMetadata, scores: RowScores, metric: str
) -> RowRisks:
    entry_masks = scores.trained, ~scores.trained
    counts = np.array([entry_mask.sum(axis=0) for entry_mask in entry_masks])
    is_paired = np.asarray(counts.all(axis=0))
    is_matched = len(scores.dataset_indices) >= MIN_DATASET_COUNT and is_paired.any()
    # A dataset that is a row's only training or only held-out occurrence decides if it is used.
    pivotal_mask = (
        (entry_masks[0] & (counts[0] == 1)) | (entry_masks[1] & (counts[1] == 1))
        if is_matched
        else None
    )
    (train, train_halves), (test, test_halves) = (
        estimate_masked_mean(
            log, scores, metric, entry_mask, is_paired if is_matched else count > 0, pivotal_mask
        )
        for entry_mask, count in zip(entry_masks, counts, strict=True)
    )
    train = replace(
        train, row_influence=[compute_row_influence(log, metadata.member, train_halves)]
    )
    test = replace(test, row_influence=[compute_row_influence(log, metadata.member, test_halves)])
    gap = test - train
    if is_matched:
        gap = replace(
            gap,
            row_influence=[compute_row_influence(log, metadata.member, test_halves - train_halves)],
        )
    return RowRisks(train, test, gap)
