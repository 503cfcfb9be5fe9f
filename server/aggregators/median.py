"""The coordinate-wise median (Yin et al., 2018)."""

from typing import ClassVar

from fedgap.protocol.arrays import Indices
from fedgap.protocol.config.components import Options
from fedgap.server.aggregators.base import Reply, RoundUpdates


class Median(Options):
    """The unweighted median of the participants' updates."""

    traits: ClassVar = ("deterministic", "memoryless", "time-invariant", "uniform")

    def count_tolerated(self, participant_counts: Indices) -> Indices:
        return (participant_counts - 1) // 2

    def step(self, state: None, updates: RoundUpdates) -> Reply:
        return Reply(updates.compute_median())
