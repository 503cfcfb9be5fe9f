"""The result object of the Python API."""

from __future__ import annotations  # Some types are imported only for the type checker.

import logging
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from fedgap.analyzer.analysis import RunResult, analyze_run
from fedgap.analyzer.io.logs import RunLog
from fedgap.analyzer.report import sheets, terminal
from fedgap.analyzer.report.formatting import format_settings
from fedgap.analyzer.report.page import ReportPage
from fedgap.analyzer.report.tree import to_json
from fedgap.analyzer.sections.base import AnalysisContext
from fedgap.analyzer.sections.cell_differences import compute_row_differences
from fedgap.analyzer.sections.flower_app.analysis import analyze_app
from fedgap.analyzer.sections.flower_app.log_reader import AppRun, is_app_directory
from fedgap.analyzer.stats.statistic import MEAN_INDEX
from fedgap.protocol.errors import DivergedError, FedgapError, InputError
from fedgap.protocol.log.manifest import write_file_atomically

if TYPE_CHECKING:
    import pandas


class Analysis(terminal.PrintableResult):
    """The output of `fedgap analyze --json`, as a dict.

    `str` gives the command's tables, and a notebook displays the HTML report.
    """

    run: RunLog | None = None  # None for a Flower app.
    report: Path | None = None  # The path of report.html, once it is saved.

    def __init__(self, result: RunResult, run_directory: Path) -> None:
        self.result, self.run_directory, self.document = (
            result,
            run_directory,
            result.build_document(),
        )
        super().__init__(result, terminal.select_terminal_blocks(self.document))

    @classmethod
    def from_directory(
        cls, run_directory: str | PathLike[str], settings: Mapping[str, Any] | None = None
    ) -> Self:
        """Analyze the run directory of a study or of a Flower app, without writing to it.

        Args:
            run_directory: The directory to read.
            settings: Overrides of `analysis.*` keys.

        Raises:
            InputError: It is not a run directory, or `settings` are invalid.
            DamageError: A log file is corrupt.
        """
        if is_app_directory(run_directory):
            return cls(analyze_app(AppRun(run_directory), settings), Path(run_directory))
        run = RunLog.open(run_directory, settings)
        analysis = cls(analyze_run(run), run.directory)
        analysis.run = run
        return analysis

    def save_report(self) -> None:
        """Write the CSV files, figures/ and report.html to the run directory. Log an `OSError`."""
        directory = self.run_directory
        try:
            (directory / "figures").mkdir(mode=0o700, exist_ok=True)
            for name, content in sheets.render_files(self.result):
                write_file_atomically(directory / name, content)
            page = ReportPage(self.document)
            for name in page.find_stale_figures(directory / "report.html"):
                (directory / "figures" / f"{name}.svg").unlink(missing_ok=True)
            for name, drawing in page.drawings.items():
                write_file_atomically(directory / "figures" / f"{name}.svg", drawing.file)
            write_file_atomically(
                directory / "report.html", page.render_html(standalone=True).encode()
            )
        except OSError as error:
            logging.getLogger("fedgap").warning(
                "The report and results.csv could not be saved in %s: %s.",
                directory,
                error.strerror,
            )
        else:
            self.report = directory / "report.html"

    def to_frame(self) -> pandas.DataFrame:
        """Return results.csv as a data frame, with one row for each estimate.

        Raises:
            FedgapError: pandas is not installed.
        """
        try:
            import pandas
        except ImportError:
            raise FedgapError("A data frame needs pandas: pip install pandas") from None
        columns, rows = sheets.tabulate_estimates(self.result)
        return pandas.DataFrame(rows, columns=columns).astype({"cell": "Int64", "round": "Int64"})

    def difference(self, cell: int, baseline: int) -> Any:
        """Return one cell's means over clients minus another's, paired by dataset.

        Args:
            cell: A cell index.
            baseline: The index of the cell to subtract.

        Returns:
            A dict from each quantity that both cells have to its estimate, as in the JSON.

        Raises:
            InputError: Either cell has no results, or this is a Flower app's run.
        """
        if self.run is None:
            raise InputError("A Flower app's run has one cell, and a difference needs two.")
        valid_indices = [result.index for result in self.result.cells if not result.reason]
        for index in {cell, baseline}.difference(valid_indices):
            raise InputError(
                f"There is no cell {index!r} with results. Expected one of: {valid_indices}."
            )
        context, baseline_context = (
            AnalysisContext(self.run.get_cell_log(index)) for index in (cell, baseline)
        )
        return to_json(compute_row_differences(context, baseline_context, [MEAN_INDEX])[0])

    def raise_for_status(self) -> None:
        """Raise `DivergedError` if any cell diverged or was refused."""
        cells = self.result.cells
        failed_cells = [cell for cell in cells if cell.status in ("failed", "refused")]
        if failed_cells and not self.result.sweep and not failed_cells[0].index:
            raise DivergedError(failed_cells[0].reason)
        if failed_cells:
            raise DivergedError(
                f"{len(failed_cells)} of {len(cells)} cells have no results. The first, "
                f"{format_settings(failed_cells[0].settings)}: {failed_cells[0].reason}"
            )

    def _repr_html_(self) -> str:
        return ReportPage(self.document).render_html(standalone=False)
