"""Validation and conversion of kernel arguments. The kernels themselves check no bounds."""

from typing import Any

import numpy as np

from fedgap.client.sources.data import PackedDatasets
from fedgap.protocol.arrays import Array, Floats, Indices, Keys


def prepare_training_arguments(
    parameter_count: int,
    parameters: Floats,
    corrections: Floats | None,
    moments: Floats | None,
    data: PackedDatasets,
    sets: Indices,
    keys: Keys,
    step_offsets: Indices | None,
) -> tuple[Floats, Floats, Floats, Indices, Keys, Indices]:
    """Validate and return `parameters`, `corrections`, `moments`, `sets`, `keys` and
    `step_offsets`.

    An argument that is None is replaced by a placeholder array.
    """
    matrix_shape, vector_shape = (len(sets), parameter_count), (len(sets),)
    parameters = prepare_array(parameters, np.float32, matrix_shape)
    if moments is None:
        moments = np.empty((0, 0), np.float32)
    elif moments.shape != (len(sets), 2 * parameter_count + 1):
        raise ValueError(
            f"Expected moments of shape {len(sets), 2 * parameter_count + 1}, not {moments.shape}."
        )
    elif moments.dtype != np.float32 or not moments.flags.carray:
        raise ValueError(
            "moments is updated in place, so it must be a writable, contiguous float32 array."
        )
    return (
        parameters,
        parameters if corrections is None else prepare_array(corrections, np.float32, matrix_shape),
        moments,
        prepare_indices(sets, vector_shape, len(data.offsets) - 1),
        prepare_array(keys, np.uint64, vector_shape),
        prepare_indices(
            np.zeros(vector_shape, np.int64) if step_offsets is None else step_offsets,
            vector_shape,
            2**62,
        ),
    )


def prepare_evaluation_arguments(
    parameter_count: int, parameters: Floats, data: PackedDatasets, models: Indices, sets: Indices
) -> tuple[Floats, Indices, Indices]:
    """Validate and return `parameters`, `models` and `sets`."""
    return (
        prepare_array(parameters, np.float32, (len(parameters), parameter_count)),
        prepare_indices(models, (len(sets),), len(parameters)),
        prepare_indices(sets, (len(sets),), len(data.offsets) - 1),
    )


def prepare_data_arrays(data: PackedDatasets, feature_count: int) -> tuple[Floats, Floats, Indices]:
    """Validate and return the features, targets and offsets of `data`."""
    row_count = len(data.features)
    return (
        prepare_array(data.features, np.float32, (row_count, feature_count)),
        prepare_array(data.targets, np.float32, (row_count,)),
        prepare_indices(data.offsets, (len(data.offsets),), row_count + 1),
    )


def prepare_indices(values: Indices, shape: tuple[int, ...], limit: int) -> Indices:
    """Apply `prepare_array`, and raise `IndexError` unless all `values` are in [0, limit)."""
    values = prepare_array(values, np.int64, shape)
    if values.size and int(values.view(np.uint64).max()) >= limit:
        raise IndexError(
            f"Expected indices in [0, {limit}), but received {values.min()} to {values.max()}."
        )
    return values


def prepare_array(values: Array, dtype: Any, shape: tuple[int, ...]) -> Array:
    """Return a contiguous, read-only view, since numba recompiles for each other array type."""
    view = np.ascontiguousarray(values, dtype).view()
    if view.shape != shape:
        raise ValueError(f"The model expects an array of shape {shape}, not {view.shape}.")
    view.flags.writeable = False
    return view
