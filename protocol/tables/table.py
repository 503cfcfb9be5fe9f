"""A table whose columns are typed on first use, so that an unused column causes no error."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedgap.protocol.arrays import Doubles, Indices, Mask
from fedgap.protocol.errors import InputError
from fedgap.protocol.tables.cells import (
    BOUND_PATTERN,
    MISSING_CODES,
    Cells,
    detect_decimal_marks,
    fold_name,
    has_character,
    is_number,
    mask_missing_codes,
    match_cells,
    normalize_text,
    parse_numbers,
    sample_cells,
    strip_zero_decimals,
)
from fedgap.protocol.tables.formats import TablePart, describe_setting

Codes = str | float | Sequence[str | float]
_PLAIN_NUMBER = re.compile(r"-?\d+(\.\d*)?")
_MAX_BOUND_CATEGORIES = 20  # with at most this many values, a bound such as `3+` means categorical
_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_REAL_TYPE_PREDICATES = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)


class CategoricalColumn(NamedTuple):
    """A column's sorted distinct `values`, and [row] `codes` into them, with -1 for missing."""

    values: tuple[str, ...]
    codes: Indices


class InputTable:
    """The concatenated rows of one or more files, data frames or arrays.

    The parts may order and spell their columns differently, but each must have every column in use.

    Args:
        parts: Paths, data frames, arrays, or mappings of columns.
        columns: The names for a file with no header. The default is `column 1`, `column 2`, ...
        missing: Missing-value codes in addition to blank, `?`, `NA`, `NaN` and `null`: for all
            columns, or by column name, with `"*"` for all.
        text: Columns to read as categories exactly as spelled, even if they look numeric.
        decimal: The decimal mark, for files in which numbers such as `1,234` are ambiguous.
        sheet: A workbook sheet's name, or its number from 1.
        encoding: Python's name for the encoding of text files. By default it is detected per file.

    Raises:
        InputError: A part cannot be read.
    """

    def __init__(
        self,
        *parts: Any,
        columns: Sequence[str] | None = None,
        missing: Codes | Mapping[str, Codes] = (),
        text: Iterable[str] = (),
        decimal: str | None = None,
        sheet: str | int | None = None,
        encoding: str | None = None,
    ) -> None:
        codes = {
            name: [str(code).strip().lower() for code in np.ravel(np.array(column_codes, object))]
            for name, column_codes in (
                missing if isinstance(missing, Mapping) else {"*": missing}
            ).items()
        }
        missing_codes = MISSING_CODES.union(*codes.values())
        self.parts = first, *other_parts = [
            TablePart(part, columns, missing_codes, sheet, decimal, encoding) for part in parts
        ]
        self.source, self.resolve_name = first.source, first.resolve_name
        first_names = set(map(fold_name, first.names))
        later_names = {fold_name(name): name for part in other_parts for name in part.names}
        self.names = (
            *first.names,
            *(name for key, name in later_names.items() if key not in first_names),
        )
        # The columns that contain a data frame's row labels.
        self.index_names = frozenset().union(*(part.index_names for part in self.parts))
        self.reading_notes = [
            *dict.fromkeys(filter(None, (part.reading_note for part in self.parts)))
        ]
        self.text_names = set(map(self.resolve_name, text))
        self._missing_codes = {
            name if name == "*" else self.resolve_name(name): codes[name] for name in codes
        }

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def is_numeric(self, name: str) -> bool:
        """Return whether, in any part, at least half of a sample of column `name` is numeric."""
        if (name := self.resolve_name(name)) in self.text_names:
            return False
        part_is_numeric, sampled_values, missing_codes = [], set(), self._get_missing_codes(name)
        for part in self.parts:
            if (cells := _get_cells(part, name)).type not in _STRING_TYPES:
                part_is_numeric.append(
                    _is_real(cells)
                )  # a dictionary's values are always categories
                continue
            cells = _cast_to_strings(part, name)
            sample = [cell for cell in sample_cells(cells) if cell.lower() not in missing_codes]
            if len(sample) < min(20, len(cells)):
                sample = sample_cells(mask_missing_codes(cells, missing_codes).drop_null())
            part_is_numeric += [2 * sum(map(is_number, sample)) >= len(sample)] * bool(sample)
            sampled_values.update(sample)
        if any(part_is_numeric) and 0 < len(sampled_values) <= _MAX_BOUND_CATEGORIES:
            values = {*self._encode_dictionary(name).dictionary.to_pylist()} - missing_codes
            return len(values) > _MAX_BOUND_CATEGORIES or not any(
                BOUND_PATTERN.fullmatch(value.strip()) for value in values
            )
        return any(part_is_numeric) or not part_is_numeric

    def read_numbers(self, name: str) -> Doubles:
        """Return [row] the finite numbers of column `name`, with NaN for missing values.

        Raises:
            InputError: A cell is infinite or not a number, or its decimal mark is ambiguous.
        """
        missing_codes = self._get_missing_codes(name := self.resolve_name(name))
        parts = [_read_part_numbers(part, name, missing_codes) for part in self.parts]
        values, codes = np.concatenate(parts), _parse_numeric_texts(missing_codes)
        if any(_get_cells(part, name).type == pa.float32() for part in self.parts):
            codes += np.array(codes, np.float32).tolist()  # -99.9 has a different value in float32
        values[np.isin(values, codes)] = np.nan
        if (is_infinite := np.isinf(values)).any():
            hint = f"To count it as missing, {describe_setting('missing', ['inf', '-inf'], name)}"
            raise _create_cell_error(self.parts, name, is_infinite, f"is infinite. {hint}")
        return values

    def read_categories(self, name: str) -> CategoricalColumn:
        """Return column `name` as categories, whatever its type, with missing-value codes applied.

        Raises:
            InputError: Two values differ only in letter case, whitespace or zero decimals.
        """
        return self._build_categories(
            name := self.resolve_name(name), self._get_missing_codes(name)
        )

    def read_labels(self, name: str) -> CategoricalColumn:
        """Return column `name` as identifiers of clients or groups.

        The user's codes for all columns do not apply, so site 99 remains a site. The default codes,
        such as `NA`, apply unless the column is listed in `text`.
        """
        default_codes = (
            {""} if (name := self.resolve_name(name)) in self.text_names else MISSING_CODES
        )
        return self._build_categories(name, {*default_codes, *self._missing_codes.get(name, ())})

    def _encode_dictionary(self, name: str) -> Any:
        chunks = [chunk for part in self.parts for chunk in _cast_to_strings(part, name).chunks]
        return pa.chunked_array(chunks).fill_null("").dictionary_encode().combine_chunks()

    def _build_categories(self, name: str, missing_codes: set[str]) -> CategoricalColumn:
        encoded, numeric_codes = (
            self._encode_dictionary(name),
            {*_parse_numeric_texts(missing_codes)},
        )
        spellings = [normalize_text(cell) for cell in encoded.dictionary.to_pylist()]
        if len(self.parts) > 1:  # one program writes 1 where another writes 1.0
            spellings = [*map(strip_zero_decimals, spellings)]
        values = sorted(value for value in set(spellings) if value.lower() not in missing_codes)
        values = (
            [value for value in values if numeric_codes.isdisjoint(_parse_numeric_texts([value]))]
            if numeric_codes
            else values
        )
        if all(map(_PLAIN_NUMBER.fullmatch, values)):
            values.sort(key=float)
        code_by_value = {value: code for code, value in enumerate(values)}
        codes = np.array([code_by_value.get(cell, -1) for cell in spellings])[
            encoded.indices.to_numpy()
        ]
        # `Male` and `male` are one category, but `Aa` and `AA` are two, so the user must decide.
        code_by_folded_value: dict[str, int] = {}
        for code, value in enumerate(() if name in self.text_names else values):
            if (
                other := code_by_folded_value.setdefault(
                    strip_zero_decimals(fold_name(value)), code
                )
            ) != code:
                rare, common = sorted(
                    (code, other), key=lambda candidate: int((codes == candidate).sum())
                )
                hint = f"Spell them alike or, if they differ, {describe_setting('text', [name])}"
                raise _create_cell_error(
                    self.parts, name, codes == rare, f"is nearly {values[common]!r}. {hint}"
                )
        return CategoricalColumn(tuple(values), codes)

    def _get_missing_codes(self, name: str) -> set[str]:
        return {
            *MISSING_CODES,
            *self._missing_codes.get("*", ()),
            *self._missing_codes.get(name, ()),
        }


