"""FedProx (Li et al., 2020)."""

from dataclasses import replace

from fedgap.client.algorithms.sgd import Sgd
from fedgap.client.models.base import OptimizerConfig
from fedgap.protocol.config.study import NonNegative


class FedProx(Sgd):
    """Minimizes the risk plus (mu / 2) ‖θ - w‖², where w is the global model."""

    mu: NonNegative = 0.1

    @property
    def optimizer_config(self) -> OptimizerConfig:
        return replace(super().optimizer_config, proximal=self.mu)
