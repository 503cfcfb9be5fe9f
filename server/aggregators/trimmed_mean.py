"""The coordinate-wise trimmed mean (Yin et al., 2018), as Flower's FedTrimmedAvg computes it."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from fedgap.protocol.arrays import Indices
from fedgap.protocol.config.components import Options
from fedgap.server.aggregators.base import Reply, RoundUpdates


class TrimmedMean(Options):
    """The unweighted mean of n updates, without each coordinate's ⌊beta n⌋ extremes per side."""

    traits: ClassVar = ("deterministic", "memoryless", "time-invariant", "uniform")

    beta: float = Field(0.2, ge=0, lt=0.5)

    def count_tolerated(self, participant_counts: Indices) -> Indices:
        return (self.beta * participant_counts).astype(np.int64)

    def step(self, state: None, updates: RoundUpdates) -> Reply:
        return Reply(updates.compute_trimmed_mean(self.count_tolerated(updates.speakers)))
