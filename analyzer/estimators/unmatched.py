"""Estimates of risks when no row is observed both in and out of training.

That is the case with a fixed test set, and with fewer than `MIN_DATASET_COUNT` datasets. The train
and test risks are then means over different rows, and the gap is their difference.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedgap.analyzer.estimators.row_risks import (
    MIN_DATASET_COUNT,
    RowRisks,
    estimate_masked_mean,
    make_missing_statistic,
)
from fedgap.analyzer.io.client_sample import add_client_sampling_error
from fedgap.analyzer.io.logs import CellLog, RowScores
from fedgap.analyzer.stats.influence import NO_ROW_INFLUENCE, RowInfluence
from fedgap.analyzer.stats.statistic import MEAN_INDEX, Statistic
from fedgap.protocol.arrays import Indices
from fedgap.protocol.log.row_tables import RowScoreKey


def is_unmatched(log: CellLog) -> bool:
    """Return whether the cell's risks must be estimated by this module."""
    is_too_few = len(log.datasets) < MIN_DATASET_COUNT
    has_test_set = bool(log.cell.population.test_rows)
    return log.cell.evaluation_design.has_row_scores and (is_too_few or has_test_set)


def estimate_unmatched_risks(
    log: CellLog, round_number: int, metric: str, constant: bool = False
) -> RowRisks:
    """Estimate [client + 1] the risks of fixed clients, or with `constant` of the constant predictor.

    With a test set, the last entry is a mean over rows: all training rows, or the entire test set.
    """
    key, test_log = RowScoreKey(round_number, "final"), log.test_set
    train = _estimate_member_risks(log, key, metric, True, constant)
    test = _estimate_member_risks(test_log or log, key, metric, False, constant)
    if test_log:
        members = [*test_log.row_scores[key]]
        _, *columns = zip(
            *(_get_row_scores(test_log, key, member, constant) for member in members), strict=True
        )
        dataset_indices = test_log.row_scores[key][members[0]].dataset_indices
        scores = RowScores(dataset_indices, *map(np.hstack, columns))
        unit_ids = np.concatenate([test_log.row_metadata[member].unit for member in members])
        train_mean = _average_statistics(train, log.cell.population.samples)
        test_mean = _estimate_mean_risk(log, unit_ids, scores, metric, False)
    else:
        train_mean, test_mean = _average_statistics(train), _average_statistics(test)
    train_risk = _stack_statistics([*train, train_mean])
    test_risk = _stack_statistics([*test, test_mean])
    if test_log and log.is_client_sample:
        population = log.cell.population
        train_risk = add_client_sampling_error(train_risk, log.full_config, population.samples)
        test_risk = add_client_sampling_error(test_risk, log.full_config, population.test_rows)
    return RowRisks(train_risk, test_risk, test_risk - train_risk)


class UnmatchedMemberRisks:
    """The final models' risks on each member's rows, for clients that are drawn from a table."""

    def __init__(self, log: CellLog, metric: str) -> None:
        self._log = log
        final, left_out = (
            RowScoreKey(log.cell.preamble.rounds, kind) for kind in ("final", "left-out")
        )
        self.members = {  # [member]
            "in": _estimate_member_risks(log, final, metric, True),
            "out": _estimate_member_risks(log, final, metric, False),
            "left-out": _estimate_member_risks(log, left_out, metric, False),
            "constant": _estimate_member_risks(log, left_out, metric, False, constant=True),
            "constant in": _estimate_member_risks(log, final, metric, True, constant=True),
        }

    def estimate_mean(self, condition: str, baseline: str | None = None) -> Statistic:
        """Estimate the mean over members of the risk under `condition`, minus that under `baseline`.

        Both are keys of `members`. The result is [client slot + 1], and only its last entry has a value.
        """
        values = np.array([part.value for part in self.members[condition]])
        known_members = np.flatnonzero(np.isfinite(values))
        row_influence = RowInfluence.from_mean(
            known_members, np.tile(values[known_members], (2, 1))
        )
        mean = replace(_average_statistics(self.members[condition]), row_influence=[row_influence])
        statistic = _stack_statistics(
            [*[make_missing_statistic(self._log)] * self._log.cell.preamble.clients, mean]
        )
        if not baseline:
            return statistic
        baseline_statistic = self.estimate_mean(baseline)
        is_single_member = (
            min(
                len(part.row_influence[MEAN_INDEX].unit_ids)
                for part in (statistic, baseline_statistic)
            )
            < 2
        )
        return (statistic - baseline_statistic) * (
            np.nan if is_single_member else 1
        )  # One client gives no variance estimate.


def _estimate_member_risks(
    log: CellLog, key: RowScoreKey, metric: str, trained: bool, constant: bool = False
) -> list[Statistic]:
    return [
        _estimate_mean_risk(
            log,
            log.row_metadata[member].unit,
            _get_row_scores(log, key, member, constant),
            metric,
            trained,
        )
        if member in log.row_scores.get(key, ())
        else make_missing_statistic(log)
        for member in range(len(log.cell.population.names))
    ]


def _get_row_scores(log: CellLog, key: RowScoreKey, member: int, constant: bool) -> RowScores:
    scores, metadata = log.row_scores[key][member], log.row_metadata[member]
    if not constant:
        return scores
    loss, wrong, _ = np.broadcast_arrays(
        metadata.constant_loss, metadata.constant_wrong, scores.loss
    )
    return scores._replace(loss=loss, wrong=wrong)


def _estimate_mean_risk(
    log: CellLog, unit_ids: Indices, scores: RowScores, metric: str, trained: bool
) -> Statistic:
    entry_mask = scores.trained == trained
    row_mask = entry_mask.any(axis=0)
    statistic, halves = estimate_masked_mean(log, scores, metric, entry_mask, row_mask)
    row_influence = (
        RowInfluence.from_mean(unit_ids[row_mask], halves[:, row_mask])
        if row_mask.any()
        else NO_ROW_INFLUENCE
    )
    return replace(statistic, row_influence=[row_influence])


def _average_statistics(
    parts: Sequence[Statistic], weights: Sequence[int] | None = None
) -> Statistic:
    """Return the weighted mean of the finite `parts`."""
    known_indices = [index for index, part in enumerate(parts) if np.isfinite(part.value)]
    if not known_indices:
        return parts[0]
    stacked = _stack_statistics([parts[index] for index in known_indices])
    known_weights = np.array(weights or [1] * len(parts), float)[known_indices]
    return stacked.apply_delta_method(
        float(stacked.value @ known_weights / known_weights.sum()),
        known_weights / known_weights.sum(),
    )


def _stack_statistics(parts: Sequence[Statistic]) -> Statistic:
    return Statistic(
        np.array([part.value for part in parts]),
        np.array([part.influence_values for part in parts]),
        max(part.degrees_of_freedom for part in parts),
        parts[0].dataset_clusters,
        [part.row_influence[0] for part in parts],
    )
