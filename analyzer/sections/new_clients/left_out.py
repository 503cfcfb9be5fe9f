"""Risks of each client of a table, as a participant and when left out."""

from collections.abc import Sequence

import numpy as np

from fedgap.analyzer.estimators.cross_evaluation import RiskMatrices
from fedgap.analyzer.estimators.gaps import GapEstimator
from fedgap.analyzer.estimators.members import MemberEstimates
from fedgap.analyzer.estimators.row_risks import compute_row_influence, compute_row_means
from fedgap.analyzer.stats.influence import NO_ROW_INFLUENCE
from fedgap.analyzer.stats.statistic import Statistic, ValueRange
from fedgap.protocol.arrays import Doubles
from fedgap.protocol.log.row_tables import RowScoreKey


def compute_member_statistics(
    gaps: GapEstimator, errors: GapEstimator | None
) -> dict[str, list[Statistic]]:
    """Return [member] statistics for each field of `LeftOutMember`.

    `gaps` estimates the loss, and `errors` the error rate if the model is a classifier.
    """
    loss = MemberRiskEstimator(gaps)
    statistics = {
        "train_risk": loss.build_statistics(
            MemberEstimates.estimate_in_sample(gaps.log, loss.train_matrices), "in", None
        ),
        "held_out_risk": loss.build_statistics(
            MemberEstimates.estimate_in_sample(gaps.log, gaps.get_risk_matrices("held-out")),
            "out",
            None,
        ),
        "test_risk": loss.estimate_left_out(loss.train_matrices, "left-out"),
        "gap": loss.estimate_left_out(loss.train_matrices, "left-out", "in"),
        "out_of_sample_gap": loss.estimate_left_out(gaps.compute_train_minus_extra(), "out", "in"),
        "participation_gap": loss.estimate_left_out(
            gaps.get_risk_matrices("held-out"), "left-out", "out"
        ),
    }
    if gaps.constant:
        statistics["constant_test_risk"] = loss.estimate_left_out(
            gaps.compute_constant_matrices(), "constant"
        )
    if errors:
        error = MemberRiskEstimator(errors)
        statistics["train_error"] = error.build_statistics(
            MemberEstimates.estimate_in_sample(gaps.log, error.train_matrices), "in", None
        )
        statistics["test_error"] = error.estimate_left_out(error.train_matrices, "left-out")
        statistics["error_gap"] = error.estimate_left_out(error.train_matrices, "left-out", "in")
        if errors.constant:
            statistics["constant_test_error"] = error.estimate_left_out(
                errors.compute_constant_matrices(), "constant"
            )
    return statistics


class MemberRiskEstimator:
    """Estimates each member's risks from the risk matrices, with row influence from row scores.

    A `condition` selects a row's scores: "in" or "out" of the training set, with its client
    "left-out", or under the "constant" predictor.
    """

    def __init__(self, gaps: GapEstimator) -> None:
        self._gaps, self._log, self.train_matrices = gaps, gaps.log, gaps.get_risk_matrices("train")

    def estimate_left_out(
        self, matrices: Sequence[RiskMatrices], condition: str, baseline: str | None = None
    ) -> list[Statistic]:
        """Return [member] risks when left out, minus the diagonal's if `baseline` is set."""
        return self.build_statistics(
            MemberEstimates.estimate_left_out(self._log, matrices, baseline is not None),
            condition,
            baseline,
        )

    def estimate_excess_over_constant(self) -> list[Statistic]:
        """Return [member] the test risk minus that of the constant predictor."""
        pairs = zip(self.train_matrices, self._gaps.compute_constant_matrices(), strict=True)
        differences = [
            model._replace(risks=model.risks - constant.risks) for model, constant in pairs
        ]
        return self.build_statistics(
            MemberEstimates.estimate_left_out(self._log, differences), "left-out", "constant"
        )

    def build_statistics(
        self, estimates: MemberEstimates, condition: str, baseline: str | None
    ) -> list[Statistic]:
        """Return [member] statistics for the rows' scores in `condition` minus `baseline`."""
        bounds: ValueRange = self._gaps.gap_bounds if baseline else self._gaps.risk_bounds
        if member_risks := self._gaps.member_risks:
            risks = member_risks.members[condition]
            if baseline:
                risks = [a - b for a, b in zip(risks, member_risks.members[baseline], strict=True)]
            return [risk.attach_bounds(bounds) for risk in risks]
        statistics = []
        for member, _ in enumerate(estimates.values):
            rows = self._compute_row_means(member, condition) - (
                self._compute_row_means(member, baseline) if baseline else 0
            )
            influence = (
                compute_row_influence(self._log, member, rows)
                if np.ndim(rows)
                else NO_ROW_INFLUENCE
            )
            statistics.append(estimates.get_statistic(member, influence).attach_bounds(bounds))
        return statistics

    def _compute_row_means(self, member: int, condition: str) -> Doubles | float:
        """Return [2, row] means over the even and the odd datasets, or NaN without scores."""
        log, metric = self._log, self._gaps.metric
        if condition == "constant":
            scored = log.cell.scored_rows and member in log.row_metadata
            return (
                log.row_metadata[member].get_constant_scores(metric).astype(np.float64)
                if scored
                else np.nan
            )
        score_key = RowScoreKey(
            log.cell.preamble.rounds, condition if condition == "left-out" else "final"
        )
        if not (scores := log.row_scores.get(score_key, {}).get(member)):
            return np.nan
        return compute_row_means(log, scores, metric, scores.trained == (condition == "in"))[1:]
