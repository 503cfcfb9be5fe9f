"""Report blocks that compare a sweep's cells, and the detailed document of each cell."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from fedgap.analyzer.report.document import (
    Document,
    DocumentBlock,
    Explanation,
    Figure,
    Heading,
    Note,
    Panel,
    PlotSeries,
    ReportTable,
    RunDescription,
    Subtitle,
    Summary,
    TableEntry,
)
from fedgap.analyzer.report.formatting import format_count, format_setting_value, get_endpoints
from fedgap.analyzer.sections.base import CellResult
from fedgap.analyzer.sections.risks import RiskSection
from fedgap.analyzer.sweeps.budgets import BudgetVerdict
from fedgap.analyzer.sweeps.grid import SweepGrid
from fedgap.analyzer.sweeps.paired import SweepSection

_MAX_PANELS = 32  # per report; each takes about 15 ms to render


def describe_cells(grid: SweepGrid) -> Iterator[DocumentBlock]:
    """Yield the sweep's size, a figure and a table of all cells, and their notes."""
    federations = sum(cell.federations for cell in grid.all_cells)
    hidden = f" ({len(grid.duplicates):,} not shown: they repeat a cell that has no links)"
    sizes = (
        f"{format_count(len(grid.all_cells), 'cell')}, {format_count(federations, 'federation')}"
    )
    yield Subtitle(sizes + hidden * bool(grid.duplicates))
    descriptions = [
        cell.build_document("").get_blocks(RunDescription) for cell in grid.measured_cells
    ] or [[]]
    yield from (
        description
        for description in descriptions[0]
        if all(description in others for others in descriptions)
    )
    yield RunDescription(f"A cell is one choice of {', '.join(grid.keys)}.")

    extremes = [
        f"{cell.get_section(RiskSection).mean.test_risk} "
        f"({grid.format_label(grid.get_effective_settings(cell))})"
        for cell in get_endpoints(_sort_by_test_risk(grid))
    ]
    span = f"The test risk {'runs from' if extremes[1:] else 'is'} {' to '.join(extremes)}."
    too_few = " with an interval: raise replicates.datasets" * bool(grid.measured_cells)
    yield Summary(span if extremes else f"No cell has results{too_few}.")
    yield from map(Note, (*_describe_failures(grid), *_merge_notes(grid)))
    yield Heading("Every cell")
    yield Explanation(
        "Cells share their draws of the data, so the difference between two cells is often known "
        "far better than either of them. Below the table, each cell opens in full."
    )
    yield _build_figure(grid)
    yield _build_table(grid)


def build_cell_documents(
    grid: SweepGrid, verdicts: Sequence[BudgetVerdict], sweep_blocks: Sequence[DocumentBlock]
) -> list[Document]:
    """Build each cell's document, with figures only while the report is within `_MAX_PANELS`.

    Priority goes to the smallest sufficient budget, float32, and the extremes of the test risk.
    """
    ranked = [cell.index for cell in _sort_by_test_risk(grid)]
    preferred = [index for verdict in verdicts[:1] for index in (verdict.smallest, verdict.float32)]
    panel_count = sum(len(block.panels) for block in sweep_blocks if isinstance(block, Figure))
    documents = {
        cell.index: cell.build_document(
            f"Cell {cell.index}: {grid.format_label(grid.get_effective_settings(cell))}"
        )
        for cell in grid.cells
    }
    for index in dict.fromkeys([*preferred, *ranked[:1], *ranked[-1:], *ranked]):
        if index is not None:
            document = documents[index]
            panel_count += sum(len(figure.panels) for figure in document.get_blocks(Figure))
            blocks: list[DocumentBlock] = []
            for block in document.blocks:
                if not isinstance(block, Figure):
                    blocks.append(block)
                elif panel_count <= _MAX_PANELS:
                    blocks.append(block._replace(name=f"cell-{index}-{block.name}"))
            documents[index] = replace(document, blocks=blocks)
    return list(documents.values())


def _build_figure(grid: SweepGrid) -> Figure:
    cells = grid.measured_cells
    differences = (cell.get_section(SweepSection).difference for cell in cells)
    columns = grid.collect_key_numbers(cells) | {
        "Difference in test risk": [
            difference.test_risk if difference else 0.0 for difference in differences
        ]
    }
    names = [
        f"{cell.index}: {grid.format_values(grid.get_effective_settings(cell))}" for cell in cells
    ]
    panels = [
        Panel(name, [PlotSeries("", values, style="dots")], "cells", scale="auto", names=names)
        for name, values in columns.items()
    ]
    caption = (
        f"Means over clients, by {', '.join(grid.columns.values())}. The table names the cell that "
        "each difference is from."
    )
    return Figure("cells", caption, [*panels[:-1], panels[-1]._replace(required_values=[0])])


def _build_table(grid: SweepGrid) -> ReportTable:
    columns, rows = grid.collect_key_numbers(grid.cells), []
    for position, cell in enumerate(grid.cells):
        settings = grid.get_effective_settings(cell)
        row: list[TableEntry] = [
            str(cell.index),
            *(format_setting_value(settings.get(k, "–")) for k in grid.columns),
        ]
        row += [cell.status] if cell.reason else [column[position] for column in columns.values()]
        if not cell.reason and (difference := cell.get_section(SweepSection).difference):
            row += [difference.test_risk, str(difference.from_)]
        rows.append(row)
    names = [name[0].lower() + name[1:] for name in columns] or ["status"]
    headers = ["cell", *grid.columns.values(), *names, "difference in test risk", "from cell"]
    return ReportTable("Mean over clients", headers, rows, terminal_rows=200)


def _sort_by_test_risk(grid: SweepGrid) -> list[CellResult]:
    cells = [
        cell
        for cell in grid.measured_cells
        if cell.get_section(RiskSection).mean.test_risk.is_known
    ]
    return sorted(cells, key=lambda cell: cell.get_section(RiskSection).mean.test_risk.value)


def _merge_notes(grid: SweepGrid) -> Iterator[str]:
    """Yield the cells' notes, merging those that differ only in details, which are dropped."""
    groups: dict[str, dict[int, str]] = {}
    for cell in grid.measured_cells:
        for note in cell.notes:
            groups.setdefault(re.split(": | on clients? ", note)[0], {})[cell.index] = note
    for prefix, texts in groups.items():
        first, *others = set(texts.values())
        shortened = f"{prefix}{' on some clients' * (f'{prefix} on client' in first)}."
        cells_label = (
            "Every cell" if len(texts) == len(grid.measured_cells) else _format_cell_ranges(texts)
        )
        yield f"{cells_label}: {shortened if others else first}"


def _describe_failures(grid: SweepGrid) -> Iterator[str]:
    groups: dict[str, list[int]] = {}
    for cell in grid.cells:
        if cell.reason:
            groups.setdefault(f"{cell.status}: {cell.reason}", []).append(cell.index)
    return (f"{_format_cell_ranges(cells)}, {reason}" for reason, cells in groups.items())


def _format_cell_ranges(indices: Iterable[int]) -> str:
    """Format `indices` as in "Cells 0-3, 7"."""
    runs = [
        [index for _, index in run]
        for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    ]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"Cell{'s' * (sum(map(len, runs)) > 1)} {', '.join(spans)}"
