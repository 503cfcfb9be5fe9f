"""Calibration metrics for each client and for all clients pooled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from fedgap.analyzer.io.logs import CellLog
from fedgap.analyzer.sections.calibration import estimators
from fedgap.analyzer.sections.calibration.predictions import BinaryPredictions
from fedgap.analyzer.sections.calibration.thresholds import OperatingPoint, RocCurve
from fedgap.analyzer.stats.estimate import Estimate, make_unknown_estimate
from fedgap.protocol.log.row_tables import RowScoreKey

_DEFAULT_SPECIFICITIES = (0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True, kw_only=True)
class CalibrationMetrics:
    """The metrics of docs/results.md. The last three are at `analysis.specificity`."""

    name: str | None = None
    positives: int
    negatives: int
    observed_rate: Estimate
    predicted_rate: Estimate
    calibration_offset: Estimate
    calibration_slope: Estimate
    brier: Estimate
    brier_skill: Estimate
    threshold: Estimate
    sensitivity: Estimate
    precision: Estimate

    @classmethod
    def from_predictions(cls, predictions: BinaryPredictions, specificity: float) -> Self:
        negatives, positives = predictions.class_counts
        keys = [key for key, annotation in cls.__annotations__.items() if annotation is Estimate]
        estimates: dict[str, Any] = dict.fromkeys(
            keys,
            make_unknown_estimate(
                "it needs two rows, groups or clients that the model did not train on"
            ),
        )
        if predictions.unit_count > 1:
            estimates = RocCurve(predictions).estimate_operating_point(specificity)._asdict()
            estimates |= estimators.estimate_rates(predictions) | estimators.estimate_brier_scores(
                predictions
            )
            estimates["calibration_slope"] = estimators.estimate_calibration_slope(predictions)
        return cls(positives=positives, negatives=negatives, **{k: estimates[k] for k in keys})


class SplitCalibration(NamedTuple):
    """Metrics on held-out or on left-out rows.

    Each entry of `clients` has its own threshold, and `overall` has a single one for all rows.
    """

    overall: CalibrationMetrics
    clients: Sequence[CalibrationMetrics]
    calibration: Sequence[estimators.CalibrationBin]
    operating_points: Sequence[OperatingPoint]


def evaluate_calibration(log: CellLog, model: str, specificity: float) -> SplitCalibration | None:
    """Compute the metrics of the "final" or the "left-out" `model`, or None without row scores.

    Left-out or subsampled clients are a sample of a population, so the intervals of `overall`
    are then over clients.
    """
    scores = log.row_scores.get(RowScoreKey(log.cell.preamble.rounds, model), {})
    member_predictions = {
        member: BinaryPredictions.from_row_scores(log, member, member_scores)
        for member, member_scores in scores.items()
    }
    member_predictions = {
        member: part for member, part in member_predictions.items() if len(part.row)
    }
    if not member_predictions:
        return None
    pooled = BinaryPredictions.concatenate_clients(
        [*member_predictions.values()],
        clients_are_units=model == "left-out" or log.is_client_sample,
    )
    clients = [
        replace(
            CalibrationMetrics.from_predictions(part, specificity),
            name=log.cell.population.names[member],
        )
        for member, part in member_predictions.items()
    ]
    overall = CalibrationMetrics.from_predictions(pooled, specificity)
    if pooled.unit_count < 2:
        return SplitCalibration(overall, clients, [], [])
    points = map(
        RocCurve(pooled).estimate_operating_point, sorted({*_DEFAULT_SPECIFICITIES, specificity})
    )
    return SplitCalibration(
        overall, clients, estimators.compute_calibration_bins(pooled), [*points]
    )