read_table = InputTable


def _get_cells(part: TablePart, name: str) -> Cells:
    return part.columns[part.resolve_name(name)]


def _is_real(cells: Cells) -> bool:
    return any(predicate(cells.type) for predicate in _REAL_TYPE_PREDICATES)


def _cast_to_strings(part: TablePart, name: str) -> Cells:
    if pa.types.is_floating((cells := _get_cells(part, name)).type):
        cells = pc.if_else(pc.is_nan(cells.cast(pa.float64())), None, cells)
    try:
        return cells.cast(pa.string())
    except pa.ArrowException:
        problem = f"column {name!r} holds {cells.type}, not numbers or text"
        raise InputError(f"{part.source}: {problem}.") from None


def _read_part_numbers(part: TablePart, name: str, missing_codes: set[str]) -> Doubles:
    if _is_real(cells := _get_cells(part, name)):
        return np.asarray(cells.cast(pa.float64(), safe=False), np.float64)
    cells = _cast_to_strings(part, name)
    parsed = parse_numbers(
        cells, part.decimal or _infer_decimal_mark(part, name, cells), missing_codes
    )
    if parsed.dtype == bool:
        code = cells[int(parsed.argmax())].as_py().strip()[:60]
        problem = (
            "is not a number like the column's others. Correct it, or delete the row. If it means "
            f"a missing value, {describe_setting('missing', [code], name)}. If the column holds "
            f"categories, {describe_setting('text', [name])}"
        )
        raise _create_cell_error([part], name, parsed.astype(bool), problem)
    return parsed.astype(np.float64, copy=False)


