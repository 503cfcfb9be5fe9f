"""The entropic dimension and the Minkowski slope (Chakraborty and Bartlett, Definition 6).

Along τ = ε^α, the slope of log N(ε, τ) is the slope in log 1/ε at fixed τ, plus α times the slope
in log 1/τ at fixed ε. Fitting them separately makes the result independent of the unit of ε.
"""

from typing import NamedTuple

import numpy as np

from fedgap.analyzer.dimension.covering import BallCounts
from fedgap.analyzer.stats.estimate import Estimate, make_estimate, make_unknown_estimate
from fedgap.protocol.arrays import Doubles

_BULK_TAU, _CHECK_TAU = 0.1, 0.02  # the τ at which the slope in ε is fitted, and checked
_MIN_BALL_COUNT = 8
_MIN_RADIUS_RATIO = 1.75
_MAX_RELATIVE_HALF_WIDTH = 0.4  # of an interval, as a fraction of its value
_MIN_BALL_POINTS, _MIN_TAIL_BALL_POINTS = 4, 16  # more in the tail, where noise affects ranks


class FittedSlope(NamedTuple):
    """A slope [draw], with bounds on its systematic error. Draws after the first are resampled."""

    draws: Doubles
    lower_margin: float
    upper_margin: float


class UnresolvedError(Exception):
    """The points do not determine a slope."""


def estimate_entropic_dimension(balls: BallCounts, alpha: float) -> Estimate:
    """Estimate the α-entropic dimension."""
    try:
        bulk = _fit_radius_slope(balls, _BULK_TAU)
        tail = _fit_tail_slope(balls, bulk.draws[0])
        return _to_estimate(
            FittedSlope(
                bulk.draws + alpha * tail.draws,
                bulk.lower_margin + alpha * tail.lower_margin,
                bulk.upper_margin
                + alpha * tail.upper_margin
                + _compute_slope_increase(balls, bulk),
            )
        )
    except UnresolvedError as error:
        return make_unknown_estimate(f"unresolved: {error}")


def estimate_minkowski_slope(balls: BallCounts) -> Estimate:
    """Estimate the log-log slope of the number of balls that cover all points."""
    try:
        _to_estimate(_fit_radius_slope(balls, _BULK_TAU))
    except UnresolvedError as error:
        return make_unknown_estimate(f"unresolved: {error}")
    try:
        return _to_estimate(_fit_radius_slope(balls, 0))
    except UnresolvedError:
        return make_unknown_estimate(
            "unresolved: outlying points need a ball each, as if there were no bound"
        )


def _to_estimate(slope: FittedSlope) -> Estimate:
    # Three standard errors, not two: resampling the centers omits their correlated error.
    value, noise = slope.draws[0], 3 * slope.draws[1:].std(ddof=1)
    low, high = max(value - slope.lower_margin - noise, 0), value + slope.upper_margin + noise
    if not 0 < high - low < 2 * _MAX_RELATIVE_HALF_WIDTH * value:
        raise UnresolvedError("the slope has not settled at the scales that these points reach")
    return make_estimate(value, low, high)


def _compute_slope_increase(balls: BallCounts, bulk: FittedSlope) -> float:
    """Return how much steeper the slope is at a smaller τ.

    It is steeper if a component of low mass has a higher dimension.
    """
    try:
        return max(0.0, _fit_radius_slope(balls, _CHECK_TAU).draws[0] - bulk.draws[0])
    except UnresolvedError:
        return 0.0


