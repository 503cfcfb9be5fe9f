"""Estimates of information terms, with confidence intervals that include a bound on the bias."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from fedgap.analyzer.stats.estimate import Estimate, make_estimate
from fedgap.analyzer.stats.statistic import Statistic
from fedgap.analyzer.theory.thresholds import Bounds

_MAX_RELATIVE_BIAS, _MAX_BIAS_NATS = 0.1, 0.02


@dataclass(frozen=True)
class InformationTerm:
    """One term of G = λ (I + L + J): a statistic, or the reason that it is unavailable.

    A sum of terms is paired by dataset, adds their bias bounds, and keeps the first reason.
    """

    statistic: Statistic | None = None
    bias_bound: float = 0.0  # the interval is widened by this on each side
    reason: str = ""
    at_least: float | None = None  # with `at_most`, bounds a term that has no statistic
    at_most: float | None = None

    @classmethod
    def from_reason(cls, reason: str, at_least: float = 0, at_most: float = math.inf) -> Self:
        """Return an unavailable term, with any bounds that the logs support."""
        lower_bound = at_least if 0 < at_least < math.inf else None
        return cls(None, 0, reason, lower_bound, at_most if at_most < math.inf else None)

    def __add__(self, other: Self) -> Self:
        if self.statistic is None or other.statistic is None:
            return type(self)(reason=self.reason or other.reason)
        return type(self)(self.statistic + other.statistic, self.bias_bound + other.bias_bound)

    def __sub__(self, other: Self) -> Self:
        return self + other * -1.0

    def __mul__(self, factor: float) -> Self:
        if self.statistic is None:
            return type(self)(reason=self.reason)
        return type(self)(self.statistic * factor, self.bias_bound * abs(factor))

    @property
    def value(self) -> float:
        return math.nan if self.statistic is None else float(self.statistic.value)

    @property
    def limits(self) -> tuple[float, float]:
        """The confidence interval or, for an unavailable term, its possibly infinite bounds."""
        if (estimate := self.to_estimate(signed=True)).is_known:
            return estimate.low, estimate.high
        return self.at_least or -math.inf, math.inf if self.at_most is None else self.at_most

    @property
    def is_unreliable(self) -> bool:
        """Whether the term is unavailable, or its bias bound is too large to report a value."""
        return not self.bias_bound <= _MAX_RELATIVE_BIAS * abs(self.value) + _MAX_BIAS_NATS

    def add_bias_bound(self, bias_bound: float) -> Self:
        """Return a copy whose interval is wider by `bias_bound` on each side."""
        return replace(self, bias_bound=self.bias_bound + bias_bound)

    def to_estimate(self, signed: bool = False) -> Estimate:
        """Return the value and the widened interval, clipped at 0 unless `signed`."""
        if self.statistic is None:
            return Estimate(reason=self.reason, at_least=self.at_least, at_most=self.at_most)
        estimate = self.statistic.to_estimate()
        if not estimate.is_known:
            return estimate
        ends = estimate.value, estimate.low - self.bias_bound, estimate.high + self.bias_bound
        return make_estimate(*(ends if signed else (max(end, 0.0) for end in ends)))


class InformationMeasures(NamedTuple):
    """The mutual and lautum information between a model and data."""

    mutual: InformationTerm
    lautum: InformationTerm
    total: InformationTerm  # I + L, which can be known when neither is

    @classmethod
    def from_reason(cls, reason: str) -> Self:
        return cls(*[InformationTerm.from_reason(reason)] * 3)


class TriangleEstimates(NamedTuple):
    """The squared sides of Figures 3 and 4: scaled_gap + own = to_marginal + marginal_to_gibbs."""

    support: str | None  # "law", or None if a side is unknown; all then have its reason
    scaled_gap: Estimate
    own: Estimate
    to_marginal: Estimate
    marginal_to_gibbs: Estimate
    hypotenuse: Estimate

    @classmethod
    def from_terms(
        cls, gap: InformationTerm, to_marginal: InformationTerm, to_gibbs: InformationTerm
    ) -> Self:
        """Build the sides from the scaled `gap`, I and the marginal's divergence to Gibbs."""
        hypotenuse = to_marginal + to_gibbs
        if hypotenuse.reason:
            return cls(None, *[hypotenuse.to_estimate()] * 5)
        sides = (hypotenuse - gap, to_marginal, to_gibbs, hypotenuse)
        return cls("law", gap.to_estimate(signed=True), *(side.to_estimate() for side in sides))

    @property
    def is_known(self) -> bool:
        return self.own.is_known and self.scaled_gap.is_known


@dataclass(frozen=True)
class FamilyEstimates:
    """The data-dependent or model-dependent terms, as defined in the manual."""

    parameter: float
    mutual_information: Estimate
    lautum_information: Estimate
    mutual_plus_lautum: Estimate
    j: Estimate
    divergence_to_own_gibbs: Estimate
    divergence_to_other_gibbs: Estimate
    triangle: TriangleEstimates

    @classmethod
    def from_measures(
        cls,
        parameter: float,
        measures: InformationMeasures,
        j: InformationTerm,
        triangle: TriangleEstimates,
    ) -> Self:
        mutual, lautum, total = (term.to_estimate() for term in measures)
        sides = triangle.own, triangle.hypotenuse
        return cls(
            float(parameter), mutual, lautum, total, j.to_estimate(signed=True), *sides, triangle
        )


@dataclass(frozen=True)
class FiniteFamilyEstimates(FamilyEstimates):
    """The terms for table models, with the sample's bounds on J (Theorems 18 and 22)."""

    j_bounds: Bounds | None
