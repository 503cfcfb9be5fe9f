"""Voting by random dictatorship."""

from typing import ClassVar

from fedgap.protocol.arrays import Doubles, Indices
from fedgap.protocol.config.components import Options
from fedgap.server.aggregators.base import Reply, RoundUpdates
from fedgap.server.aggregators.votes import sample_reply


class RandomVote(Options):
    """Broadcasts the vote of a uniformly chosen participant, regardless of n_k."""

    votes: ClassVar = True
    traits: ClassVar = ("memoryless", "time-invariant", "uniform")

    def compute_distribution(self, vote_counts: Indices) -> Doubles:
        """Return [case, model] P(u | v), from `vote_counts` [case, model]."""
        probabilities: Doubles = vote_counts / vote_counts.sum(axis=1, keepdims=True)
        return probabilities

    def step(self, state: None, updates: RoundUpdates) -> Reply:
        return sample_reply(self.compute_distribution, updates)
