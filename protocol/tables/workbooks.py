"""The sheets of a workbook: their rows, and which of them may hold the table."""

from typing import Any

from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

SheetRows = list[list[Any]]


def read_sheet(workbook: CalamineWorkbook, name: str) -> SheetRows:
    """All rows from the top of the sheet, so that a row's index gives its line number."""
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
    return sheet.to_python(skip_empty_area=False)


def read_candidate_sheets(workbook: CalamineWorkbook) -> dict[str, SheetRows]:
    """The rows of the sheet that holds the table, by its name. Several sheets if that is ambiguous.

    Hidden, empty and cover sheets are skipped. The first visible sheet is unambiguous unless it is
    a cover, or another sheet has more rows under a different first row.
    """
    visible = {
        sheet.name: read_sheet(workbook, sheet.name)
        for sheet in workbook.sheets_metadata
        if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
    }
    filled = {name: _drop_blank_rows(rows) for name, rows in visible.items()}
    filled = {name: rows for name, rows in filled.items() if rows}
    names = [name for name, rows in filled.items() if not _is_cover(rows)] or [*filled]
    if names and names[0] == next(iter(filled)):
        first = filled[names[0]]
        names[1:] = [
            name
            for name in names[1:]
            if len(filled[name]) > len(first) and filled[name][0] != first[0]
        ]
    return {name: visible[name] for name in names}


def _drop_blank_rows(rows: SheetRows) -> SheetRows:
    return [row for row in rows if any(cell != "" for cell in row)]


def _is_cover(rows: SheetRows) -> bool:
    """Whether `rows` have neither two rows of several cells nor a single column of numbers."""
    wide_row_count = sum(len(row) - row.count("") > 1 for row in rows)
    return wide_row_count < 2 and 2 * sum(map(_has_number, rows)) <= len(rows)


def _has_number(row: list[Any]) -> bool:
    return any(isinstance(cell, int | float) for cell in row)
