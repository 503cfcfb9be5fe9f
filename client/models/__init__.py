"""The registry of models, which define what a client trains and how its risk is measured."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedgap.client.models.base import DeviceModel, Model, ModelConfig
from fedgap.client.sources.data import DataSpec
from fedgap.protocol.config import components

MODELS = {
    "mean": "fedgap.client.models.mean:MeanConfig",
    "linear": "fedgap.client.models.dense:LinearConfig",
    "logistic": "fedgap.client.models.dense:LogisticConfig",
    "mlp": "fedgap.client.models.dense:MlpConfig",
    "table": "fedgap.client.models.table:LossTableConfig",
}


def build_model(
    kind: str, options: Mapping[str, Any], shape: DataSpec, samples: Sequence[int]
) -> Model:
    """Build the model of a study's [model] table.

    Args:
        kind: A key of `MODELS`, or the user's "module:callable".
        options: The table's other keys.
        shape: The schema of the data.
        samples: n_k for each client.

    Raises:
        InputError: The kind or its options are invalid, or do not suit the data.
    """
    factory = components.resolve_factory(kind, MODELS, "model.kind")
    if kind not in MODELS:
        from fedgap.client.models.torch.custom import build_custom_model

        return build_custom_model(kind, factory, options, shape)
    config: ModelConfig = components.instantiate_component(
        factory, options, "model", sibling_keys=["kind", "private"]
    )
    return config.build_model(shape, samples)


def move_model(model: Model, device: str) -> None:
    """Move a torch module's `model` to `device`. Built-in kernels stay on the CPU.

    Raises:
        InputError: torch cannot use `device`.
    """
    if device != "cpu" and isinstance(model, DeviceModel):
        from fedgap.client.models.torch.device import resolve_device

        model.move_to(resolve_device(device))
