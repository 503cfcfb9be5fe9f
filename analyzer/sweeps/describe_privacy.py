"""Report blocks for risk, gap and membership metrics against ε."""

from collections.abc import Iterator

from fedgap.analyzer.report.document import (
    DocumentBlock,
    Explanation,
    Figure,
    Heading,
    Panel,
    PlotSeries,
    ReportTable,
)
from fedgap.analyzer.sections.base import CellResult
from fedgap.analyzer.sections.privacy import PrivacySection, format_epsilon_label
from fedgap.analyzer.stats.estimate import Estimate
from fedgap.analyzer.sweeps.grid import SweepGrid


def describe_privacy(grid: SweepGrid) -> Iterator[DocumentBlock]:
    """Yield a figure and a table against ε, with a curve for each setting of the other keys."""
    configs = {
        cell.index: grid.configs[cell.index].preamble.privacy for cell in grid.measured_cells
    }
    epsilons = {
        index: privacy.epsilon for index, privacy in configs.items() if privacy and privacy.epsilon
    }
    if len(set(epsilons.values())) < 2:
        return
    cells = sorted(
        (cell for cell in grid.measured_cells if cell.index in epsilons),
        key=lambda cell: epsilons[cell.index],
    )
    keys = [key for key in grid.keys if key.startswith("privacy")] or grid.keys
    lines = grid.group_into_lines(keys, cells)
    names = [*dict.fromkeys(name for cell in cells for name in _get_compared_estimates(cell))]
    label = format_epsilon_label(
        all(cell.get_section(PrivacySection).privacy.covers_release for cell in cells)
    )
    yield Heading("Against privacy")
    yield Explanation(
        "A smaller ε is a stronger guarantee, and takes more noise. The gap and the membership test "
        "show how much the final model reveals in fact."
    )
    panels = [
        Panel(
            name,
            [
                PlotSeries(
                    grid.format_label(line.settings),
                    [_get_compared_estimates(cell).get(name, Estimate()) for cell in line.cells],
                    [epsilons[cell.index] for cell in line.cells],
                )
                for line in lines
            ],
            label,
            log_x=True,
        )
        for name in names
    ]
    yield Figure("privacy", "Means over clients, against ε.", panels)
    rows = [
        [
            f"{epsilons[cell.index]:.3g}",
            grid.format_label(line.settings),
            *map(_get_compared_estimates(cell).get, names),
        ]
        for line in lines
        for cell in line.cells
    ]
    yield ReportTable("Against privacy", [label, "with", *names], rows, terminal_rows=200)


def _get_compared_estimates(cell: CellResult) -> dict[str, Estimate]:
    return cell.get_section(PrivacySection).get_empirical_metrics()
