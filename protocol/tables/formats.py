"""Reading one file, data frame or array into named, untyped columns."""

import csv
import difflib
import io
import json
import re
import shlex
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from fedgap.protocol.config.memory_tables import get_memory_table, is_memory_table
from fedgap.protocol.errors import InputError
from fedgap.protocol.paths import check_local_path, format_literal_path
from fedgap.protocol.tables.cells import (
    Cells,
    detect_decimal_marks,
    fold_name,
    normalize_text,
    sample_cells,
)

MAX_TABLE_BYTES = 4e9
_WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
# Never detected: chardet prefers these to Windows-1252 for many tables with few accented letters.
_EXCLUDED_ENCODINGS = ("big5", "cp874", "cp1257", "tis-620")
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|Unnamed: 0(\.\d+)*")  # pandas' names


class TablePart:
    """One of the files, frames or arrays whose rows form a table."""

    def __init__(
        self,
        data: Any,
        names: Sequence[str] | None = None,
        missing_codes: Collection[str] = (),
        sheet: str | int | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
    ) -> None:
        """Read `data`, a path or an in-memory table. `InputTable` documents the other arguments.

        `missing_codes` are used here only to distinguish data rows from a header.
        """
        is_path = isinstance(data, str | PathLike)
        self.source = str(data) if is_path else f"the {type(data).__name__}"
        check_local_path(data if is_path else None)
        self.decimal, self.separator = decimal, ""
        self.reading_note = ""  # which sheet or encoding was detected, and how to override it
        self.describe_row: Callable[[int], str] = "row {} (from 0)".format
        suffix = Path(data).suffix.lower() if is_path else ""
        if sheet is not None and suffix not in _WORKBOOK_SUFFIXES:
            raise InputError(f"{self.source} is not a workbook, so leave `sheet` out.")
        try:
            if (is_in_memory := is_path and is_memory_table(str(data))) or suffix in {
                ".parquet",
                ".pq",
            }:
                file = (
                    io.BytesIO(get_memory_table(str(data)))
                    if is_in_memory
                    else format_literal_path(data)
                )
                table = self._read_parquet(file)
            elif not is_path or suffix in {".npy", ".npz"}:
                table = _to_arrow(self.source, self._read_numpy(data) if is_path else data)
            elif suffix in _WORKBOOK_SUFFIXES:
                table = self._parse_delimited(
                    self._read_workbook(data, sheet), names, missing_codes
                )
            else:
                table = self._parse_delimited(self._read_text(data, encoding), names, missing_codes)
            self._assign_column_names(table, names)
        except InputError as error:
            raise InputError(f"{error} {self.reading_note}".rstrip()) from None
        except UnicodeDecodeError as error:
            raise InputError(
                f"{self.source} cannot be read as text: {error}. To name its encoding, "
                f"{describe_setting('encoding', 'NAME')}."
            ) from error
        except Exception as error:  # each format's library has its own exception classes
            raise InputError(f"{self.source} cannot be read: {error}") from error

    def __len__(self) -> int:
        return len(self.columns[self.names[0]])

    def resolve_name(self, name: str) -> str:
        """Return this part's spelling of the column `name`, ignoring letter case and whitespace.

        Raises:
            InputError: No column matches, or several do.
        """
        if self._name_counts[name] == 1:
            return name
        matches = [
            column_name for column_name in self.names if fold_name(column_name) == fold_name(name)
        ]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise InputError(
                f"{self.source} has {len(matches)} columns named {name!r}. Rename one."
            )
        folded = {fold_name(column_name): column_name for column_name in self.names}
        hint = f"It has {', '.join(map(repr, self.names[:30]))}{' and more' * (len(folded) > 30)}."
        if close_matches := difflib.get_close_matches(fold_name(name), folded, 1):
            hint = f"Did you mean {folded[close_matches[0]]!r}?"
        if self.names[0] == "column 1" and self.names[-1].startswith("column "):
            setting = describe_setting("columns", ["a", "b"])
            hint = f"It has no header: say 'column 1' and so on, or {setting}."
        hint = f"{hint} {self.reading_note}".rstrip()
        raise InputError(f"{self.source} has no column {name!r}. {hint}")

    @cached_property
    def decimal_marks(self) -> list[str]:
        """The unambiguous decimal marks in a sample of all string columns."""
        texts = (cells for cells in self.columns.values() if cells.type == pa.string())
        return detect_decimal_marks(
            pa.array([cell for cells in texts for cell in sample_cells(cells)], pa.string())
        )

    def _assign_column_names(self, table: pa.Table, custom_names: Sequence[str] | None) -> None:
        """Set `names`, `columns` and `index_names`. Drop columns with neither a name nor a value."""
        if not table.num_columns or not table.num_rows:
            raise InputError(f"{self.source} has no rows of data.")
        names = [*map(normalize_text, table.column_names)]
        dictionary_type = pa.dictionary(pa.int32(), pa.string())
        columns = [
            column.cast(dictionary_type) if pa.types.is_dictionary(column.type) else column
            for column in table.columns
        ]
        index_names = [*map(str, (table.schema.pandas_metadata or {}).get("index_columns", []))]
        if not names[0] and any(names):
            index_names.append("column 1")  # pandas and R write the index first, under no name
        kept_indices = [i for i, name in enumerate(names) if name or not _is_empty(columns[i])]
        if custom_names is not None:
            if any(names) and [*map(fold_name, names)] != [*map(fold_name, custom_names)]:
                raise InputError(f"{self.source} names its own columns, so leave `columns` out.")
            if not max(kept_indices, default=0) < len(custom_names) <= len(names):
                mismatch = f"{len(names)} columns, but `columns` has {len(custom_names)} names"
                raise InputError(f"{self.source} has {mismatch}.")
            names, kept_indices = [*map(normalize_text, custom_names)], [*range(len(custom_names))]
        self.names = tuple(names[i] or f"column {i + 1}" for i in kept_indices or [0])
        self.columns = {
            name: columns[i] for name, i in zip(self.names, kept_indices or [0], strict=True)
        }
        self.index_names = {
            name
            for name in self.names
            if name in map(normalize_text, index_names) or _UNNAMED_INDEX.fullmatch(name)
        }
        self._name_counts = Counter(self.names)

    def _parse_delimited(
        self, text: str, names: Sequence[str] | None, missing_codes: Collection[str]
    ) -> Any:
        from fedgap.protocol.tables.delimited import DelimitedText

        file = DelimitedText(self.source, text.encode(), names, missing_codes, self.separator)
        self.describe_row, self.separator = file.describe_row, file.separator
        return pa.table(file.columns, names=file.header or [""] * len(file.columns))

    def _read_text(self, path: Path, encoding: str | None) -> str:
        import chardet

        with pa.input_stream(format_literal_path(path)) as file:  # also decompresses .gz
            data: bytes = file.read()
        used_encoding = (
            encoding
            or chardet.detect(
                data,
                encoding_era=chardet.EncodingEra.MODERN_WEB,
                max_bytes=len(data) + 1,
                exclude_encodings=_EXCLUDED_ENCODINGS,
            )["encoding"]
        )
        if (
            used_encoding
            and not encoding
            and not used_encoding.lower().startswith(("ascii", "utf"))
        ):
            self.reading_note = (
                f"The encoding of {Path(path).name} was guessed as {used_encoding}. If its text looks "
                f"wrong, name the right one: for example, {describe_setting('encoding', 'cp1252')}."
            )
        return data.decode(used_encoding or "utf-8").removeprefix("\ufeff")

    def _read_workbook(self, path: Path, sheet: str | int | None) -> str:
        """Return a sheet as tab-separated text, so that header detection is shared with text files."""
        from python_calamine import load_workbook

        from fedgap.protocol.tables.workbooks import read_candidate_sheets, read_sheet

        with load_workbook(path) as workbook:
            sheets = workbook.sheet_names
            sheet_by_key = {
                key: name
                for number, name in enumerate(sheets, 1)
                for key in (str(number), fold_name(name))
            }
            if not sheet:
                candidates = read_candidate_sheets(workbook)
            elif (name := sheet_by_key.get(fold_name(str(sheet)))) is not None:
                candidates = {name: read_sheet(workbook, name)}
            else:
                raise InputError(f"{path} has no sheet {sheet!r}. It has {str(sheets)[1:-1]}.")
        if len(candidates) != 1:
            problem = (
                "more than one may hold the table" if candidates else "no visible one has data"
            )
            raise InputError(
                f"{path} has the sheets {str(sheets)[1:-1]}, and {problem}. To select one, "
                f"{_describe_sheet_setting([*(candidates or sheets)][-1])}."
            )
        ((sheet_name, rows),) = candidates.items()
        self.source += f", sheet {sheet_name!r}" * (len(sheets) > 1)
        if not sheet and (other_sheets := [name for name in sheets if name != sheet_name]):
            self.reading_note = (
                f"Only the sheet {sheet_name!r} was read, and not {str(other_sheets)[1:-1]}. To read "
                f"another, {_describe_sheet_setting(other_sheets[0])}."
            )
        self.separator = "\t"
        csv.writer(text := io.StringIO(), "excel-tab").writerows(
            [_format_workbook_cell(cell, self.decimal or ".") for cell in row] for row in rows
        )
        return text.getvalue()

    def _read_parquet(self, path_or_buffer: Any) -> pa.Table:
        with pa.parquet.ParquetFile(path_or_buffer) as file:
            check_size(self.source, 4 * file.metadata.num_rows * file.metadata.num_columns)
            return file.read(use_threads=False)

    def _read_numpy(self, path: Path) -> Any:
        """Read a .npy or .npz file. Pickled objects, which could run code, are never loaded."""
        if Path(path).suffix.lower() == ".npy":
            return np.lib.format.open_memmap(path, "r")  # reads no values yet
        with zipfile.ZipFile(path) as archive, np.load(path) as arrays:
            check_size(self.source, sum(entry.file_size for entry in archive.infolist()))
            return dict(arrays)


