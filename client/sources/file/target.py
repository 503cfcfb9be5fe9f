"""The target column, as numbers or as classes."""

from typing import Any, Literal, NamedTuple

import numpy as np

from fedgap.client.sources.data import MAX_CLASS_COUNT
from fedgap.client.sources.file.columns import ConcatenatedTable, TableColumn
from fedgap.client.sources.file.features import MIN_GROUP_ROWS, compute_center_and_scale
from fedgap.client.sources.file.options import FileOptions
from fedgap.protocol.arrays import Floats
from fedgap.protocol.errors import InputError
from fedgap.protocol.tables.cells import fold_name, strip_zero_decimals
from fedgap.protocol.tables.formats import describe_setting

TargetKind = Literal["number", "classes", "either", "none"]


class EncodedTarget(NamedTuple):
    """The encoded target, and the constants of its encoding for the manifest."""

    values: Floats  # [row] a standardized number, or a class's index; or [row, target]
    class_count: int
    loss_unit: float
    details: dict[str, Any]


def read_target(
    table: ConcatenatedTable, name: str, options: FileOptions, target_kind: TargetKind
) -> TableColumn:
    """Read the target column `name`.

    Numbers become classes if `target_kind` is "classes", or if it is "either" and they have two
    distinct values.

    Raises:
        InputError: The column cannot be converted to classes, or lacks a `positive` label.
    """
    if options.threshold is not None:
        numbers, threshold = table.read_numbers(name), f"{options.threshold:g}"
        codes = np.where(np.isnan(numbers), -1, numbers > options.threshold)
        return TableColumn(name, codes, (f"{name} ≤ {threshold}", f"{name} > {threshold}"))
    if options.task == "regression" or len(options.target_names) > 1:
        return TableColumn(name, table.read_numbers(name))
    column = table.read_column(name)
    if target_kind != "classes" and not options.positive:
        return (target_kind == "either" and convert_to_classes(column, 2)) or column
    if not (classes := convert_to_classes(column, MAX_CLASS_COUNT)):
        setting = describe_setting("threshold", float(np.median(column.present_values)))
        raise InputError(
            f"data.target: {name!r} holds measurements, not classes. Use the model 'linear' or "
            f"'mlp' or, to split it in two, {setting}."
        )
    return _merge_positive_labels(classes, options.positive) if options.positive else classes


def convert_to_classes(column: TableColumn, max_class_count: int) -> TableColumn | None:
    """Return `column` as a categorical column, or None if its numbers cannot be labels.

    Labels are at most two distinct numbers, or at most `max_class_count` distinct integers.
    """
    if column.is_categorical:
        return column
    values = np.unique(column.present_values)
    if len(values) > 2 and (len(values) > max_class_count or (values % 1).any()):
        return None
    codes = np.where(column.is_missing, -1, np.searchsorted(values, column.values))
    return TableColumn(
        column.name, codes, tuple(strip_zero_decimals(str(value + 0.0)) for value in values)
    )


def encode_targets(columns: list[TableColumn], row_count: int, standardize: bool) -> EncodedTarget:
    """Encode the target `columns`, or zeros if there are none.

    Several targets are centered separately and share one scale, which preserves the loss's unit.

    Raises:
        InputError: A target is constant, or has over `MAX_CLASS_COUNT` classes.
    """
    parts = [
        _encode_class_target(column)
        if column.is_categorical
        else _encode_numeric_target(column, standardize)
        for column in columns
    ]
    if len(parts) < 2:
        return parts[0] if parts else EncodedTarget(np.zeros(row_count, np.float32), 0, 1.0, {})
    loss_unit = float(np.mean([part.loss_unit for part in parts]))
    values = np.stack([part.values * (part.loss_unit / loss_unit) ** 0.5 for part in parts], axis=1)
    name, centers = (
        ", ".join(column.name for column in columns),
        [part.details["centre"] for part in parts],
    )
    return EncodedTarget(
        values, 0, loss_unit, {"name": name, "centre": centers, "scale": loss_unit**0.5}
    )


def _encode_numeric_target(column: TableColumn, standardize: bool) -> EncodedTarget:
    center, scale = compute_center_and_scale(column)
    if not scale:
        raise InputError(f"data.target: {column.name!r} is the same in every row.")
    if not standardize:
        center, scale = 0.0, 1.0
    details = {"name": column.name, "centre": center, "scale": scale}
    return EncodedTarget(
        ((column.values - center) / scale).astype(np.float32), 0, scale**2, details
    )


def _encode_class_target(column: TableColumn) -> EncodedTarget:
    present, codes, counts = np.unique(column.values, return_inverse=True, return_counts=True)
    name, labels = column.name, [column.categories[code] for code in present]
    if len(labels) == 1:
        raise InputError(f"data.target: every row is of the class {labels[0]!r}.")
    if len(labels) > MAX_CLASS_COUNT:
        raise InputError(
            f"data.target: {name!r} has {len(labels):,} classes, past the limit of "
            f"{MAX_CLASS_COUNT:,}."
        )
    names = [
        label if counts[index] >= MIN_GROUP_ROWS else f"rare class {index}"
        for index, label in enumerate(labels)
    ]
    details = {"name": name, "classes": names, "counts": counts.tolist()}
    return EncodedTarget(codes.astype(np.float32), len(labels), 1.0, details)


def _merge_positive_labels(column: TableColumn, positive: list[Any]) -> TableColumn:
    """Return a binary column: the `positive` labels against all others."""
    labels = [fold_name(strip_zero_decimals(value)) for value in column.categories]
    positive_by_label = {fold_name(strip_zero_decimals(str(value))): value for value in positive}
    if unknown := [value for label, value in positive_by_label.items() if label not in labels]:
        label_list = ", ".join(map(repr, column.categories[:10]))
        raise InputError(
            f"data.positive: {column.name!r} has no label {unknown[0]!r}. It has {label_list}."
        )
    is_positive, name = np.isin(labels, [*positive_by_label]), " or ".join(map(str, positive))
    negative_name = (
        column.categories[is_positive.argmin()] if (~is_positive).sum() == 1 else f"not {name}"
    )
    return TableColumn(
        column.name, np.append(is_positive, -1)[column.values], (negative_name, name)
    )
