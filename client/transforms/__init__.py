"""Transforms of a client's update between local training and the codec."""

from fedgap.client.transforms.base import ClientTransform
from fedgap.client.transforms.error_feedback import ErrorFeedback
from fedgap.client.transforms.variate_scaling import VariateScaling
from fedgap.protocol.config.cell import ResolvedConfig

__all__ = ["TRANSFORMS", "ClientTransform", "build_transforms"]

# In the order in which they apply.
TRANSFORMS: list[type[ClientTransform]] = [ErrorFeedback, VariateScaling]


def build_transforms(cell: ResolvedConfig) -> list[ClientTransform]:
    """Return the transforms that `cell` enables, in the order of application."""
    return [
        transform_class(cell) for transform_class in TRANSFORMS if transform_class.is_enabled(cell)
    ]
