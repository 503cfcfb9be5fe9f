"""Plurality voting."""

from typing import ClassVar

import numpy as np

from fedgap.protocol.arrays import Doubles, Indices
from fedgap.protocol.config.components import Options
from fedgap.server.aggregators.base import Reply, RoundUpdates
from fedgap.server.aggregators.votes import sample_reply


class Plurality(Options):
    """Broadcasts the model with the most votes. A tie goes to the lowest index."""

    votes: ClassVar = True
    traits: ClassVar = ("deterministic", "memoryless", "time-invariant", "uniform")

    def compute_distribution(self, vote_counts: Indices) -> Doubles:
        """Return [case, model] P(u | v), from `vote_counts` [case, model]."""
        winners = np.equal.outer(vote_counts.argmax(axis=1), np.arange(vote_counts.shape[1]))
        return np.asarray(winners, np.float64)

    def step(self, state: None, updates: RoundUpdates) -> Reply:
        return sample_reply(self.compute_distribution, updates)