def _fit_radius_slope(balls: BallCounts, tau: float) -> FittedSlope:
    """Fit the slope in log 1/ε at the finest scales.

    A long range of radii is used, unless a short one has under a third of its uncertainty.
    """
    start, best = balls.find_finest_radius(tau, _MIN_BALL_POINTS), None
    for growth in (500, 50) if start < len(balls.radii) else ():
        min_ball_count = max(
            _MIN_BALL_COUNT, balls.estimate_covering_number(start, tau)[0] / growth
        )
        stop = balls.find_coarsest_radius(tau, min_ball_count)
        if stop <= start or balls.radii[stop - 1] < _MIN_RADIUS_RATIO * balls.radii[start]:
            break
        radius_indices = range(start, stop, 1 + (stop - start) // 24)
        covering_numbers = np.array(
            [balls.estimate_covering_number(index, tau) for index in radius_indices]
        )
        # Ranking selects balls whose counts are high by chance. That lowers the covering number by
        # a fraction 2τ / sqrt(count) where the density is flat, and not at all where it is steep.
        selection_bias = 2 * tau * np.sqrt(covering_numbers / balls.distinct_point_count)
        steep = _fit_limit_slope(balls.radii[radius_indices], np.log(covering_numbers))
        flat = _fit_limit_slope(
            balls.radii[radius_indices], np.log(covering_numbers) + selection_bias
        )
        uncertainty = (
            max(steep.upper_margin, flat.upper_margin) + abs(flat.draws[0] - steep.draws[0]) / 2
        )
        slope = FittedSlope((steep.draws + flat.draws) / 2, uncertainty, uncertainty)
        if best is None or slope.upper_margin < best.upper_margin / 3:
            best = slope
    if best is None:
        raise UnresolvedError(
            "no range of scales has both many balls and many points in each; "
            "that takes more distinct points, or a lower dimension"
        )
    return best


def _fit_limit_slope(radii: Doubles, log_covers: Doubles) -> FittedSlope:
    """Extrapolate the slope of `log_covers` [radius, draw] to ε → 0.

    A boundary biases the curve in proportion to ε, and curvature or a smooth density in proportion
    to ε². The value lies between those two fits. The correction and residuals add to the margins.
    """
    scales = -np.log(radii)

    def fit_slope(rows: slice, *corrections: Doubles) -> tuple[Doubles, Doubles]:
        design = np.column_stack([scales, np.ones(len(radii)), *corrections])[rows]
        coefficients = np.linalg.lstsq(design, log_covers[rows])[0]
        return coefficients[0], log_covers[rows, 0] - design @ coefficients[:, 0]

    relative = radii / radii[-1]
    (boundary, residuals), (smooth, _) = (
        fit_slope(slice(None), relative**power) for power in (1, 2)
    )
    finer, _ = fit_slope(slice(len(radii) // 2 + 1))
    draws = (2 * boundary + smooth) / 3
    uncertainty = (
        abs(draws[0] - finer[0])
        + abs(boundary[0] - smooth[0]) / 2
        + np.ptp(residuals) / np.ptp(scales)
    )
    return FittedSlope(draws, uncertainty, uncertainty)


def _fit_tail_slope(balls: BallCounts, dimension: float) -> FittedSlope:
    """Fit the slope in log 1/τ, which is 1/γ for a Pareto tail and 0 for a bounded set.

    N = a τ^-g + b, so g is estimated from the balls added by each halving of τ (as in Pickands,
    1975). A light tail, such as a Gaussian's, has an apparent exponent that decays as 1 / log(1/τ),
    so the true g may be lower.
    """
    tau = min(max(300 / balls.distinct_point_count, 0.003), 0.03)
    exponents: list[Doubles] = []
    taus = []
    while tau < 0.13 and len(exponents) < 3:
        radius_index = balls.find_finest_radius(tau, _MIN_TAIL_BALL_POINTS)
        if radius_index < len(balls.radii):
            # Among centers ranked by Poisson counts, one with j neighbors lies where the mean
            # count is about j + 0.4, not j + 1.
            at_tau, at_2tau, at_4tau = (
                balls.estimate_covering_number(radius_index, tau * factor, 0.6)
                for factor in (1, 2, 4)
            )
            if at_4tau[0] >= 3:
                exponents.append(
                    np.log2([(at_tau - at_2tau) / (at_2tau - at_4tau), at_tau / at_2tau])
                )
                taus.append(tau)
                tau *= 2
                continue
        tau *= 1.3
    if not exponents:
        raise UnresolvedError("too few points lie in the tail to show how fast it thins out")
    added, total = np.mean(exponents, axis=0)
    draws = np.clip(added, 0, total)
    light_tail_slope = (dimension / 2 + 1) / -np.log(2 * np.mean(taus))
    return FittedSlope(draws, min(draws[0], light_tail_slope), draws[0] / 10)
