"""The kind `mean`: θ estimates the mean of the points, under the loss ‖z - θ‖²."""

from collections.abc import Sequence

from fedgap.client.models.base import EngineName, Model
from fedgap.client.models.kernels.dense.model import MeanModel
from fedgap.client.sources.data import DataSpec
from fedgap.protocol.config.components import Options


class MeanConfig(Options):
    """The options of the kind `mean`, which ignores any target."""

    loss: str | None = None  # the user's "module:callable"
    engine: EngineName = "auto"

    def build_model(self, shape: DataSpec, samples: Sequence[int]) -> Model:
        model = MeanModel((shape.feature_count, 1), bias=False)
        if self.loss is None and self.engine == "auto" and shape.is_flat:
            return model
        from fedgap.client.models.torch.built_in import build_mean_model

        return build_mean_model(model, shape, self.loss, self.engine)
