"""Joining rows into one array, with sequences padded to the longest."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedgap.protocol.arrays import Array
from fedgap.protocol.config import components
from fedgap.protocol.errors import InputError

IGNORE_INDEX = -100  # the label that PyTorch's losses ignore

Pad = float | Mapping[str, float] | None  # `data.pad`


class RaggedColumn(NamedTuple):
    """The features or the targets of some rows."""

    field_names: tuple[str, ...]  # several are stacked on a last axis
    parts: list[Array]  # each [row, ...]

    @property
    def row_count(self) -> int:
        """The number of rows in all parts."""
        return sum(map(len, self.parts))


def check_pad_fields(pad: Pad, columns: Sequence[RaggedColumn]) -> None:
    """Raise `InputError` if `pad` has a key that is not a field of `columns`."""
    field_names = [name for column in columns for name in column.field_names]
    for name in pad if isinstance(pad, Mapping) else ():
        if name not in field_names:
            raise components.create_unknown_key_error("data.pad", name, field_names)


def check_shapes(column: RaggedColumn, pad: Pad) -> None:
    """Raise `InputError` if the rows cannot be joined, even after padding their first axis."""
    shapes = sorted({part.shape[1:] for part in column.parts})
    are_sequences = len({(len(shape), shape[1:]) for shape in shapes}) == 1
    if len(shapes) > 1 and (pad is None or not are_sequences):
        hint = (
            "Set data.pad to the value that fills them up." if are_sequences else "Give them one."
        )
        raise InputError(f"rows have different shapes, {[*shapes[0]]} and {[*shapes[-1]]}. {hint}")
    if len({part.dtype == np.uint8 for part in column.parts if part.ndim > 1}) > 1:
        raise InputError("some rows are uint8, and others are not. Give them one dtype.")


def join_column(column: RaggedColumn, pad: Pad, is_target: bool) -> tuple[Array, list[float]]:
    """Return the rows of `column` as one array, and each field's pad value if any row was padded."""
    lengths = {part.shape[1:2] for part in column.parts}
    if len(lengths) == 1:
        return np.concatenate(column.parts), []
    dtype = np.result_type(*{part.dtype for part in column.parts})
    if is_target and dtype.kind != "f":
        dtype = np.dtype(np.int64)
    values = [_get_pad_value(column, name, pad, dtype, is_target) for name in column.field_names]
    joined = np.empty((column.row_count, *max(lengths), *column.parts[0].shape[2:]), dtype)
    joined[:], start = values, 0
    for part in column.parts:
        joined[start : start + len(part), : part.shape[1]] = part
        start += len(part)
    return joined, values


def _get_pad_value(
    column: RaggedColumn, field_name: str, pad: Pad, dtype: np.dtype, is_target: bool
) -> float:
    """Return a field's pad value. A target's must differ from every real target in the loss."""
    if isinstance(pad, Mapping) and field_name in pad:
        return pad[field_name]
    if is_target and dtype.kind != "f":
        return IGNORE_INDEX
    if pad is None or isinstance(pad, Mapping):
        raise InputError(f"data.pad: it has no value for {field_name!r}, whose lengths differ.")
    if is_target and any((part == pad).any() for part in column.parts):
        raise InputError(
            f"data.pad: {pad:g} is also a real target, so padding would count as one. Give a table "
            f"with a value for each field, in which {field_name!r} has a value that no target has."
        )
    return pad
