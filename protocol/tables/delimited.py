"""Delimited text: CleverCSV detects the separator, and pyarrow splits the text into cells."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

import clevercsv
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedgap.protocol.errors import InputError
from fedgap.protocol.tables.cells import Cells, fold_name, has_character, is_number
from fedgap.protocol.tables.header import TextRow, find_header

_PREVIEW_ROW_COUNT = 60
_QUOTED = rb'(?<![^,;\t| \r\n])"(?:[^"]++|"")*+"'  # a quoted cell, which may span lines
_ROW = re.compile(rb"(?:%s|[^\r\n])++" % _QUOTED)
_SUMMARY_LABELS = {"total", "totals", "grandtotal", "sum", "mean", "average"}


class DelimitedText:
    """UTF-8 text parsed into a `header` and string `columns`, without its blank rows."""

    def __init__(
        self,
        source: str,
        text: bytes,
        names: Sequence[str] | None,
        missing_codes: Collection[str],
        separator: str,
    ) -> None:
        self._source, self._text = source, text
        raw_rows = islice(
            (row[0] for row in _ROW.finditer(text) if row[0].strip()), _PREVIEW_ROW_COUNT
        )
        lines = [re.sub(_QUOTED, b'"x"', row).decode() for row in raw_rows]  # structure only
        self.separator = separator or _detect_separator(lines)
        rows = list(islice(self._iterate_rows(), _PREVIEW_ROW_COUNT))
        if not rows:
            raise InputError(f"{source} is empty.")
        self.header, self._column_count, self._data_start = find_header(
            source, rows, names, missing_codes
        )
        if self._data_start == len(rows):
            raise InputError(f"{source} has a header and no rows of data.")
        # pyarrow cannot skip spaces that align columns or precede a quote.
        padding = r"^ |  | $" if self.separator == " " else rf'[{self.separator}] +"'
        is_padded = any(re.search(padding, line) for line in lines)
        self.columns = (
            not is_padded and self._parse_with_arrow(rows[self._data_start].line)
        ) or self._parse_with_csv()
        column = next(cells for cells in self.columns if cells[-1].as_py().strip())
        label = column[-1].as_py()
        if (
            fold_name(label).rstrip(":") in _SUMMARY_LABELS
            and pc.sum(pc.equal(column, label)).as_py() == 1
        ):
            raise InputError(
                f"{source}: {self.describe_row(len(column) - 1)} looks like a summary ({label!r}) "
                "and not like data. Delete it or, if it is data, move it up."
            )

    def describe_row(self, row: int) -> str:
        """Return "line N" for the data row `row`. Lines are counted only for error messages."""
        return f"line {next(islice(self._iterate_rows(), self._data_start + row, None)).line}"

    def _iterate_rows(self) -> Iterator[TextRow]:
        csv.field_size_limit(2**31 - 1)  # by default, a cell over 131,072 characters is an error
        file = io.TextIOWrapper(io.BytesIO(self._text), encoding="utf-8", newline="")
        lines = map(str.strip, file) if self.separator == " " else file
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        line = 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield TextRow(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{self._source}: the row on line {line} has a quote that is not closed at the end "
                f'of its cell ({error}). Close it, and write a quote inside a cell as "".'
            ) from None

    def _parse_with_arrow(self, first_line: int) -> list[Cells]:
        """Return the columns, or an empty list if the text needs the slower, strict `csv` parser."""
        names = [str(index) for index in range(self._column_count)]
        read_options = pa.csv.ReadOptions(
            column_names=names, skip_rows=first_line - 1, block_size=1 << 22, use_threads=False
        )
        parse_options = pa.csv.ParseOptions(delimiter=self.separator, newlines_in_values=True)
        convert_options = pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        try:
            table = pa.csv.read_csv(
                pa.BufferReader(self._text), read_options, parse_options, convert_options
            )
        except pa.ArrowInvalid:
            return []
        if any(has_character(column, end) for column in table.columns for end in "\r\n"):
            return []  # possibly an unclosed quote, into which pyarrow would merge later rows
        is_blank = np.ones(len(table), bool)
        for column in table.columns:
            is_blank &= pc.equal(pc.utf8_trim_whitespace(column), "").to_numpy()
            if not is_blank.any():
                return list(table.columns)
        return list(table.filter(~is_blank).columns)

    def _parse_with_csv(self) -> list[Cells]:
        rows, batches = islice(self._iterate_rows(), self._data_start, None), []
        while batch := list(islice(rows, 2000)):
            for line, cells in (row for row in batch if len(row.cells) != self._column_count):
                raise InputError(
                    f"{self._source}: line {line} has {len(cells)} cells, where the table has "
                    f"{self._column_count}: {self.separator.join(cells)[:60]!r}. Complete or "
                    "delete the line, and quote any cell that holds the separator."
                )
            batches.append([*map(pa.array, zip(*(row.cells for row in batch), strict=True))])
        return [pa.chunked_array(chunks) for chunks in zip(*batches, strict=True)]


def _detect_separator(lines: list[str]) -> str:
    """Detect the separator from about 8,000 characters of the later `lines`, after any title."""
    body = lines[len(lines) // 2 if len(lines) > 20 else 0 :]
    body = body[: max(3, 8000 // max(map(len, body), default=1))]
    sample = "\n".join(body).replace("\0", "")
    dialect = clevercsv.Detector().detect(sample, delimiters=",;\t|") if sample else None
    if dialect and dialect.delimiter:
        return dialect.delimiter
    is_space_separated = all(
        len(line.split()) > 1 and any(map(is_number, line.split())) for line in body[-2:]
    )
    return " " if is_space_separated else ","
