"""The datasets that sources pass to models, and their schema."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fedgap.protocol.arrays import Array, Floats, Indices
from fedgap.protocol.rounds.blocks import concatenate_ranges

MAX_CLASS_COUNT = 1000
_MAX_ARBITRARY_LABEL_COUNT = 20

Augment = Callable[[Any, Any], Any]  # (a batch's features, a torch.Generator) -> features


@dataclass(frozen=True)
class DataSpec:
    """The schema of the examples, which a model needs before it trains."""

    feature_count: int  # values per example
    has_target: bool = True
    class_count: int = 0  # 0 for a numeric target
    possible_class_count: int = 0  # distinct values of a numeric target that resembles labels
    has_rescaled_codes: bool = False  # integer features were standardized by default
    target_count: int = 1  # target values per example
    feature_shape: tuple[int, ...] = ()  # of one example, if it is not a plain vector
    is_flat: bool = True  # features are float32 vectors, with no augmentation
    target_pad: float | None = None  # the value of a target's padded positions, if there are any
    feature_pad: float | None = None  # `data.pad`, if that is a scalar
    example_loader: Callable[[], PackedDatasets] | None = field(default=None, compare=False)

    def load_examples(self) -> PackedDatasets:
        """Return examples to probe a module with: the study's or, without a loader, random ones."""
        if self.example_loader:
            return self.example_loader()
        features = np.random.default_rng(0).normal(size=(24, self.feature_count))
        return PackedDatasets.from_arrays(
            features, np.arange(24) % (self.class_count or 2), np.array([24])
        )


@dataclass(frozen=True)
class RowView:
    """A lazy `table[rows]`, which copies only the rows that are indexed."""

    table: Array
    rows: Indices

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        row_index, *other_indices = index if isinstance(index, tuple) else (index,)
        selected = self.table.take(rows := self.rows[row_index], axis=0)
        return selected[(*[slice(None)] * np.ndim(rows), *other_indices)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.table.shape[1:])

    @property
    def dtype(self) -> Any:
        return self.table.dtype


@dataclass(frozen=True)
class PackedDatasets:
    """Concatenated datasets of any sizes: set s is the rows offsets[s]:offsets[s + 1]."""

    features: Floats  # [row, feature]; or a RowView [row, ...] unless `DataSpec.is_flat`
    targets: Floats  # [row]: a number, a class index, or 0 where there is none; or [row, target...]
    offsets: Indices  # [set + 1]
    rows: Indices | None = None  # [row] its index in the pool, if there is one
    augment: Augment | None = None

    @classmethod
    def from_arrays(
        cls, features: Array, targets: Array | None, sizes: Array, rows: Indices | None = None
    ) -> Self:
        """Pack concatenated rows as float32, in sets of `sizes`. Absent `targets` become zeros."""
        return cls(
            np.ascontiguousarray(features, np.float32),
            np.ascontiguousarray(np.zeros(len(features)) if targets is None else targets, "f4"),
            np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64),
            rows,
        )

    def select_rows(self, row_indices: Indices, sizes: Indices) -> Self:
        """Return the rows at `row_indices`, regrouped into sets of `sizes`."""
        all_features: Any = self.features
        is_view = isinstance(all_features, RowView)
        features: Any = (
            RowView(all_features.table, all_features.rows[row_indices])
            if is_view
            else all_features[row_indices]
        )
        offsets, rows = np.append(0, np.cumsum(sizes)), self.rows
        rows = None if rows is None else rows[row_indices]
        return type(self)(features, self.targets[row_indices], offsets, rows, self.augment)

    @property
    def sizes(self) -> Indices:
        """[set] The number of examples in each set."""
        return np.diff(self.offsets)

    def get_row_indices(self, dataset_indices: Indices) -> Indices:
        """Return the concatenated row indices of the sets at `dataset_indices`."""
        sizes = self.sizes[dataset_indices]
        return np.repeat(self.offsets[dataset_indices], sizes) + concatenate_ranges(sizes)


def count_possible_classes(targets: Array) -> int:
    """Return the number of distinct `targets` if they resemble class labels, and otherwise 0.

    Labels are repeated integers that are either few, or consecutive from 0 or 1.
    """
    values = np.unique(targets)
    if (values % 1).any() or not 2 <= len(values) <= min(MAX_CLASS_COUNT, len(targets) / 2):
        return 0
    is_consecutive = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    return len(values) if is_consecutive or len(values) <= _MAX_ARBITRARY_LABEL_COUNT else 0