def describe_setting(key: str, value: Any, column: str | None = None) -> str:
    """Return instructions for setting `key` of [data] to `value`, in a study and with --set.

    With `column`, the value is the table `{column = value}`.
    """
    text = format_toml(value if column is None else {column: value})
    argument = shlex.quote(f"data.{key}={text}")
    return f"put `{key} = {text}` under [data], or pass --set {argument}"


def format_toml(value: Any) -> str:
    """Return `value` as inline TOML, which is JSON with " = " after each key."""
    text = json.dumps(value, ensure_ascii=False, separators=(", ", " = "), default=_to_builtin)
    return escape_toml_controls(text)


def escape_toml_controls(text: str) -> str:
    """Return `text` with TOML escapes for non-printable characters."""
    return "".join(char if char.isprintable() else f"\\U{ord(char):08X}" for char in text)


def serialize_parquet(frame: Any) -> bytes:
    """Return a frame or array as Parquet bytes. Equal values give equal bytes."""
    part, file = TablePart(frame), io.BytesIO()
    is_unnamed = part.names == tuple(f"column {index + 1}" for index in range(len(part.names)))
    names = [""] * len(part.names) if is_unnamed else list(part.names)
    metadata = {"pandas": json.dumps({"index_columns": sorted(part.index_names)})}
    table = pa.table([part.columns[name] for name in part.names], names, metadata=metadata)
    pa.parquet.write_table(
        table.combine_chunks(), file, use_dictionary=False, write_statistics=False
    )
    return file.getvalue()


