"""Batch loading for the torch back end: for training, evaluation and the dry run."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from fedgap.client.models.torch.device import CPU, MAX_RESIDENT_BYTES, get_device_copy
from fedgap.client.models.torch.objective import describe_value
from fedgap.client.models.torch.seeding import isolate_generators
from fedgap.client.sources.data import Augment, PackedDatasets, RowView
from fedgap.protocol.arrays import Array, Indices, Keys
from fedgap.protocol.errors import InputError


def fetch_batch(
    data: PackedDatasets, rows: Indices, keys: Keys | None = None, device: torch.device = CPU
) -> tuple[Tensor, Tensor]:
    """Return copies of the features and targets [model, row, ...] of `rows` [model, row].

    A training batch has `keys`, one per model and step, which seed the augmentation on the CPU.
    Features may have any shape and dtype, and reach the module unchanged.
    """
    if not data.augment or keys is None:
        return _gather_rows(data.features, rows, device), _gather_rows(data.targets, rows, device)
    features = _gather_rows(data.features, rows, CPU)
    for batch, key in zip(features, keys.tolist(), strict=True):
        batch.copy_(_augment_batch(data.augment, batch, key))
    return features.to(device), _gather_rows(data.targets, rows, device)


def _gather_rows(table: Array | RowView, rows: Indices, device: torch.device) -> Tensor:
    if isinstance(table, RowView):
        return _gather_rows(table.table, table.rows[rows], device)
    if device == CPU or table.nbytes > MAX_RESIDENT_BYTES:
        values = torch.from_numpy(table.take(rows, axis=0))
        return values.to(device, torch.float32 if values.is_floating_point() else None)
    indices = torch.tensor(rows).to(device, non_blocking=True)
    return (
        get_device_copy(table, device)
        .index_select(0, indices.flatten())
        .view(*rows.shape, *table.shape[1:])
    )


def convert_to_float(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Cast the features to float in a forward pre-hook. uint8 pixels are scaled to [0, 1]."""
    features = inputs[0]
    return features.float() / 255 if features.dtype == torch.uint8 else features.float()


def needs_float_features(create_module: Callable[[], nn.Module], examples: PackedDatasets) -> bool:
    """Return whether the features are uint8 and the module fails on that dtype."""
    if examples.features.dtype != np.uint8:
        return False
    try:
        with isolate_generators(0), torch.no_grad():
            create_module().eval()(fetch_batch(examples, np.zeros((1, 2), np.int64))[0][0])
    except RuntimeError as error:
        return any(word in str(error) for word in ("Byte", "unsigned char", "uint8"))
    except Exception:  # the dry run reports it
        return False
    return False


def _augment_batch(augment: Augment, batch: Tensor, key: int) -> Tensor:
    try:
        with isolate_generators(key), torch.no_grad():
            augmented = torch.as_tensor(augment(batch, torch.default_generator))
    except Exception as error:  # the user's code
        raise InputError(
            "data.augment: it fails on a tensor of features and a torch.Generator: "
            f"{type(error).__name__}: {error}"
        ) from error
    if augmented.shape != batch.shape or augmented.is_floating_point() != batch.is_floating_point():
        raise InputError(
            f"data.augment: it turns {describe_value(batch)} of {batch.dtype} into "
            f"{describe_value(augmented)} of {augmented.dtype}. Rows are scored without it, so it must "
            "keep both. Resize and normalize in the module."
        )
    return augmented
