"""FedAvg (McMahan et al., 2017)."""

from typing import ClassVar

from fedgap.protocol.config.components import Options
from fedgap.server.aggregators.base import Reply, RoundUpdates


class FedAvg(Options):
    """Δ = Σ (n_k / n_0) Δ_k."""

    traits: ClassVar = ("deterministic", "memoryless", "time-invariant", "uniform")

    def step(self, state: None, updates: RoundUpdates) -> Reply:
        return Reply(updates.average())
