"""Local Adam (Kingma and Ba, 2015), with PyTorch's defaults."""

from dataclasses import replace

from pydantic import field_validator

from fedgap.client.algorithms.sgd import Sgd
from fedgap.client.models.base import OptimizerConfig
from fedgap.protocol.config.study import NonNegative


class Adam(Sgd):
    """Weight decay is added to the gradient, as in `torch.optim.Adam`."""

    lr: NonNegative = 0.001

    @field_validator("momentum")
    @classmethod
    def _reject_momentum(cls, momentum: float) -> float:
        if momentum:
            raise ValueError(
                f"adam keeps its own moments, so expected 0, not {momentum}. Remove this key, or use 'sgd'."
            )
        return momentum

    @property
    def optimizer_config(self) -> OptimizerConfig:
        return replace(super().optimizer_config, adam=True)
