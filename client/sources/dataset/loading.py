"""Calling the user's dataset functions, and converting their results to arrays."""

import json
from collections.abc import Mapping
from contextlib import chdir
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from fedgap.client.sources.dataset.padding import (
    Pad,
    RaggedColumn,
    check_pad_fields,
    check_shapes,
    join_column,
)
from fedgap.client.sources.file.duplicates import find_wide_duplicate_rows
from fedgap.protocol.arrays import Array, Indices
from fedgap.protocol.config import components
from fedgap.protocol.config.study import DataTable
from fedgap.protocol.errors import InputError

_TARGET_FIELD_NAMES = ("label", "labels", "target")  # defaults, if a row is a dict


class LoadOptions(components.Options):
    """The keys of [data] that determine the loaded rows."""

    train: str
    test: str | None = None
    features: str | list[str] | None = None  # field names, like `target`, if a row is a dict
    target: str | list[str] | None = None
    pad: float | dict[str, float] | None = None  # pads sequences of unequal lengths

    def compute_cache_key(self) -> str:
        """Return a key that is equal for the cells of a sweep that can share their rows."""
        options = self.model_dump(
            mode="json", include={*LoadOptions.model_fields, *(self.model_extra or ())}
        )
        return json.dumps(options, sort_keys=True)

    def describe_input(self) -> str:
        """Return the name of these rows in a manifest's `inputs`."""
        options = {
            key: value
            for key, value in json.loads(self.compute_cache_key()).items()
            if value is not None
        }
        functions = " and ".join(options.pop(key) for key in ("train", "test") if key in options)
        return f"the data of {functions}" + f" with {options}" * bool(options)


class LoadedDataset(NamedTuple):
    """The training rows, followed by the test rows."""

    features: Array  # [row, ...]
    train_row_count: int
    checksum: str
    leaked_row_count: int  # test rows whose features equal a training row's
    class_names: list[str] | None = None  # set if the targets were strings
    targets: Array | None = None  # [row, ...]
    original_rows: Indices | None = None  # [training row] from `find_duplicate_rows`
    target_pad: float | None = None  # the value of padded targets, if there are any


def load_dataset(options: LoadOptions, study_directory: Path) -> LoadedDataset:
    """Call the functions of `options` in `study_directory`, and read each row once.

    Raises:
        InputError: A function fails, or returns rows that cannot be converted to finite arrays.
    """
    from fedgap.client.models.torch.seeding import isolate_generators

    functions = {
        key: components.resolve_factory(name, {}, f"data.{key}")
        for key, name in (("train", options.train), ("test", options.test))
        if name
    }
    arguments, splits = _route_options(options, functions), []
    for seed, (key, function) in enumerate(functions.items()):
        try:
            # Seeding makes randomly generated rows the same in every process.
            with isolate_generators(seed), chdir(study_directory):
                splits.append(_read_columns(function(**arguments[key]), options))
        except InputError as error:
            raise InputError(f"data.{key}: {error}") from error
        except Exception as error:  # the user's code
            raise InputError(
                f"data.{key}: {getattr(options, key)} fails: {type(error).__name__}: {error}"
            ) from error
    if len({len(split) for split in splits}) > 1:
        raise InputError("data.test: either both train and test have targets, or neither has.")
    train_row_count, class_names = splits[0][0].row_count, None
    features, targets, target_pad = _join_splits(splits, options.pad)
    del splits
    if targets is not None and targets.size == len(features):
        targets = targets.reshape(-1)
    if targets is not None and targets.ndim == 1 and targets.dtype.kind in "OUS":
        names, targets = np.unique(targets.astype(str), return_inverse=True)
        class_names = names.tolist()
    features = _validate_numbers(features, "features", train_row_count)
    targets = None if targets is None else _validate_numbers(targets, "targets", train_row_count)

    digest = xxhash.xxh3_128(str(train_row_count).encode())
    for array in (features, targets):
        digest.update(b"" if array is None else f"{array.shape}{array.dtype}".encode())
        digest.update(b"" if array is None else array.data)
    flat_features = features.reshape(len(features), -1)
    row_hashes = np.array([xxhash.xxh3_64_intdigest(row.data) for row in flat_features], np.uint64)
    original_rows = None
    if len(np.unique(row_hashes[:train_row_count])) < train_row_count:
        original_rows = find_wide_duplicate_rows(
            flat_features[:train_row_count], None if targets is None else targets[:train_row_count]
        )
    leaked_row_count = int(
        np.isin(row_hashes[train_row_count:], row_hashes[:train_row_count]).sum()
    )
    return LoadedDataset(
        features,
        train_row_count,
        digest.hexdigest(),
        leaked_row_count,
        class_names,
        targets,
        original_rows,
        target_pad,
    )


def _join_splits(
    splits: list[list[RaggedColumn]], pad: Pad
) -> tuple[Array, Array | None, float | None]:
    """Return the features and targets of all `splits`, and the targets' pad value if any."""
    columns = [
        RaggedColumn(pieces[0].field_names, [part for piece in pieces for part in piece.parts])
        for pieces in zip(*splits, strict=True)
    ]
    check_pad_fields(pad, columns)
    try:
        for column in columns:
            check_shapes(column, pad)
    except InputError as error:
        raise InputError(f"data.test: beside the training rows, {error}") from error
    features = join_column(columns[0], pad, is_target=False)[0]
    if len(columns) == 1:
        return features, None, None
    targets, pad_values = join_column(columns[1], pad, is_target=True)
    if len(set(pad_values)) > 1:
        raise InputError(f"data.pad: the target's fields need one value, not {pad_values}.")
    return features, targets, next(iter(pad_values), None)


