"""Output-independent document blocks, which the other modules of this package render.

A plain string is a paragraph. All text is literal, and is never parsed as markup.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fedgap.analyzer.stats.estimate import ABSENT, Estimate
from fedgap.protocol.arrays import Array

# Based on the Okabe-Ito palette, which color-blind readers can distinguish.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#b4589a", "#c78a00", "#3ba3dc", "#6a51a3", "#7f6550")
BLUE, ORANGE, GREEN, PINK = COLORS[:4]
TEXT_COLOR, GRAY = "#1d2733", "#5b6776"
MAX_LABELED_ROWS = 42  # A panel with more rows is drawn vertically, without labels.


class Heading(str):
    """Starts a section of the page. A section without results is omitted."""


class Explanation(str):
    """Explains the results that follow it. The terminal omits it."""


class Summary(str):
    """A finding, shown at the top of the page and at the end of the terminal output."""


class Subtitle(str):
    """The size of the run, shown next to the title."""


class RunDescription(str):
    """A sentence about the configuration, shown under the title."""


class Note(str):
    """A warning, shown with the summary."""


class OmissionReason(str):
    """Why a result is missing. The page lists these at its end."""


class KeyMetric(NamedTuple):
    """A number at the top of the page. With `show_in_sweep`, a sweep lists and plots it by cell."""

    name: str
    estimate: Estimate
    show_in_sweep: bool = False


TableEntry = str | Estimate | None


class ReportTable(NamedTuple):
    """A table whose first column labels the rows. A column of only None and `ABSENT` is omitted."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[TableEntry]]
    total: Sequence[TableEntry] = ()  # A last row, which is never truncated.
    terminal_rows: int = 24  # 0 for a table that only the HTML page shows.
    truncation_hint: str = ""  # Where to find the rows that the terminal omits.

    def format_rows(self, max_rows: int) -> tuple[list[str], list[list[str]], list[str]]:
        """Return the headers, the first `max_rows` rows and the total, as text."""
        rows = [
            ["" if entry is None or entry is ABSENT else str(entry) for entry in row]
            + [""] * (len(self.headers) - len(row))
            for row in (self.headers, *self.rows[:max_rows], self.total)
        ]
        columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
        headers, *body, total = (
            [column[index] for column in columns] for index in range(len(rows))
        )
        return headers, body, total if self.total else []


class PlotSeries(NamedTuple):
    """Values drawn in one color, with their intervals if they are estimates.

    A "reference" is dashed and does not extend the axis limits; without `x` it is a horizontal line. An
    "outline" connects its points in sequence order instead of sorting them by `x`.
    """

    label: str
    values: Sequence[Estimate | float]
    x: Sequence[float] = ()
    style: Literal["line", "dots", "steps", "bars", "reference", "outline"] = "line"
    color: str = ""  # The default is the next of `COLORS`.


class Panel(NamedTuple):
    """One pair of axes. With `names` it is horizontal, with one row for each name."""

    title: str
    series: Sequence[PlotSeries]
    x_label: str = ""
    log_x: bool = False
    scale: Literal["linear", "log", "auto", "none"] = "linear"  # "none" hides the axes.
    required_values: Sequence[float] = ()  # The axis includes these values; 0 gets a line.
    names: Sequence[str] = ()
    vertical_lines: Mapping[str, float] = {}  # x positions, by label.
    max_value: float | None = None  # An upper limit on the axis.


class Figure(NamedTuple):
    """Panels under one caption. It is also saved as figures/`name`.svg."""

    name: str
    caption: str
    panels: Sequence[Panel]


class CsvSheet(NamedTuple):
    """Columns for the file `name`.csv, which concatenates all cells and adds a `cell` column."""

    name: str
    columns: Mapping[str, Array | Sequence[str | float | None]]


DocumentBlock = str | KeyMetric | ReportTable | Figure | CsvSheet


@dataclass(frozen=True)
class Document:
    """The report of a cell, or of a sweep with its cells."""

    title: str
    blocks: Sequence[DocumentBlock]
    digest: str | None = None
    cells: Sequence[Document] = ()

    def get_blocks[Kind](self, block_type: type[Kind]) -> list[Kind]:
        """Return the blocks of type `block_type`, excluding those of nested cells."""
        return [block for block in self.blocks if isinstance(block, block_type)]
