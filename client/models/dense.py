"""The kinds `linear`, `logistic` and `mlp`."""

import math
from collections.abc import Sequence

from pydantic import PositiveFloat, PositiveInt

from fedgap.client.models.base import EngineName, Model
from fedgap.client.models.kernels.dense.model import DenseNetwork, LeastSquares
from fedgap.client.models.sizing import NetworkSizing
from fedgap.client.sources.data import DataSpec
from fedgap.protocol.config.components import Options
from fedgap.protocol.errors import InputError


class _DenseConfig(Options):
    bias: bool = True
    loss: str | None = None  # the user's "module:callable"
    engine: EngineName = "auto"

    def _select_backend(self, network: DenseNetwork, shape: DataSpec) -> Model:
        if (
            self.loss is None
            and self.engine == "auto"
            and shape.is_flat
            and shape.target_count == 1
        ):
            return network
        from fedgap.client.models.torch.built_in import build_network_model

        return build_network_model(network, shape, self.loss, self.engine)


class LinearConfig(_DenseConfig):
    """Least squares."""

    def build_model(self, shape: DataSpec, samples: Sequence[int]) -> Model:
        widths = shape.feature_count, _count_outputs("linear", shape)
        if shape.class_count:
            raise InputError(
                "model.kind: 'linear' predicts a number, but the target is a class. "
                "Use 'logistic' or 'mlp'."
            )
        has_few_features = (
            shape.feature_count <= LeastSquares.max_features and shape.target_count == 1
        )
        network_class = LeastSquares if has_few_features else DenseNetwork
        return self._select_backend(network_class(widths, self.bias), shape)


class LogisticConfig(_DenseConfig):
    """Softmax regression, with one output per class."""

    def build_model(self, shape: DataSpec, samples: Sequence[int]) -> Model:
        widths = shape.feature_count, _count_outputs("logistic", shape)
        if not shape.class_count:
            raise InputError(
                "model.kind: 'logistic' predicts a class, but the target is a number. "
                "Use 'linear' or 'mlp'."
            )
        return self._select_backend(DenseNetwork(widths, self.bias), shape)


class MlpConfig(_DenseConfig, NetworkSizing):
    """A ReLU network in the class RN(L, W, B, R) of Chakraborty and Bartlett, Definition 2."""

    hidden: list[PositiveInt] = [30, 30]
    weight_bound: PositiveFloat | None = None  # B
    output_bound: PositiveFloat | None = None  # R

    def build_model(self, shape: DataSpec, samples: Sequence[int]) -> Model:
        outputs = _count_outputs("mlp", shape)
        hidden, sizing = self.hidden, None
        if sizing_keys := sorted(self.model_fields_set & set(NetworkSizing.model_fields)):
            if "hidden" in self.model_fields_set:
                raise InputError(
                    f"model.hidden: model.{sizing_keys[0]} sizes the network too. Remove one of them."
                )
            hidden, sizing = self.compute_hidden_widths(
                shape.feature_count, outputs, self.bias, samples
            )
        network = DenseNetwork(
            (shape.feature_count, *hidden, outputs),
            self.bias,
            self.weight_bound or (sizing["allowed_bound"] if sizing else math.inf),
            self.output_bound or math.inf,
            sizing,
        )
        return self._select_backend(network, shape)


def _count_outputs(kind: str, shape: DataSpec) -> int:
    if not shape.has_target:
        raise InputError(f"model.kind: {kind!r} needs a target, and the data has none. Use 'mean'.")
    if shape.class_count == 1:
        raise InputError(
            f"model.kind: {kind!r} needs at least 2 classes, but the target has one class."
        )
    if not shape.feature_count:
        raise InputError(f"model.kind: {kind!r} needs features, and the data has none.")
    return shape.class_count or shape.target_count
