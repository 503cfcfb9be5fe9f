"""Statistics that carry their influence values, so that their combinations are paired."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from fedgap.analyzer.stats.estimate import Estimate, compute_t_interval, make_unknown_estimate
from fedgap.analyzer.stats.influence import NO_ROW_INFLUENCE, ErrorMoments, RowInfluence
from fedgap.protocol.arrays import Array, Doubles

MEAN_INDEX = -1  # Index of the mean over clients, which follows the clients' entries.
# The minimum skewness assumed for a mean over at most ten clients. In simulation, it gives 94%
# coverage if the risks are χ² with one degree of freedom, and 98% if they are normal.
_FEW_CLIENTS_SKEW = 0.38


def get_client_skew(client_count: int) -> float:
    """Return the minimum skewness assumed for a mean over `client_count` sampled clients."""
    return _FEW_CLIENTS_SKEW * 10 / max(client_count, 10)


class ValueRange(NamedTuple):
    """A priori constraints on a quantity."""

    low: float = -math.inf
    high: float = math.inf
    # A fraction of rows: its variance is positive even if all observed rows agree.
    is_proportion: bool = False
    # A mean over sampled clients: a small sample seldom includes the high-risk ones.
    is_over_clients: bool = False


UNBOUNDED = ValueRange()
NONNEGATIVE = ValueRange(0)
PROPORTION = ValueRange(0, 1, is_proportion=True)


@dataclass(frozen=True)
class Statistic:
    """An array of point estimates with their influence values.

    Attributes:
        value: [...] The point estimates.
        influence_values: [..., dataset] Each dataset's contribution to the error.
        degrees_of_freedom: Of the variance over datasets.
        dataset_clusters: [dataset] Labels. Datasets with the same label are dependent.
        row_influence: On a table, one item for each entry of `value`, which then has at most one axis.
        bounds: The range to which intervals are clipped. Arithmetic resets it.
    """

    value: Doubles
    influence_values: Doubles
    degrees_of_freedom: float
    dataset_clusters: Array | None = None
    row_influence: Sequence[RowInfluence] = ()
    bounds: ValueRange = UNBOUNDED

    @classmethod
    def from_mean(cls, values: Array, dataset_clusters: Array | None = None) -> Self:
        """Return the mean over the last axis of `values`, [..., dataset]."""
        count = values.shape[-1]
        value = values.mean(axis=-1, dtype=np.float64)
        influence = (values - value[..., None]) / math.sqrt(count * max(count - 1, 1))
        return cls(value, influence, count - 1, dataset_clusters)

    @classmethod
    def stack_with_mean(cls, parts: Sequence[Self]) -> Self:
        """Stack scalar statistics into [client + 1], ending with the mean of the finite ones."""
        known = [part for part in parts if np.isfinite(part.value)] or parts
        value = np.append([part.value for part in parts], np.mean([part.value for part in known]))
        mean_influence = np.mean([part.influence_values for part in known], axis=0)
        influence = np.vstack([np.array([part.influence_values for part in parts]), mean_influence])
        total = RowInfluence.from_sum([part.row_influence[0] for part in known])
        row_influence = [*(part.row_influence[0] for part in parts), total.scale_by(1 / len(known))]
        return replace(
            known[0], value=value, influence_values=influence, row_influence=row_influence
        )

    def __add__(self, other: Self) -> Self:
        longer, shorter = sorted((self, other), key=lambda part: -part.influence_values.shape[-1])
        padding = longer.influence_values.shape[-1] - shorter.influence_values.shape[-1]
        padded = np.pad(
            shorter.influence_values,
            [(0, 0)] * (shorter.influence_values.ndim - 1) + [(0, padding)],
        )
        row_influence = self.row_influence or other.row_influence
        if self.row_influence and other.row_influence:
            row_influence = [
                RowInfluence.from_sum(pair)
                for pair in zip(self.row_influence, other.row_influence, strict=True)
            ]
        degrees_of_freedom = min(self.degrees_of_freedom, other.degrees_of_freedom)
        return type(self)(
            self.value + other.value,
            longer.influence_values + padded,
            degrees_of_freedom,
            longer.dataset_clusters,
            row_influence,
        )

    def __sub__(self, other: Self) -> Self:
        return self + other * -1.0

    def __mul__(self, factor: ArrayLike) -> Self:
        scale = np.asarray(factor, np.float64)
        scales = np.broadcast_to(scale, len(self.row_influence)) if self.row_influence else ()
        row_influence = [
            part.scale_by(part_scale)
            for part, part_scale in zip(self.row_influence, scales, strict=True)
        ]
        return type(self)(
            self.value * scale,
            self.influence_values * scale[..., None],
            self.degrees_of_freedom,
            self.dataset_clusters,
            row_influence,
        )

    def __getitem__(self, index: Any) -> Self:
        row_influence = self.row_influence and (
            self.row_influence[index] if isinstance(index, slice) else [self.row_influence[index]]
        )
        return replace(
            self,
            value=np.asarray(self.value[index]),
            influence_values=self.influence_values[index],
            row_influence=row_influence,
        )

    def apply_delta_method(self, value: float, gradient: Doubles) -> Self:
        """Return the statistic of a smooth function of the entries, from its `value` and `gradient`."""
        parts = [
            part.scale_by(derivative)
            for part, derivative in zip(self.row_influence, gradient, strict=False)
        ]
        row_influence = [RowInfluence.from_sum([NO_ROW_INFLUENCE, *parts])] if parts else ()
        return type(self)(
            np.asarray(value),
            gradient @ self.influence_values,
            self.degrees_of_freedom,
            self.dataset_clusters,
            row_influence,
        )

    def attach_bounds(self, bounds: ValueRange) -> Self:
        return replace(self, bounds=bounds)

    def drop_row_influence(self) -> Self:
        """Return a copy whose intervals are conditional on this table's rows."""
        return replace(self, row_influence=())

    def compute_moments(self) -> ErrorMoments:
        """Return the error moments of a scalar statistic.

        With too few datasets to estimate their variance, the row influence values include it.
        """
        influence, degrees_of_freedom = self.influence_values, self.degrees_of_freedom
        if self.dataset_clusters is not None:
            cluster_totals = np.bincount(
                np.unique(self.dataset_clusters, return_inverse=True)[1], influence
            )
            degrees_of_freedom = min(degrees_of_freedom, len(cluster_totals) - 1)
            influence = cluster_totals.astype(float) * math.sqrt(
                len(cluster_totals) / max(len(cluster_totals) - 1, 1)
            )
        dataset_moments = ErrorMoments.from_influence(influence, influence, degrees_of_freedom)
        if not self.row_influence or not (unit_count := len(self.row_influence[0].unit_ids)):
            # Few datasets underestimate the skewness. The factor is from simulation.
            return dataset_moments._replace(
                third_moment=dataset_moments.third_moment
                * (1 + 8 / max(degrees_of_freedom + 1, 16))
            )
        row_moments = self.row_influence[0].compute_moments()
        if self.bounds.is_proportion:  # As if two more rows had the opposite outcome.
            row_moments = row_moments._replace(
                variance=max(row_moments.variance, 2 / (unit_count + 2) ** 2)
            )
        return (
            row_moments.add_independent(dataset_moments)
            if self.degrees_of_freedom >= 1
            else row_moments
        )

    def to_estimate(self, comparisons: int = 1) -> Estimate:
        """Return a scalar statistic's value and confidence interval.

        Args:
            comparisons: The number of intervals that must hold simultaneously (Bonferroni).
        """
        moments, (low, high, _, is_over_clients) = self.compute_moments(), self.bounds
        unit_count = len(self.row_influence[0].unit_ids) if self.row_influence else 0
        if unit_count == 1:
            return make_unknown_estimate("it is based on a single row, group or client")
        skewnesses = (
            moments.skewness,
            get_client_skew(unit_count) if is_over_clients and unit_count else 0,
        )
        standard_error, alpha = math.sqrt(moments.variance), 0.05 / comparisons
        estimate = compute_t_interval(
            float(self.value), standard_error, moments.degrees_of_freedom, skewnesses, alpha
        )
        return estimate.apply_increasing(lambda number: min(max(number, low), high))
