"""Covering numbers at all radii, estimated from the mass of the balls around the points.

Around a point whose ε-ball has mass p, a cover needs 1/p balls per unit of mass. So the sum of 1 /
(points in the ball), excluding the sparsest fraction τ of the points, is the (ε, τ)-covering number
up to a constant factor, which does not affect a log-log slope.
"""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from fedgap.analyzer.dimension.geometry import iter_squared_distances
from fedgap.protocol.arrays import Doubles, Indices

# The bin index is a float's exponent and top three mantissa bits: no logarithm or sort is needed.
_BIN_SHIFT = 49
_FIRST_BIN, _LAST_BIN = np.array([2.0**-22, 2.0**44]).view(np.int64) >> _BIN_SHIFT
_RADII = np.sqrt((np.arange(_FIRST_BIN + 1, _LAST_BIN + 2) << _BIN_SHIFT).view(np.float64))
_RESAMPLE_COUNT = 30
_TAIL_CENTER_COUNT, _BULK_CENTER_COUNT, _PILOT_COUNT = 400, 1600, 256


@dataclass(frozen=True)
class BallCounts:
    """Point counts of the balls around sampled centers, in descending order at each radius."""

    radii: Doubles
    order: Indices  # [radius, rank] index of the center at that rank
    counts: Doubles  # [radius, rank] points in the ball, including the center
    distinct_counts: Doubles  # [radius, rank] `counts` divided by the center's multiplicity
    weights: Doubles  # [draw, center] sampling weights; draws after the first are bootstrapped
    distinct_point_count: float

    def estimate_covering_number(
        self, radius_index: int, tau: float, discount: float = 0
    ) -> Doubles:
        """Return [draw] the number of balls that cover all but a fraction `tau` of the mass.

        `discount` is subtracted from each ball's count of distinct points.
        """
        weights = self.weights[:, self.order[radius_index]]
        counts = self.counts[radius_index] * (1 - discount / self.distinct_counts[radius_index])
        covering_numbers: Doubles = _trim_weights(weights, tau) @ (1 / counts)
        return covering_numbers

    def find_finest_radius(self, tau: float, min_points: int) -> int:
        """Return the first radius index where 90% of the cover is in balls over `min_points`."""

        def is_populated(radius_index: int) -> bool:
            terms = self._compute_cover_terms(radius_index, tau)
            return bool(
                terms[self.distinct_counts[radius_index] <= min_points].sum() <= 0.1 * terms.sum()
            )

        return bisect_left(range(len(self.radii)), True, key=is_populated)

    def find_coarsest_radius(self, tau: float, ball_count: float) -> int:
        """Return the first radius index whose covering number is below `ball_count`."""
        indices = range(len(self.radii))
        return bisect_left(
            indices,
            True,
            key=lambda index: bool(self._compute_cover_terms(index, tau).sum() < ball_count),
        )

    def _compute_cover_terms(self, radius_index: int, tau: float) -> Doubles:
        """Return [rank] each center's contribution to the covering number."""
        weights = _trim_weights(self.weights[0, self.order[radius_index]], tau)
        terms: Doubles = weights / self.counts[radius_index]
        return terms


def _trim_weights(weights: Doubles, tau: float) -> Doubles:
    """Return `weights` [..., rank] with the last fraction `tau` of their sum removed."""
    cumulative = weights.cumsum(axis=-1)
    trimmed: Doubles = np.clip((1 - tau) * cumulative[..., -1:] - cumulative + weights, 0, weights)
    return trimmed


def count_ball_points(
    points: Doubles, duplicate_counts: Indices, generator: np.random.Generator
) -> BallCounts:
    """Count the points within each radius of a few thousand sampled centers.

    `duplicate_counts` [point] is the multiplicity of each point.
    """
    centers, weights = _sample_centers(points, generator)
    cumulative_counts = []
    for block in iter_squared_distances(points[centers], points):
        bins = block.view(np.int64)
        bins >>= _BIN_SHIFT
        bins -= _FIRST_BIN
        np.clip(bins, 0, len(_RADII) - 1, out=bins)
        cumulative_counts += [np.bincount(row, minlength=len(_RADII)).cumsum() for row in bins]
    counts = np.maximum(np.array(cumulative_counts).T, duplicate_counts[centers])
    radius_range = slice(int((counts.min(axis=1) < len(points)).sum()) + 1)
    order = np.argsort(-counts[radius_range], axis=1)
    counts = np.take_along_axis(counts[radius_range], order, axis=1).astype(np.float64)
    draws = np.vstack(
        [np.ones(len(centers)), generator.exponential(size=(_RESAMPLE_COUNT, len(centers)))]
    )
    distinct_counts = counts / duplicate_counts[centers][order]
    return BallCounts(
        _RADII[radius_range],
        order,
        counts,
        distinct_counts,
        draws * weights,
        (1 / duplicate_counts).sum(),
    )


def _sample_centers(points: Doubles, generator: np.random.Generator) -> tuple[Indices, Doubles]:
    """Return the indices of the centers, and their inverse inclusion probabilities.

    Every point of the far tail is included. The probability falls with the distance rank.
    """
    if len(points) <= _TAIL_CENTER_COUNT + _BULK_CENTER_COUNT:
        return np.arange(len(points)), np.ones(len(points))
    pilots = points[generator.choice(len(points), _PILOT_COUNT, replace=False)]
    pilot_distances = np.concatenate(
        [np.partition(block, 3)[:, 3].copy() for block in iter_squared_distances(points, pilots)]
    )
    ranks = np.arange(1, len(points) + 1)
    probabilities = np.clip(_TAIL_CENTER_COUNT / ranks, _BULK_CENTER_COUNT / len(points), 1)
    is_sampled = np.diff(np.floor(probabilities.cumsum() + generator.random()), prepend=0) > 0
    return np.argsort(-pilot_distances)[is_sampled], 1 / probabilities[is_sampled]
