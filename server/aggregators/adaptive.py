"""FedAdam and FedYogi (Reddi et al., 2021), as Flower's strategies of those names compute them.

Both keep m ← β1 m + (1 - β1) Δ and a second moment v, and move by lr · m / (√v + τ). As in Flower,
v starts at 0, where the paper starts it at τ² or more.
"""

import math
from typing import ClassVar

import numpy as np
from pydantic import Field

from fedgap.protocol.arrays import Floats
from fedgap.protocol.config.components import Options
from fedgap.protocol.config.study import Positive
from fedgap.server.aggregators.base import Reply, RoundUpdates


class _AdaptiveAggregator(Options):
    traits: ClassVar = ("deterministic", "uniform")

    beta_1: float = Field(0.9, ge=0, lt=1)
    beta_2: float = Field(0.99, ge=0, lt=1)
    tau: Positive = 1e-3

    @property
    def has_momentum(self) -> bool:
        return self.beta_1 > 0

    def _build_reply(
        self, lr: float, first_moment: Floats, second_moment: Floats, mean: Floats
    ) -> Reply:
        first_moment = self.beta_1 * first_moment + (1 - self.beta_1) * mean
        return Reply(
            lr * first_moment / (np.sqrt(second_moment) + self.tau), (first_moment, second_moment)
        )


class FedAdam(_AdaptiveAggregator):
    """v ← β2 v + (1 - β2) Δ². Flower corrects Adam's bias, one round ahead; the paper does not."""

    lr: Positive = 0.1
    bias_correction: bool = True

    def step(self, state: tuple[Floats, Floats] | None, updates: RoundUpdates) -> Reply:
        mean, lr, power = updates.average(), self.lr, updates.round + 1
        first_moment, second_moment = state or (np.zeros_like(mean),) * 2
        if self.bias_correction:
            lr *= math.sqrt(1 - self.beta_2**power) / (1 - self.beta_1**power)
        return self._build_reply(
            lr, first_moment, self.beta_2 * second_moment + (1 - self.beta_2) * mean**2, mean
        )


class FedYogi(_AdaptiveAggregator):
    """v ← v - (1 - β2) Δ² sign(v - Δ²)."""

    lr: Positive = 0.01

    def step(self, state: tuple[Floats, Floats] | None, updates: RoundUpdates) -> Reply:
        mean = updates.average()
        first_moment, second_moment = state or (np.zeros_like(mean),) * 2
        change = (1 - self.beta_2) * mean**2 * np.sign(second_moment - mean**2)
        return self._build_reply(self.lr, first_moment, second_moment - change, mean)
