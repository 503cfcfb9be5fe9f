"""Paired comparisons between two cells of a sweep."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedgap.analyzer.estimators.gaps import GapEstimator
from fedgap.analyzer.sections.base import Section
from fedgap.analyzer.sections.cell_differences import align_statistics, stack_cell_means
from fedgap.analyzer.sections.rows import RiskRow
from fedgap.analyzer.stats.estimate import Estimate
from fedgap.analyzer.stats.statistic import MEAN_INDEX, Statistic


@dataclass(frozen=True, kw_only=True)
class CellDifference(RiskRow):
    """A cell's estimates minus those of another cell."""

    from_: int


class ClientDifference(NamedTuple):
    difference: CellDifference


@dataclass(frozen=True)
class SweepSection(Section):
    """A cell's relation to the other cells of its sweep."""

    ignores: Sequence[str] | None = None  # the swept link keys, if the cell has no links
    same_as: int | None = None
    difference: CellDifference | None = None
    clients: Sequence[ClientDifference] | None = None  # where both cells have the same clients


def estimate_relative_risk(cell: GapEstimator, baseline: GapEstimator) -> Estimate:
    """Estimate the relative change in test risk: (cell - baseline) / |baseline|."""
    pair = stack_cell_means([cell, baseline], "test_risk")
    assert pair is not None
    risk, baseline_risk = pair.value
    with np.errstate(
        divide="ignore", invalid="ignore"
    ):  # a baseline of 0 gives an unknown estimate
        return pair.apply_delta_method(
            (risk - baseline_risk) / abs(baseline_risk),
            np.array([1, -risk / baseline_risk]) / abs(baseline_risk),
        ).to_estimate()


def get_naive_risk(gaps: GapEstimator) -> tuple[str, Statistic | None]:
    """Return the label and test risk of the predictor that training must beat.

    The risk is None for the model `mean`, which is itself a constant predictor.
    """
    if gaps.constant:
        return "a constant predictor", gaps.constant[1]
    if gaps.log.cell.study.model.kind == "mean":
        return "", None
    return "the starting model", GapEstimator(gaps.log, round=0).test


def estimate_gain_lost(cell: GapEstimator, baseline: GapEstimator, naive: Statistic) -> Estimate:
    """Estimate the fraction of the gain that `cell` loses: (cell - baseline) / (naive - baseline)."""
    aligned = align_statistics(
        [cell.log, baseline.log, baseline.log],
        [cell.test[MEAN_INDEX], baseline.test[MEAN_INDEX], naive[MEAN_INDEX]],
    )
    risk, baseline_risk, naive_risk = aligned.value
    fraction = (risk - baseline_risk) / (naive_risk - baseline_risk)
    return aligned.apply_delta_method(
        fraction, np.array([1, fraction - 1, -fraction]) / (naive_risk - baseline_risk)
    ).to_estimate()
