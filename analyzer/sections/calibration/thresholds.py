"""The probability threshold for a target specificity, with its sensitivity and precision."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from fedgap.analyzer.sections.calibration.predictions import Z_95, BinaryPredictions
from fedgap.analyzer.stats.estimate import Estimate, make_estimate, make_unknown_estimate
from fedgap.protocol.arrays import Doubles

_MIN_TAIL_ROWS = 4  # negative rows needed on each side of a threshold to bound its interval


class OperatingPoint(NamedTuple):
    """A point of the ROC curve. Probabilities above `threshold` are classified as positive."""

    specificity: float
    threshold: Estimate
    sensitivity: Estimate
    precision: Estimate  # fraction of the predicted positives that are positive


class RocCurve:
    """The weighted empirical ROC curve of a set of predictions."""

    def __init__(self, predictions: BinaryPredictions) -> None:
        self._predictions, negative = predictions, ~predictions.positive
        self._negative_logits, logit_indices = np.unique(
            predictions.logit[negative], return_inverse=True
        )
        masses = np.bincount(logit_indices, predictions.weight[negative])
        self._cumulative_mass = np.append(
            0, np.cumsum(masses / masses.sum())
        )  # [logit + 1], from 0

    def estimate_operating_point(self, specificity: float) -> OperatingPoint:
        """Estimate the threshold, sensitivity and precision at `specificity`.

        The threshold is a quantile of the negative rows' probabilities. Its interval is Woodruff's
        (1952): the quantiles at the bounds of the specificity's interval. An error e in the
        specificity shifts the sensitivity by e times the curve's slope between those bounds.
        """
        predictions, positive = self._predictions, self._predictions.positive
        min_negatives = math.ceil(round(_MIN_TAIL_ROWS / min(specificity, 1 - specificity), 6))
        if predictions.class_counts[0] < min_negatives:
            unknown = make_unknown_estimate(
                f"a specificity of {100 * specificity:g}% needs {min_negatives:,} negative rows"
            )
            return OperatingPoint(specificity, unknown, unknown, unknown)
        threshold_logit, predicted_positive = self._apply_threshold(specificity)
        _, false_errors = predictions.compute_mean(predicted_positive, ~positive)
        # Tied predictions have zero error terms, so the binomial error is a lower limit.
        binomial_half_width = Z_95 * math.sqrt(
            specificity * (1 - specificity) / predictions.class_counts[0]
        )
        half_width = max(predictions.compute_half_width(false_errors), binomial_half_width / 2)
        bounds = max(specificity - half_width, 0), min(specificity + half_width, 1)
        (low, positive_at_low), (high, positive_at_high) = map(self._apply_threshold, bounds)
        threshold = make_estimate(*expit([threshold_logit, low, high]))
        if not predictions.class_counts[1]:
            unknown = make_unknown_estimate("no row is positive")
            return OperatingPoint(specificity, threshold, unknown, unknown)
        sensitivity, errors = predictions.compute_mean(predicted_positive, positive)
        errors -= (
            predictions.compute_mean(positive_at_low - positive_at_high, positive)[0]
            / (bounds[1] - bounds[0])
            * false_errors
        )
        rate, rate_errors = predictions.compute_mean(positive)
        true_positives, false_positives = rate * sensitivity, (1 - rate) * (1 - specificity)
        true_errors = rate * errors + sensitivity * rate_errors
        precision_errors = (
            false_positives * true_errors + true_positives * (1 - specificity) * rate_errors
        )
        return OperatingPoint(
            specificity,
            threshold,
            predictions.estimate_proportion(sensitivity, errors, positive),
            predictions.estimate_proportion(
                true_positives / (true_positives + false_positives),
                precision_errors / (true_positives + false_positives) ** 2,
                predicted_positive > 0,
            ),
        )

    def _apply_threshold(self, specificity: float) -> tuple[float, Doubles]:
        """Return the threshold's logit, and [prediction] the probability of a positive decision.

        Ties at the threshold are broken at random, so that the specificity is exact.
        """
        index = min(
            int(self._cumulative_mass[1:].searchsorted(specificity)), len(self._negative_logits) - 1
        )
        threshold_logit = self._negative_logits[index]
        mass_below, mass_including = self._cumulative_mass[index : index + 2]
        tie_probability = np.clip(
            (mass_including - specificity) / (mass_including - mass_below), 0, 1
        )
        return threshold_logit, (self._predictions.logit > threshold_logit) + tie_probability * (
            self._predictions.logit == threshold_logit
        )