def _route_options(options: LoadOptions, functions: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return, for each function, the extra keys of [data] that it accepts."""
    extra_options, arguments = options.model_extra or {}, {}
    valid_keys = [*type(options).model_fields, *DataTable.model_fields]
    for key, function in functions.items():
        if not callable(function):
            raise InputError(f"data.{key}: name the function that returns the dataset.")
        parameters = components.get_signature(function).parameters.values()
        valid_keys += (names := [item.name for item in parameters])
        accepts_any_key = any(item.kind is item.VAR_KEYWORD for item in parameters)
        arguments[key] = {
            name: value for name, value in extra_options.items() if accepts_any_key or name in names
        }
    for name in extra_options:
        if not any(name in item for item in arguments.values()):
            raise components.create_unknown_key_error("data", name, valid_keys)
    return arguments


def _read_columns(dataset: Any, options: LoadOptions) -> list[RaggedColumn]:
    """Return the features and any targets."""
    if isinstance(dataset, Mapping) or not hasattr(dataset, "__len__"):
        raise InputError(
            "it must return a Dataset that has a length, or a pair (features, targets), not "
            f"a {type(dataset).__name__}."
        )
    field_names: list[str | list[str]] = ["features", "target"]
    if isinstance(dataset, tuple | list) and len(dataset) == 2:
        values = [*dataset]
    elif hasattr(dataset, "__array__"):
        values = [dataset]
    else:
        rows = []
        for index in range(len(dataset)):
            if isinstance(row := dataset[index], Mapping):
                field_names = _select_fields(row, options)
                row = [_stack_fields(row, names) for names in field_names]
            rows.append(_split_row(row))
        values = [*zip(*rows, strict=True)]
    columns = [
        RaggedColumn(tuple(np.atleast_1d(names).tolist()), _split_rows(rows))
        for names, rows in zip(field_names, values, strict=False)
    ]
    if not columns or not any(part.size for part in columns[0].parts):
        raise InputError("it has no rows.")
    for column in columns:
        check_shapes(column, options.pad)
    feature_count, target_count = columns[0].row_count, columns[-1].row_count
    if feature_count != target_count:
        raise InputError(
            f"it has {feature_count:,} rows of features, and {target_count:,} targets."
        )
    return columns


def _select_fields(row: Mapping[str, Any], options: LoadOptions) -> list[str | list[str]]:
    """Return the field or fields of the features, and those of any target."""
    target = options.target or next((name for name in _TARGET_FIELD_NAMES if name in row), [])
    other_names = [name for name in row if name not in np.atleast_1d(target)]
    features = options.features or (other_names[0] if len(other_names) == 1 else None)
    if not features or not (target or options.features or len(row) == 1):
        raise InputError(
            f"a row has the fields {', '.join(row)}. Say which to use, with data.features and "
            "data.target."
        )
    return [names for names in (features, target) if names]


def _split_row(row: Any) -> list[Array]:
    if not isinstance(row, tuple | list):
        return [_to_array(row)]
    if len(row) > 2:
        raise InputError(f"a row has {len(row)} parts. It must be (features, target), or features.")
    return [*map(_to_array, row)]


def _stack_fields(row: Mapping[str, Any], names: str | list[str]) -> Array:
    """Return the field `names` of `row`. Several fields are stacked along a new last axis."""
    for name in {*np.atleast_1d(names).tolist()} - row.keys():
        raise InputError(f"a row has no field {name!r}. {components.format_suggestion(name, row)}")
    if isinstance(names, str):
        return _to_array(row[names])
    return np.stack([_to_array(row[name]) for name in names], axis=-1)


def _to_array(value: Any) -> Array:
    if hasattr(value, "detach"):  # a tensor; NumPy has no bfloat16
        value = value.detach().cpu()
        return np.asarray((value.float() if "bfloat" in str(value.dtype) else value).numpy())
    return np.asarray(value)


def _split_rows(rows: Any) -> list[Array]:
    return (
        [_to_array(rows)] if hasattr(rows, "__array__") else [_to_array(row)[None] for row in rows]
    )


def _validate_numbers(values: Array, role: str, train_row_count: int) -> Array:
    """Check that `values` are finite numbers. Cast float64 to float32, which models use."""
    if values.dtype.kind not in "biuf":
        raise InputError(
            f"data.train: the {role} must be numbers, not {values.dtype.name}. Turn text into token "
            "ids in the function."
        )
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            values = values.astype(np.float32) if values.itemsize > 4 else values
        for row in np.flatnonzero(~np.isfinite(values).reshape(len(values), -1).all(axis=1))[:1]:
            key, row = ("train", row) if row < train_row_count else ("test", row - train_row_count)
            raise InputError(f"data.{key}: row {row} has NaN or Inf in its {role}.")
    return np.ascontiguousarray(
        values[:, None] if role == "features" and values.ndim == 1 else values
    )