def _infer_decimal_mark(part: TablePart, name: str, cells: Cells) -> str:
    """Infer the decimal mark from the column or, if that is ambiguous, from the rest of its file."""
    if marks := detect_decimal_marks(pa.array(sample_cells(cells), pa.string())):
        return marks[0]
    if len(part.decimal_marks) == 1:
        return part.decimal_marks[0]
    ambiguous_marks = ",." if part.decimal_marks or part.separator == ";" else ","
    if not any(has_character(cells, mark) for mark in ambiguous_marks):
        return "."
    if marks := detect_decimal_marks(pc.utf8_trim_whitespace(cells)):
        return marks[0]
    is_ambiguous = match_cells(cells, rf"^\D*\d+[{ambiguous_marks}]\d{{3}}\D*$")
    if (is_ambiguous := is_ambiguous & ~match_cells(cells, r"[$£]\d+,")).any():
        hint = (
            f'For a decimal point, {describe_setting("decimal", ".")}; for a decimal comma, say ","'
        )
        raise _create_cell_error(
            [part], name, is_ambiguous, f"may have a decimal or a thousands mark. {hint}"
        )
    return "."


def _create_cell_error(
    parts: Sequence[TablePart], name: str, is_invalid: Mask, problem: str
) -> InputError:
    row, count, part_index = int(is_invalid.argmax()), int(is_invalid.sum()), 0
    while row >= len(part := parts[part_index]):
        row, part_index = row - len(part), part_index + 1
    value = str(_cast_to_strings(part, name)[row].as_py() or "")[:60]
    location = f"{part.source}, {part.describe_row(row)}" + f" ({count:,} such rows)" * (count > 1)
    return InputError(f"{location}: {value!r} in column {name!r} {problem}.")


def _parse_numeric_texts(texts: Iterable[str]) -> list[float]:
    """Return the values of those `texts` that are numbers."""
    return [
        float(text)
        for text in texts
        if re.fullmatch(r"[-+]?(inf|(\d+\.?\d*|\.\d+)(e[-+]?\d+)?)", text)
    ]
