"""The input, output and interface of an aggregator. It never sees data, losses or metrics."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fedgap.protocol.arrays import Doubles, Floats, Indices, Keys


@dataclass(frozen=True)
class RoundUpdates:
    """One round's decoded uplink, for a block of independent federations.

    For an `anonymous` aggregator, the rows of nonparticipants may be omitted.
    """

    round: int
    updates: Floats  # [client, federation, parameter]: changes to the model, or votes
    weights: Floats  # [client, federation]: n_k over the participants' total; 0 for the others
    keys: Keys  # [federation]

    def average(self) -> Floats:
        """Return [federation, parameter] the weighted mean of the updates."""
        mean: Floats = np.einsum("kf,kfp->fp", self.weights, self.updates)
        return mean

    def compute_trimmed_mean(self, trim_counts: Indices) -> Floats:
        """Return [federation, parameter] each coordinate's trimmed mean over the participants.

        The mean is unweighted, and omits the `trim_counts[federation]` smallest and largest values.
        """
        is_participant = self.weights > 0
        ordered = np.sort(np.where(is_participant[..., None], self.updates, np.inf), axis=0)
        ranks = np.arange(len(ordered))[:, None]
        is_included = (trim_counts <= ranks) & (ranks < is_participant.sum(axis=0) - trim_counts)
        total = ordered.sum(axis=0, where=is_included[..., None])
        mean: Floats = total / np.maximum(is_included.sum(axis=0), 1).astype(np.float32)[:, None]
        return mean

    def compute_median(self) -> Floats:
        """Return [federation, parameter] each coordinate's unweighted median over participants."""
        return self.compute_trimmed_mean((self.speakers - 1) // 2)

    @property
    def speakers(self) -> Indices:
        """[federation] The number of participants."""
        counts: Indices = (self.weights > 0).sum(axis=0)
        return counts


class Reply(NamedTuple):
    """The aggregator's output for one round."""

    step: Floats  # [federation, parameter], or [client, federation, parameter] to personalize
    state: Any = None  # passed to `step` in the next round
    probabilities: Doubles | None = None  # [federation] of this step, where it is known


class Aggregator:
    """The aggregator interface. A plug-in needs only `step`, and inherits the other defaults."""

    traits: ClassVar[tuple[str, ...]] = ()  # the properties that it claims ([B] Definitions 3-6)
    votes: ClassVar[bool] = False  # whether it takes model indices in place of updates
    anonymous: ClassVar[bool] = False  # whether it ignores client identity
    gain: float = 1.0  # the model's total displacement for an update of norm 1
    max_averaged_updates: float = math.inf  # the maximum number of updates in one step's mean
    has_momentum: bool = False  # whether a step repeats earlier updates

    def count_tolerated(self, participant_counts: Indices) -> Indices:
        """Return how many unbounded updates it discards, for each of `participant_counts`."""
        return np.zeros_like(participant_counts)

    def step(self, state: Any, updates: RoundUpdates) -> Reply:
        """Return the change to the model, or the vote to send. `state` is None in round 1."""
        raise NotImplementedError
