"""Paired differences between cells, which share their data draws."""

from collections.abc import Sequence

import numpy as np

from fedgap.analyzer.estimators.gaps import GapEstimator
from fedgap.analyzer.io.logs import CellLog
from fedgap.analyzer.sections.base import AnalysisContext
from fedgap.analyzer.sections.rows import RiskRow
from fedgap.analyzer.stats.influence import NO_ROW_INFLUENCE
from fedgap.analyzer.stats.statistic import MEAN_INDEX, Statistic
from fedgap.protocol.arrays import Indices

# The `GapEstimator` attribute behind each field of `RiskRow`, for the loss and the error rate.
LOSS_STATISTICS = {
    "train_risk": "train",
    "test_risk": "test",
    "gap": "gap",
    "out_of_sample_gap": "out_of_sample",
    "participation_gap": "participation",
    "excess_risk_participating": "excess_participating",
    "excess_risk_new_clients": "excess_new",
}
_ERROR_STATISTICS = {"train_error": "train", "test_error": "test", "error_gap": "gap"}


def stack_cell_means(cells: Sequence[GapEstimator], quantity: str) -> Statistic | None:
    """Return [cell] the mean over clients of a key of `LOSS_STATISTICS`; None if a cell lacks it."""
    statistics = [getattr(gaps, LOSS_STATISTICS[quantity]) for gaps in cells]
    if any(statistic is None for statistic in statistics):
        return None
    return align_statistics(
        [gaps.log for gaps in cells], [statistic[MEAN_INDEX] for statistic in statistics]
    )


def align_statistics(logs: Sequence[CellLog], statistics: Sequence[Statistic]) -> Statistic:
    """Stack one scalar statistic of each cell into [cell], over the union of their datasets."""
    datasets = np.unique(np.concatenate([log.datasets for log in logs]))
    influence = np.zeros((len(logs), len(datasets)))
    for row, log, statistic in zip(influence, logs, statistics, strict=True):
        row[np.searchsorted(datasets, log.datasets)] = statistic.influence_values
    values = np.array([statistic.value for statistic in statistics])
    degrees_of_freedom = min(statistic.degrees_of_freedom for statistic in statistics)
    row_influence = [
        statistic.row_influence[0] if statistic.row_influence else NO_ROW_INFLUENCE
        for statistic in statistics
    ]
    return Statistic(
        values, influence, degrees_of_freedom, _find_common_clusters(logs, datasets), row_influence
    )


def compute_paired_difference(
    logs: Sequence[CellLog], statistics: Sequence[Statistic]
) -> Statistic:
    """Return the first of two cells' scalar statistics minus the second."""
    pair = align_statistics(logs, statistics)
    return pair[0] - pair[1]


def compute_row_differences(
    cell: AnalysisContext, baseline: AnalysisContext, indices: Sequence[int]
) -> list[RiskRow]:
    """Return `cell` minus `baseline` in each quantity that both have.

    The result has one row for each of `indices`, which are client indices or `MEAN_INDEX`.
    """
    pairs = {
        key: [getattr(gaps, name, None) for gaps in estimators]
        for names, estimators in (
            (LOSS_STATISTICS, (cell.gaps, baseline.gaps)),
            (_ERROR_STATISTICS, (cell.errors, baseline.errors)),
        )
        for key, name in names.items()
    }
    return [
        RiskRow().replace_estimates(
            {
                key: compute_paired_difference(
                    (cell.log, baseline.log), (statistic[index], baseline_statistic[index])
                ).to_estimate()
                for key, (statistic, baseline_statistic) in pairs.items()
                if statistic is not None and baseline_statistic is not None
            }
        )
        for index in indices
    ]


def _find_common_clusters(logs: Sequence[CellLog], datasets: Indices) -> Indices | None:
    """Return [dataset] labels of the smallest clusters that no cell's shared preamble crosses."""
    if all(log.dataset_clusters is None for log in logs):
        return None
    is_cluster_start = np.ones(len(datasets), bool)
    for log in logs:
        if (clusters := log.dataset_clusters) is not None:
            continuing_datasets = log.datasets[1:][clusters[1:] == clusters[:-1]]
            is_cluster_start[np.searchsorted(datasets, continuing_datasets)] = False
    return np.cumsum(is_cluster_start)
