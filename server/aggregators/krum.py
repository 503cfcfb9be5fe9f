"""Krum and Multi-Krum (Blanchard et al., 2017), as Flower's strategies of those names compute them."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from fedgap.protocol.arrays import Indices
from fedgap.protocol.config.components import Options
from fedgap.protocol.config.study import Count
from fedgap.server.aggregators.base import Reply, RoundUpdates


class Krum(Options):
    """Averages, with weights n_k, the `selected` updates that have the lowest scores.

    For n participants, an update's score is the sum of its squared distances to its
    n - `malicious` - 2 nearest neighbors.
    """

    traits: ClassVar = ("deterministic", "memoryless", "time-invariant", "uniform")

    malicious: int = Field(0, ge=0)
    selected: Count = 1

    @property
    def max_averaged_updates(self) -> int:
        return self.selected

    def count_tolerated(self, participant_counts: Indices) -> Indices:
        """An outlier's score must include a distance to an inlier, an inlier's score none to an
        outlier, and at least `selected` inliers must remain."""
        neighbor_counts = np.maximum(participant_counts - self.malicious - 2, 1)
        inlier_counts = np.maximum(neighbor_counts + 1, self.selected)
        tolerated_counts: Indices = np.minimum(neighbor_counts, participant_counts - inlier_counts)
        return tolerated_counts

    def step(self, state: None, round_updates: RoundUpdates) -> Reply:
        from scipy.spatial.distance import pdist, squareform

        step = np.zeros(round_updates.updates.shape[1:], np.float32)
        for federation in np.flatnonzero(round_updates.speakers):
            participants = np.flatnonzero(round_updates.weights[:, federation])
            updates, neighbor_count = (
                round_updates.updates[participants, federation],
                len(participants) - self.malicious - 2,
            )
            distances = np.sort(squareform(pdist(updates, "sqeuclidean")), axis=1)
            scores = distances[:, 1 : 1 + max(neighbor_count, 1)].sum(axis=1)
            best = np.argsort(scores, kind="stable")[: self.selected]
            step[federation] = np.average(
                updates[best], 0, round_updates.weights[participants[best], federation]
            )
        return Reply(step)
