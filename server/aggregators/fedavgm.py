"""FedAvg with server momentum (Hsu, Qi and Brown, 2019)."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from fedgap.protocol.arrays import Floats
from fedgap.protocol.config.components import Options
from fedgap.protocol.config.study import Positive
from fedgap.server.aggregators.base import Reply, RoundUpdates


class FedAvgM(Options):
    """v ← momentum · v + Δ, and the model moves by lr · v."""

    traits: ClassVar = ("deterministic", "uniform")

    lr: Positive = 1.0
    momentum: float = Field(0.9, ge=0, lt=1)

    @property
    def has_momentum(self) -> bool:
        return self.momentum > 0

    @property
    def gain(self) -> float:
        return self.lr / (1 - self.momentum)

    def step(self, state: Floats | None, updates: RoundUpdates) -> Reply:
        velocity = updates.average()
        if state is not None:
            velocity += self.momentum * state
        return Reply(np.float32(self.lr) * velocity, velocity)
