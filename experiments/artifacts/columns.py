"""Conversion between a table's original columns and a logged model's inputs and outputs."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fedgap.client.sources.file.options import FileOptions
from fedgap.client.sources.scaling import MIN_ROW_COUNT
from fedgap.protocol.arrays import Array, Doubles, Floats, Indices
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.errors import InputError

if TYPE_CHECKING:
    from fedgap.protocol.tables import InputTable

# A column whose median is this many standard deviations from the table's mean causes a warning.
_MAX_MEDIAN_DEVIATIONS = 10
_MAX_DISCLOSURE_PROBABILITY = 1e-6  # that a column had under MIN_ROW_COUNT training values
_warn = logging.getLogger("fedgap").warning


class ModelInput(NamedTuple):
    """One input of the model, with its statistics over the full table."""

    column: str
    category: str | None
    mean: float  # the column's mean, or the category's frequency
    scale: float


class ColumnTransform:
    """The table's scaling, from the manifest, composed with that of one dataset's training rows.

    An input is (value - center) * factor, where the value is a number or a category's indicator.
    A missing value is replaced by `fill`. A numeric target is output * scale + offset. With an ε,
    `fill` is NaN, because the table's means are computed without noise.
    """

    def __init__(self, cell: ResolvedConfig, scaling: Floats | None) -> None:
        details, self._cell = cell.population.details, cell
        self.terms = [
            ModelInput(column["name"], category, center, column.get("scale", 1.0))
            for column in details["features"]
            if column.keys() & {"categories", "centre"}  # the others have too few values
            for category, center in (
                zip(column["categories"], column["shares"], strict=True)
                if "categories" in column
                else [(None, column["centre"])]
            )
        ]
        self.rare_category_columns = {
            column["name"] for column in details["features"] if column.get("rare_categories")
        }
        # For a column of two categories, the one without an input. Formats 1 and 2 do not name it.
        self.baseline_categories: dict[str, str] = {
            column["name"]: column["baseline_category"]
            for column in details["features"]
            if "baseline_category" in column
        }
        self.is_private = bool(cell.preamble.privacy and cell.preamble.privacy.epsilon is not None)
        centers, scales = np.array([term[2:] for term in self.terms], float).T
        input_count, target = len(centers), details.get("target")
        self.classes: list[str] | None = target.get("classes") if target else None
        identity = np.concatenate([np.zeros(input_count), np.ones(input_count), [0, 1]])
        means, factors, offsets, (scale,) = np.split(
            identity if scaling is None else scaling, [input_count, 2 * input_count, -1]
        )
        self._is_standardized = details["standardized"]
        if not self._is_standardized:
            self.fill = centers if scaling is None else means
            if self.is_private:
                self.fill = np.full(input_count, np.nan)
            self.center, self.factor = np.zeros(input_count), np.ones(input_count)
            self.offset, self.scale = np.zeros(1), np.ones(1)
            return
        self.offset = centers + means * scales  # with no target, outputs are points
        self.factor, self.scale = factors / scales, scale * scales
        # With a factor of 0 the mean changes no prediction, and it can be a single row's value.
        self.fill = self.center = np.where(factors == 0, 0, self.offset)
        if target:
            target_scale = target.get("scale", 1.0)
            self.offset = np.asarray(target.get("centre", 0.0)) + offsets * target_scale
            self.scale = np.array([scale * target_scale])

    @property
    def targets(self) -> list[str]:
        """The names of a numeric model's outputs. With no target, those are its inputs."""
        if not (target := self._cell.population.details.get("target")):
            return [f"{t.column} = {t.category}" if t.category else t.column for t in self.terms]
        return self._cell.study.data.options["target"] if self.offset.size > 1 else [target["name"]]

    def inputs(self, rows: Any) -> Floats:
        """Return the model's [row, input] features for a file, a data frame or a dict of columns.

        Raises:
            InputError: A column is absent, or a value can be neither encoded nor filled.
        """
        table, parts = self._read_table(rows), list[Doubles]()
        for name, group in groupby(self.terms, lambda term: term.column):
            if (terms := [*group])[0].category is None:
                parts.append(self._read_numeric_column(table, terms[0]))
            else:
                parts.append(self._encode_categorical_column(table, name, terms))
        matrix = np.hstack(parts)
        filled = np.where(np.isnan(matrix), self.fill, matrix)
        for row, index in np.argwhere(np.isnan(filled))[:1]:
            raise InputError(
                f"Column {self.terms[index].column!r} has a missing value or an unknown category "
                f"in row {row}. A model trained with [privacy] has no fill value, because a "
                "column's mean has no noise. Fill it with a public value."
            )
        return np.asarray((filled - self.center) * self.factor, np.float32)

    def _read_numeric_column(self, table: InputTable, term: ModelInput) -> Doubles:
        """Return [row, 1] values, and warn if they seem to have another unit, such as 65 for 65%."""
        values = table.read_numbers(term.column)
        present = values[~np.isnan(values)]
        median = np.median(present) if len(present) else term.mean
        if self._is_standardized and abs(median - term.mean) > _MAX_MEDIAN_DEVIATIONS * term.scale:
            _warn(
                f"{term.column!r} is about {median:g} here, and was {term.mean:g} ± "
                f"{term.scale:g} in the study's table. Check its unit."
            )
        return values[:, None]

    def _encode_categorical_column(
        self, table: InputTable, name: str, terms: list[ModelInput]
    ) -> Doubles:
        """Return [row, category] indicators. An unknown value causes a warning or an error.

        It is encoded as all 0 if the model trained on unnamed categories, and otherwise as NaN.
        """
        known = [term.category or "" for term in terms]
        values, codes = table.read_categories(name)
        baseline = self.baseline_categories.get(name)
        indices = self._match_categories(name, values, [*known, *filter(None, [baseline])])
        indicators = np.vstack([indices[:, None] == np.arange(len(known)), [np.nan] * len(known)])
        unknown = np.flatnonzero(indices < 0)
        if not len(unknown):
            return np.asarray(indicators[codes])
        unknown_values, row_count = (
            [values[index] for index in unknown],
            int(np.isin(codes, unknown).sum()),
        )
        subject = (
            f"{name!r} has {str(unknown_values[:3])[1:-1]}{' and more' * (len(unknown_values) > 3)}"
        )
        if name in self.rare_category_columns:
            _warn(
                f"{subject}, for which the model has no input. In {row_count:,} rows it counts as "
                "one of the table's rare categories. Check the spelling."
            )
        elif len(known) > 1:
            _warn(
                f"{subject}, which the study's table lacks. It counts as missing in "
                f"{row_count:,} rows."
            )
            indicators[unknown] = np.nan
        elif baseline or len({*map(_normalize_category, unknown_values)}) > 1:
            raise InputError(
                f"{subject}, but the model knows only {known[0]!r} and "
                f"{repr(baseline) if baseline else 'one other value'}. Spell them as the study's "
                "table does, and leave any third value blank."
            )
        else:
            _warn(
                f"{subject} in {row_count:,} rows, which counts as the table's category other than "
                f"{known[0]!r}. This run did not log that category's name, so check that it is "
                f"{unknown_values[0]!r}, or run the study again."
            )
        return np.asarray(indicators[codes])

    def _match_categories(self, name: str, values: Sequence[str], known: list[str]) -> Indices:
        """Return [value] its index in `known`, or -1 if no category or more than one matches.

        In a column that `data.text` lists, values that differ in letter case are distinct.
        """
        from fedgap.protocol.tables.cells import fold_name, strip_zero_decimals

        is_text = fold_name(name) in map(fold_name, self._options.text)
        normalize = strip_zero_decimals if is_text else _normalize_category
        key_counts = Counter(map(normalize, known))
        by_key = {k: index for index, k in enumerate(map(normalize, known)) if key_counts[k] == 1}
        by_value = {value: index for index, value in enumerate(known)}
        return np.array([by_value.get(v, by_key.get(normalize(v), -1)) for v in values], int)

    @cached_property
    def _options(self) -> FileOptions:
        return FileOptions.model_validate(self._cell.study.data.options)

    def _read_table(self, rows: Any) -> InputTable:
        """Read `rows` with the study's reader options. They need no target or client column."""
        from fedgap.protocol.tables import InputTable
        from fedgap.protocol.tables.cells import fold_name

        options = self._options
        reader_options = options.model_dump(include={"decimal", "missing", "encoding"})
        reader_options["text"] = [term.column for term in self.terms if term.category is not None]
        if isinstance(options.missing, dict):
            used = {"*", *(fold_name(term.column) for term in self.terms)}
            reader_options["missing"] = {
                key: v for key, v in options.missing.items() if fold_name(key) in used
            }
        if isinstance(rows, Mapping):
            rows = {
                name: [values] if np.ndim(values) == 0 else values for name, values in rows.items()
            }
        rows = Path(rows) if isinstance(rows, str | PathLike) else rows
        if layout := options.model_dump(include={"columns", "sheet"}, exclude_none=True):
            with suppress(InputError):  # these rows may have a header, or lie on another sheet
                return InputTable(rows, **reader_options, **layout)
        return InputTable(rows, **reader_options)

    def find_unsupported_columns(self, log_format: int) -> list[str]:
        """Return the columns whose constants may come from under `MIN_ROW_COUNT` rows.

        Formats 1 and 2 computed them from any number of training values and did not log that
        number, so its distribution decides. In any format, the table itself can be too small.
        """
        from scipy.special import bdtr

        population = self._cell.population
        row_count = population.details["rows"]
        if row_count < MIN_ROW_COUNT and not self.is_private:
            return [*dict.fromkeys(term.column for term in self.terms)]
        if log_format > 2 or not population.constant_bits:
            return []
        training_count = sum(sorted(population.samples)[: self._cell.preamble.clients])
        exported = {t.column for t, factor in zip(self.terms, self.factor, strict=True) if factor}
        return [
            column["name"]
            for column in population.details["features"]
            if column["name"] in exported
            and training_count - column["missing"] < MIN_ROW_COUNT
            and bdtr(MIN_ROW_COUNT - 1, row_count - column["missing"], training_count / row_count)
            > _MAX_DISCLOSURE_PROBABILITY
        ]

    def rescale_outputs(self, outputs: Array) -> Doubles:
        """Convert [row, target] `outputs` to the targets' original units."""
        return np.asarray(outputs * self.scale + self.offset, float)

    def to_json(self) -> dict[str, Any]:
        """Return the content of model.json: what another program needs to apply the model."""
        constants = zip(
            self.terms,
            [None] * len(self.terms) if self.is_private else self.fill.tolist(),
            self.center.tolist(),
            self.factor.tolist(),
            strict=True,
        )
        keys = ("column", "category", "fill", "centre", "factor")
        inputs = [
            dict(zip(keys, (*names[:2], *numbers), strict=True)) for names, *numbers in constants
        ]
        numeric = {"scale": self.scale.tolist(), "offset": self.offset.tolist()}
        return {"inputs": inputs, "baseline_categories": self.baseline_categories} | (
            {"classes": self.classes} if self.classes else numeric | {"targets": self.targets}
        )


def _normalize_category(category: str) -> object:
    """Return a key that is equal for the spellings of one value: 1, 1.0 and True, or a date's.

    Codes such as 01 and 1, or 250.1 and 250.10, have different keys, as in the study's table.
    """
    from fedgap.protocol.tables.cells import fold_name, strip_zero_decimals

    with suppress(ValueError):
        return datetime.fromisoformat(strip_zero_decimals(category))
    key = strip_zero_decimals(fold_name(category))
    return {"true": "1", "false": "0"}.get(key, key)
