"""Detection of the header and the first data row of a text file."""

from collections.abc import Collection, Sequence
from itertools import takewhile
from statistics import median_high, mode
from typing import NamedTuple

from fedgap.protocol.errors import InputError
from fedgap.protocol.tables.cells import fold_name, is_number


class TextRow(NamedTuple):
    """A row of text that is not blank, and the line on which it starts."""

    line: int
    cells: list[str]


def find_header(
    source: str,
    rows: list[TextRow],
    custom_names: Sequence[str] | None,
    missing_codes: Collection[str],
) -> tuple[list[str] | None, int, int]:
    """Locate the header among the first `rows` of the file `source`.

    The header is the non-numeric row with the most filled cells above the first numeric row. Rows above
    it are titles. Every row below it is data, so a wrong choice puts text in a numeric column, which is
    reported as an error.

    Args:
        source: The file's name, for error messages.
        rows: Its first non-blank rows.
        custom_names: The user's `columns`, if set.
        missing_codes: Lowercase codes for missing values.

    Returns:
        The header's cells or None, the number of columns, and the index of the first data row.

    Raises:
        InputError: The header is ambiguous, or conflicts with the data or with `custom_names`.
    """

    def score_cell(cell: str) -> int:
        """Return 1 for a number or missing-value code, -1 for other text, and 0 for a blank."""
        return (
            0
            if not cell.strip()
            else 1
            if cell.strip().lower() in missing_codes or is_number(cell)
            else -1
        )

    column_count = mode(len(row.cells) for row in rows[len(rows) // 2 :])
    body = [row for row in rows[len(rows) // 2 :] if len(row.cells) == column_count]
    columns = enumerate(zip(*(row.cells for row in body), strict=True))
    numeric_columns = [
        i for i, cells in columns if any(map(is_number, cells)) and sum(map(score_cell, cells)) >= 0
    ]
    is_data = [
        len(cells) == column_count and sum(score_cell(cells[i]) for i in numeric_columns) > 0
        for _, cells in rows
    ]
    filled_counts, median_filled = (
        [*map(_count_filled_cells, rows)],
        median_high(map(_count_filled_cells, body)),
    )
    first_data_index = next(
        (i for i in range(len(rows)) if is_data[i] and 2 * filled_counts[i] > median_filled),
        len(rows),
    )
    text_row_indices = [i for i in range(first_data_index) if not is_data[i]]
    is_comment = [row.cells[0].startswith(("#", "sep=")) for row in rows]
    if custom_names is not None:  # a header may only repeat the user's names
        for row_index in text_row_indices:
            if [*filter(None, map(fold_name, rows[row_index].cells))] == [
                *map(fold_name, custom_names)
            ]:
                return None, column_count, row_index + 1
        title_indices = [
            i for i in text_row_indices if is_comment[i] or filled_counts[i] == 1 < column_count
        ]
        row_index = next(i for i in range(len(rows) + 1) if i not in title_indices)
        if (
            first_data_index < len(rows)
            and row_index in text_row_indices
            and not any(map(is_number, rows[row_index].cells))
        ):
            raise InputError(
                f"{source}: line {rows[row_index].line} looks like a header, with other names than "
                "`columns`. Leave `columns` out, or delete that line."
            )
        return None, column_count, row_index
    if first_data_index < len(rows) and all(
        filled_counts[i] < column_count / 2 or is_comment[i] for i in text_row_indices
    ):
        if _is_numbered(source, rows[first_data_index:], numeric_columns):
            return rows[first_data_index].cells, column_count, first_data_index + 1
        if all(is_comment[i] and len(rows[i].cells) != column_count for i in text_row_indices):
            return None, column_count, len([*takewhile(bool, is_comment)])
    row_index = max(
        text_row_indices, key=lambda i: min(filled_counts[i], column_count) - is_comment[i] / 2
    )
    line, names = rows[row_index]
    is_last_column_blank = not any(row.cells[-1].strip() for row in body)
    if (
        any(name.strip() for name in names[column_count:])
        or len(names) < column_count - is_last_column_blank
    ):
        raise InputError(
            f"{source}: line {line} has {len(names)} names, but line {body[0].line} has {column_count} "
            "cells. Give each column one name, and quote any cell that holds the separator."
        )
    return [*names, ""][:column_count], column_count, row_index + 1


def _is_numbered(source: str, rows: list[TextRow], numeric_columns: list[int]) -> bool:
    """Return whether a first row such as 0, 1, 2 or 2019, 2020 is a header, as in a data frame."""
    numeric_cells = (
        [cells[i].strip() for i in numeric_columns if i < len(cells)] for _, cells in rows
    )
    labels, *later_rows = (
        [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 10]
        for cells in numeric_cells
    )
    if len(labels) < max(2, len(numeric_columns) - 1) or not later_rows:
        return False
    is_consecutive = labels == list(range(labels[0], labels[0] + len(labels)))
    differs_from_data = all(len(other) < len(labels) for other in later_rows)
    if is_consecutive and not differs_from_data and len(labels) > 3:
        raise InputError(
            f"{source}: line {rows[0].line} counts up from {labels[0]}, so it may be names or data. "
            "Put a header of words in its place, or above it."
        )
    return is_consecutive and differs_from_data


def _count_filled_cells(row: TextRow) -> int:
    """Count the non-blank cells. A lone leading blank counts: it is a data frame's unnamed index."""
    is_filled = [bool(cell.strip()) for cell in row.cells]
    return len(is_filled) if all(is_filled[1:]) else sum(is_filled)
