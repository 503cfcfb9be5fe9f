"""The bounds on J from a mismatched hypothesis test: Theorems 18 and 22 of [B].

The sets in the lower bound are those of (103) and (196); (95) misprints them.
"""

from typing import NamedTuple

import numpy as np

from fedgap.protocol.arrays import Doubles
from fedgap.protocol.errors import InputError


class Bounds(NamedTuple):
    """lower ≤ J ≤ upper, each with the threshold γ that gives it."""

    lower: float
    upper: float
    lower_threshold: float
    upper_threshold: float


def compute_j_bounds(
    ratios: Doubles, product: Doubles, joint: Doubles, threshold: float | None
) -> Bounds:
    """Return the bounds on J from log-likelihood `ratios` and two distributions, all [pair].

    If `threshold` is None, each bound uses its best γ > 0. The bounds are linear in γ between two
    consecutive ratios, so the best γ is at a ratio or just above one.
    """
    if threshold is not None and not 0 < threshold < np.inf:
        raise InputError(f"The threshold γ must be positive, not {threshold}.")
    min_ratio, max_ratio = ratios.min(), ratios.max()
    order = np.flatnonzero(ratios > 0)
    order = order[np.argsort(ratios[order])]
    sorted_ratios = ratios[order]
    tails = [
        np.append(np.cumsum(probabilities[order[::-1]])[::-1], 0)
        for probabilities in (product, joint)
    ]

    def find_tightest(gamma: Doubles, set_starts: slice | np.ndarray) -> Bounds:
        """`set_starts` is the index in `sorted_ratios` at which each set A_γ starts."""
        in_product, in_joint = (tail[set_starts] for tail in tails)
        upper = (max_ratio - gamma) * in_product + (gamma - min_ratio) * (1 - in_joint)
        lower = (min_ratio - gamma) * (1 - in_product) + (gamma - max_ratio) * in_joint
        lower_index, upper_index = lower.argmax(), upper.argmin()
        return Bounds(
            float(lower[lower_index]),
            float(upper[upper_index]),
            float(gamma[lower_index]),
            float(gamma[upper_index]),
        )

    if threshold is not None:
        return find_tightest(np.array([threshold]), np.searchsorted(sorted_ratios, [threshold]))
    distinct = np.flatnonzero(np.diff(sorted_ratios, prepend=0))
    above = np.nextafter(np.append(0, sorted_ratios[distinct]), np.inf)
    starts = np.concatenate([distinct, distinct, [len(sorted_ratios)]])
    return find_tightest(np.concatenate([sorted_ratios[distinct], above]), starts)
