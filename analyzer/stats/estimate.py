"""Point estimates with 95% confidence intervals."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scipy.special import stdtrit


@dataclass(frozen=True, slots=True)
class Estimate:
    """A value with its 95% confidence interval, or the `reason` why it cannot be estimated.

    With a `reason`, `value`, `low` and `high` are NaN, so every comparison with them is false.
    """

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    reason: str = ""
    at_least: float | None = (
        None  # These three are partial information that can accompany a `reason`.
    )
    at_most: float | None = None
    observed: float | None = None

    @property
    def is_known(self) -> bool:
        return not math.isnan(self.value)

    def apply_increasing(self, function: Callable[[float], float]) -> Estimate:
        """Return the estimate of a monotonically increasing `function` of this quantity."""
        if not self.is_known:
            return self
        return make_estimate(*map(function, (self.value, self.low, self.high)))

    def __str__(self) -> str:
        """Format the value and its interval, rounded to two significant digits of the half-width."""
        if not self.is_known:
            return self._format_without_value()
        value, below, above = self.value, self.value - self.low, self.high - self.value
        half_width = max(below, above)
        if half_width <= 1e-7 * abs(value):
            return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:,.6g}"
        decimals = 1 - math.floor(math.log10(float(f"{half_width:.2g}")))
        format_spec = f".{max(decimals, 0)}f" if -6 <= decimals <= 6 else ".3g"
        if math.isclose(below, above, rel_tol=0.2):
            return f"{value:{format_spec}} ± {half_width:{format_spec.replace('3g', '2g')}}"
        return f"{value:{format_spec}} [{self.low:{format_spec}}, {self.high:{format_spec}}]"

    def _format_without_value(self) -> str:
        lower_bound, upper_bound = self.at_least, self.at_most
        if self.observed is not None:
            return f"{self.observed:.3g} (no interval)"
        if lower_bound is None:
            return "n/a" if upper_bound is None else f"≤ {upper_bound:.3g}"
        return (
            f"≥ {lower_bound:.3g}"
            if upper_bound is None
            else f"{lower_bound:.3g} to {upper_bound:.3g}"
        )


ABSENT = Estimate()  # The default of a quantity that does not apply. Every output omits it.


def make_estimate(value: float, low: float, high: float) -> Estimate:
    """Return `value` with the interval [`low`, `high`], or an unknown estimate if any is not finite."""
    if not all(map(math.isfinite, (value, low, high))):
        return make_unknown_estimate("the estimate or its interval is not finite")
    return Estimate(float(value), float(low), float(high))


def make_exact_estimate(value: float) -> Estimate:
    """Return an estimate whose interval has zero width."""
    return make_estimate(value, value, value)


def make_unknown_estimate(reason: str) -> Estimate:
    """Return an estimate without a value. `reason` is a clause that says why."""
    return Estimate(reason=reason)


def compute_t_interval(
    value: float,
    standard_error: float,
    degrees_of_freedom: float,
    skewnesses: Sequence[float] = (),
    alpha: float = 0.05,
) -> Estimate:
    """Return a Student's t interval, widened for skewness.

    A risk is a mean of heavy-tailed losses, so the symmetric interval often lies below the true value.

    Args:
        value: The point estimate.
        standard_error: Its standard error.
        degrees_of_freedom: Below 1, the result is an unknown estimate.
        skewnesses: Candidate skewnesses of the estimate. The interval is extended to contain Hall's
            (1992) cubic correction for each.
        alpha: The probability that the interval excludes the true value.
    """
    if degrees_of_freedom < 1:
        return make_unknown_estimate(
            "too few replicates for an interval: raise replicates.datasets"
        )
    quantile = float(stdtrit(degrees_of_freedom, 1 - alpha / 2))
    quantiles = [quantile, -quantile]
    for coefficient in (skewness / 6 for skewness in skewnesses if abs(skewness) > 1e-8):
        quantiles += [
            (math.cbrt(1 + 6 * coefficient * (z - coefficient)) - 1) / (2 * coefficient)
            for z in quantiles[:2]
        ]
    return make_estimate(
        value, value - max(quantiles) * standard_error, value - min(quantiles) * standard_error
    )
