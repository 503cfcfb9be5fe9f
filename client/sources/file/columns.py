"""The study's files, concatenated into numeric or categorical columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from fedgap.client.sources.file.options import FileOptions
from fedgap.client.sources.file.paths import InputFile
from fedgap.protocol.arrays import Array, Indices, Mask
from fedgap.protocol.tables import InputTable

_MAX_SAMPLED_ROWS = 10_000


@dataclass(frozen=True, eq=False)
class TableColumn:
    """A numeric or categorical column. `column[rows]` selects rows."""

    name: str
    values: Array  # [row] floats, with NaN if missing; or indices into `categories`, with -1
    categories: tuple[str, ...] = ()

    def __getitem__(self, rows: Indices | Mask | slice) -> Self:
        return replace(self, values=self.values[rows])

    @property
    def is_categorical(self) -> bool:
        """Whether `values` are indices into `categories`."""
        return self.values.dtype.kind == "i"

    @property
    def is_missing(self) -> Mask:
        """[row] Whether the value is missing."""
        return self.values < 0 if self.is_categorical else np.isnan(self.values)

    @cached_property
    def present_values(self) -> Array:
        """The values that are not missing."""
        return self.values[~self.is_missing] if self.is_missing.any() else self.values


class ConcatenatedTable(InputTable):
    """The input files, read with the parsing options of [data]."""

    def __init__(self, options: FileOptions, inputs: Sequence[InputFile]) -> None:
        parse_options = options.model_dump(
            include={"columns", "missing", "text", "decimal", "sheet", "encoding"}
        )
        super().__init__(*(file.path for file in inputs), **parse_options)
        file_indices = np.arange(len(inputs)).repeat([*map(len, self.parts)])
        self.file_column = TableColumn(
            "file", file_indices, tuple(file.client_name for file in inputs)
        )
        self.identifier_names = [
            self.resolve_name(name)
            for name in (options.client_column, options.group_column)
            if name
        ]

    def read_column(self, name: str) -> TableColumn:
        """Return the column `name`. Client and group identifiers are always categorical."""
        if (name := self.resolve_name(name)) not in self.identifier_names and self.is_numeric(name):
            return TableColumn(name, self.read_numbers(name))
        categories, codes = (
            self.read_labels(name) if name in self.identifier_names else self.read_categories(name)
        )
        return TableColumn(name, codes, categories)


@lru_cache(1)
def sample_row_indices(row_count: int) -> Indices | slice:
    """Return a deterministic sample of at most `_MAX_SAMPLED_ROWS` of `row_count` rows."""
    if row_count <= _MAX_SAMPLED_ROWS:
        return slice(None)
    return np.sort(np.random.default_rng(0).choice(row_count, _MAX_SAMPLED_ROWS, replace=False))