def _to_builtin(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else list(value)


def _format_workbook_cell(cell: Any, mark: str) -> str:
    """Return `cell` as text. The number 1.234 becomes 1.2340, so it cannot be read as 1,234."""
    if not isinstance(cell, float):
        return normalize_text(str(cell))
    digits = repr(cell)
    return (digits + "0" if digits[-4:-3] == "." else digits.removesuffix(".0")).replace(".", mark)


def _describe_sheet_setting(name: str) -> str:
    return f"{describe_setting('sheet', name)} (`fedgap init` also takes --sheet)"


def check_size(source: str, byte_count: float) -> None:
    """Raise `InputError` if `byte_count` exceeds `MAX_TABLE_BYTES`.

    The limit exists because every process that hosts clients keeps the table in memory.
    """
    if byte_count > MAX_TABLE_BYTES:
        raise InputError(
            f"{source} takes {byte_count / 1e9:.1f} GB, past the limit of {MAX_TABLE_BYTES / 1e9:.0f} GB "
            "for a table. Use fewer of its rows or columns."
        )


def _is_empty(cells: Cells) -> bool:
    return cells.type == pa.string() and not any(cell.as_py().strip() for cell in cells.drop_null())


def _to_arrow(source: str, data: Any) -> pa.Table:
    """Convert `data` to Arrow. Trailing axes are flattened: `x` [row, 2] gives `x[0]` and `x[1]`."""
    if hasattr(data, "iterrows"):  # pandas, whose object columns may mix numbers and strings
        object_dtypes = {name: dtype for name, dtype in data.dtypes.items() if dtype.kind == "O"}
        data = data.astype(dict.fromkeys(object_dtypes, "string"))
        data = data.astype(
            {name: "category" for name in object_dtypes if object_dtypes[name] == "category"}
        )
        return pa.Table.from_pandas(data.rename(columns=str), nthreads=1)
    if hasattr(data, "__arrow_c_stream__"):
        return pa.table(data)
    if not isinstance(data, Mapping):
        fields = (data := np.asanyarray(data)).dtype.names
        data = {name: data[name] for name in fields} if fields else {"": data}
    arrays = {str(name): np.asanyarray(array) for name, array in data.items()}
    check_size(source, sum(max(array.nbytes, 4 * array.size) for array in arrays.values()))
    lengths = {name: len(array) for name, array in arrays.items() if array.ndim and array.size}
    if len(set(lengths.values())) > 1:
        raise InputError(f"{source}: the arrays must have equally many rows, but have {lengths}.")
    names, columns = [], []
    for name, length in lengths.items():
        array = arrays[name].astype(arrays[name].dtype.newbyteorder("="), copy=False)
        if array.dtype.kind in "cV":
            raise InputError(f"{source} holds {array.dtype} values, not real numbers or text.")
        for index, column in enumerate(array.reshape(length, -1).T):
            names.append(f"{name}[{index}]" if name and array.ndim > 1 else name)
            is_none = np.array([cell is None for cell in column]) if column.dtype == "O" else None
            column = column.astype(str) if column.dtype.kind in "OSMm" else column
            columns.append(pa.array(column, mask=is_none))
    return pa.table(columns, names=names)
