"""Estimators of the Brier score and of calibration: overall, as a slope, and in bins.

p is the predicted probability of the positive class. y is 1 for a positive row and 0 otherwise.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from fedgap.analyzer.sections.calibration.predictions import MIN_GROUP_COUNT, BinaryPredictions
from fedgap.analyzer.stats.estimate import Estimate, make_unknown_estimate
from fedgap.analyzer.stats.statistic import ValueRange

_TOO_FEW_ROWS_REASON = f"it needs {MIN_GROUP_COUNT} rows of each class, no two of them in one group"
_MAX_BINS, _MAX_NEWTON_STEPS = 10, 50


class CalibrationBin(NamedTuple):
    """One quantile bin: its mean predicted probability and its observed positive rate."""

    predicted: float
    observed: Estimate


def estimate_rates(predictions: BinaryPredictions) -> dict[str, Estimate]:
    """Estimate the means of y, of p, and of y - p ("calibration in the large")."""
    y, p = predictions.positive, predictions.probability
    return {
        "observed_rate": predictions.estimate_proportion(
            *predictions.compute_mean(y), np.ones_like(y)
        ),
        "predicted_rate": predictions.build_statistic(*predictions.compute_mean(p))
        .attach_bounds(ValueRange(0, 1))
        .to_estimate(),
        "calibration_offset": predictions.estimate_bounded_mean(
            *predictions.compute_mean(y - p), low=-1
        ),
    }


def estimate_brier_scores(predictions: BinaryPredictions) -> dict[str, Estimate]:
    """Estimate the Brier score B, the mean of (p - y)², and its skill score.

    The skill is 1 - B / (r (1 - r)), where r is the mean of y. It is 0 for the constant
    prediction r, and 1 for a perfect model.
    """
    score, errors = predictions.compute_mean((predictions.probability - predictions.positive) ** 2)
    skill = make_unknown_estimate(_TOO_FEW_ROWS_REASON)
    if predictions.minority_group_count >= MIN_GROUP_COUNT:
        rate, rate_errors = predictions.compute_mean(predictions.positive)
        constant_score = rate * (1 - rate)
        skill_errors = (
            score / constant_score * (1 - 2 * rate) * rate_errors - errors
        ) / constant_score
        statistic = predictions.build_statistic(1 - score / constant_score, skill_errors)
        skill = statistic.attach_bounds(ValueRange(high=1)).to_estimate()
    return {"brier": predictions.estimate_bounded_mean(score, errors, low=0), "brier_skill": skill}


def estimate_calibration_slope(predictions: BinaryPredictions) -> Estimate:
    """Estimate Cox's (1958) calibration slope b in the model logit P(y = 1) = a + b logit p.

    The interval uses the sandwich estimator: the inverse Hessian times each prediction's score.
    """
    if predictions.minority_group_count < MIN_GROUP_COUNT:
        return make_unknown_estimate(_TOO_FEW_ROWS_REASON)
    y, weight, logit = predictions.positive, predictions.weight, predictions.logit
    if logit[y].min() >= logit[~y].max() or logit[y].max() <= logit[~y].min():
        return make_unknown_estimate(
            "the classes' probabilities do not overlap, so no slope fits them"
        )
    scale = logit.std()
    inputs = np.stack([np.ones_like(logit), (logit - logit.mean()) / scale])
    rate = np.average(y, weights=weight)
    coefficients, best_loss = np.array([np.log(rate / (1 - rate)), 0]), np.inf
    step = np.zeros(2)
    for _ in range(_MAX_NEWTON_STEPS):  # a step that raises the loss is halved
        logits = np.einsum("i,ip->p", coefficients + step, inputs)
        loss = (weight * np.logaddexp(0, np.where(y, -logits, logits))).sum()
        if loss > best_loss * (1 + 1e-12):
            step /= 2
            continue
        coefficients, best_loss, fitted = coefficients + step, loss, expit(logits)
        inverse_hessian = np.linalg.pinv(
            np.einsum("ip,jp->ij", inputs * weight * fitted * (1 - fitted), inputs)
        )
        errors = np.einsum("ij,jp->ip", inverse_hessian, inputs * weight * (y - fitted))
        if np.abs(step := errors.sum(axis=1)).max() < 1e-6:
            return predictions.build_statistic(
                coefficients[1] / scale, errors[1] / scale
            ).to_estimate()
    return make_unknown_estimate("the fit of the slope did not converge")


def compute_calibration_bins(predictions: BinaryPredictions) -> list[CalibrationBin]:
    """Return 2 to 10 quantile bins, with about 5 minority-class rows in each."""
    bin_count = min(max(predictions.minority_group_count // 5, 2), _MAX_BINS)
    edges = np.quantile(predictions.logit, np.arange(1, bin_count) / bin_count)
    bin_indices = edges.searchsorted(predictions.logit)
    return [
        CalibrationBin(
            predictions.compute_mean(predictions.probability, mask)[0],
            predictions.estimate_proportion(
                *predictions.compute_mean(predictions.positive, mask), mask
            ),
        )
        for mask in (bin_indices == bin_index for bin_index in np.unique(bin_indices))
    ]
