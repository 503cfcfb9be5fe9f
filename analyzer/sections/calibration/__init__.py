"""The report section on a binary classifier's calibration and decision thresholds.

All metrics come from the logged scores of rows that the model did not train on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from fedgap.analyzer.report.document import DocumentBlock, OmissionReason
from fedgap.analyzer.sections.base import AnalysisContext, Section
from fedgap.analyzer.sections.calibration import describe
from fedgap.analyzer.sections.calibration.metrics import (
    CalibrationMetrics,
    SplitCalibration,
    evaluate_calibration,
)
from fedgap.analyzer.sections.memorization import explain_missing_row_scores
from fedgap.analyzer.sections.new_clients.binary import BinarySection

_NOT_BINARY_REASON = (
    "they need two classes, since the logs hold only the probability of each row's own class. On a "
    "table, data.positive sets some classes against the rest"
)


@dataclass(frozen=True)
class CalibrationResult:
    """Metrics on participants' held-out rows and, if clients are drawn, on left-out clients."""

    positive: str | None = None
    specificity: float | None = None
    held_out: SplitCalibration | None = None
    left_out: SplitCalibration | None = None
    reason: str | None = None  # why the metrics are missing


@dataclass(frozen=True)
class CalibrationSection(Section):
    """Calibration, the Brier score and the sensitivity at `analysis.specificity`."""

    decisions: CalibrationResult

    @classmethod
    def from_context(cls, context: AnalysisContext) -> Self | None:
        log, cell = context.log, context.cell
        if "error" not in cell.description.metrics:
            return None
        if not (binary := context.get_section(BinarySection)):
            return cls(CalibrationResult(reason=_NOT_BINARY_REASON))
        positive, specificity = binary.binary.positive, cell.study.analysis.specificity
        if not cell.scored_rows:
            return cls(CalibrationResult(positive, reason=explain_missing_row_scores(log)))
        held_out, left_out = (
            evaluate_calibration(log.test_set or log, model, specificity)
            for model in ("final", "left-out")
        )
        if not held_out:
            return cls(CalibrationResult(positive, reason="no scored row was held out"))
        return cls(
            CalibrationResult(positive, specificity, held_out, left_out),
            notes=_build_notes(context, positive, held_out.overall),
        )

    def build_blocks(self) -> Iterator[DocumentBlock]:
        result = self.decisions
        if result.held_out and result.positive is not None and result.specificity:
            yield from describe.describe_calibration(
                result.positive, result.specificity, result.held_out, result.left_out
            )
        else:
            yield OmissionReason(
                f"Calibration, the Brier score and thresholds are not known: {result.reason}."
            )


def _build_notes(
    context: AnalysisContext, positive: str, overall: CalibrationMetrics
) -> Sequence[str]:
    notes, cell = [], context.cell
    classes = cell.population.details.get("target", {}).get("classes")
    if classes and overall.observed_rate.low > 0.7:
        notes.append(
            f"The positive class, “{positive}”, is the common one. For the sensitivity to "
            f"“{classes[0]}”, name that in data.positive."
        )
    if cell.description.loss == "other":
        notes.append(
            "Calibration reads the model's outputs as logits. Under a loss other than cross-entropy "
            "they may not be, though the sensitivity at a stated specificity still holds."
        )
    return notes
