"""Analysis across the cells of a sweep: paired differences, sufficient budgets and rate fits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from fedgap.analyzer.io.logs import RunLog
from fedgap.analyzer.report.document import Document, Summary
from fedgap.analyzer.sections.base import AnalysisContext, CellResult
from fedgap.analyzer.sections.cell_differences import compute_row_differences
from fedgap.analyzer.stats.statistic import MEAN_INDEX
from fedgap.analyzer.sweeps.budgets import BudgetVerdict, evaluate_budgets
from fedgap.analyzer.sweeps.describe_budgets import describe_budgets
from fedgap.analyzer.sweeps.describe_cells import build_cell_documents, describe_cells
from fedgap.analyzer.sweeps.describe_privacy import describe_privacy
from fedgap.analyzer.sweeps.describe_rates import describe_rates
from fedgap.analyzer.sweeps.grid import SweepGrid
from fedgap.analyzer.sweeps.paired import CellDifference, ClientDifference, SweepSection
from fedgap.analyzer.sweeps.rates import RateFit, fit_rates


@dataclass(frozen=True)
class SweepResult:
    """The results that compare the cells of a sweep."""

    entries: Sequence[Sequence[str]]  # the swept keys; those of one entry vary together
    budgets: Sequence[BudgetVerdict]
    rates: Sequence[RateFit]
    _grid: SweepGrid

    @classmethod
    def from_cells(
        cls, run: RunLog, cells: list[CellResult], contexts: dict[int, AnalysisContext]
    ) -> Self:
        """Analyze the sweep, and append a `SweepSection` to each of `cells` that has results.

        That section has the cell's difference from its float32 cell, or else from the first cell.
        """
        grid = SweepGrid(run, cells, contexts)
        budgets = evaluate_budgets(grid)
        baselines = {
            index: verdict.float32
            for verdict in budgets
            if verdict.float32 is not None
            for index in (*verdict.references, *verdict.cells)
        }
        for index, context in contexts.items():
            baseline = baselines.get(index, grid.measured_cells[0].index)
            difference, clients = None, None
            if baseline != index and index not in grid.duplicates:
                baseline_context, names = contexts[baseline], context.cell.client_names
                has_same_clients = (
                    names == baseline_context.cell.client_names and not context.cell.draws_clients
                )
                rows = compute_row_differences(
                    context, baseline_context, [*range(len(names) * has_same_clients), MEAN_INDEX]
                )
                *client_rows, difference = (
                    CellDifference(**vars(row), from_=baseline) for row in rows
                )
                clients = [*map(ClientDifference, client_rows)] or None
            section = SweepSection(
                grid.ignored_keys.get(index), grid.duplicates.get(index), difference, clients
            )
            cells[index].sections.append(section)
        return cls(grid.entries, budgets, fit_rates(grid), grid)

    def build_document(self, title: str) -> Document:
        """Build the report. Its first finding is the smallest sufficient budget, if there is one."""
        grid, budgets = self._grid, [*describe_budgets(self._grid, self.budgets)]
        other_blocks = [
            *describe_privacy(grid),
            *describe_rates(grid, self.rates),
            *describe_cells(grid),
        ]
        if not any(verdict.float32 is not None for verdict in self.budgets):
            other_blocks += [block for block in budgets if isinstance(block, Summary)]
            budgets = [block for block in budgets if not isinstance(block, Summary)]
        blocks = budgets + other_blocks
        return Document(title, blocks, cells=build_cell_documents(grid, self.budgets, blocks))
