"""Analyzes a run directory: every section on every cell, and then the sweep."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedgap.analyzer.io.logs import RunLog
from fedgap.analyzer.report.document import Document
from fedgap.analyzer.sections.base import AnalysisContext, CellResult, Section
from fedgap.analyzer.sections.baselines import BaselineSection
from fedgap.analyzer.sections.calibration import CalibrationSection
from fedgap.analyzer.sections.diagnostics import DiagnosticsSection
from fedgap.analyzer.sections.distribution import DistributionSection
from fedgap.analyzer.sections.information import InformationSection
from fedgap.analyzer.sections.ledger import LedgerSection
from fedgap.analyzer.sections.memorization import MemorizationSection
from fedgap.analyzer.sections.new_clients import NewClientsSection
from fedgap.analyzer.sections.new_clients.binary import BinarySection
from fedgap.analyzer.sections.new_clients.influence import InfluenceSection
from fedgap.analyzer.sections.privacy import PrivacySection
from fedgap.analyzer.sections.risks import RiskSection
from fedgap.analyzer.sections.system import SystemSection
from fedgap.analyzer.sweeps import SweepResult
from fedgap.protocol.config.cell import RefusedCell, ResolvedConfig

# In display order.
SECTIONS: list[type[Section]] = [
    RiskSection,
    DistributionSection,
    MemorizationSection,
    PrivacySection,
    BaselineSection,
    DiagnosticsSection,
    SystemSection,
    NewClientsSection,
    InfluenceSection,
    BinarySection,
    CalibrationSection,
    InformationSection,
    LedgerSection,
]


@dataclass(frozen=True)
class RunResult:
    """The results of a study or of a Flower app. The fields are the top-level JSON keys."""

    name: str
    cells: Sequence[CellResult]
    finished: bool | None = None
    sweep: SweepResult | None = None
    app: object = None

    def build_document(self) -> Document:
        return (self.sweep or self.cells[0]).build_document(self.name)


def analyze_run(run: RunLog) -> RunResult:
    """Return the results of `run`, with cells in sweep order. A cell without results has a `reason`.

    Raises:
        DamageError: A log file is corrupt.
    """
    manifest = run.manifest
    cells = [_build_empty_result(cell, "refused", cell.reason) for cell in manifest.refused]
    contexts: dict[int, AnalysisContext] = {}
    for log in run.cells:
        if log.cell.index in manifest.failures:
            cells.append(_build_empty_result(log.cell, "failed", manifest.failures[log.cell.index]))
        elif not log.blocks:
            cells.append(_build_empty_result(log.cell, "unfinished", "no block has finished yet"))
        else:
            contexts[log.cell.index] = AnalysisContext(log, contexts)
    cells += map(_analyze_cell, contexts.values())
    cells.sort(key=lambda cell: cell.index)
    finished = manifest.finished and all(cell.status != "unfinished" for cell in cells)
    sweep_cells = cells[: len(cells) - sum(cell.is_reference for cell in manifest.cells)]
    sweep_contexts = {
        index: context for index, context in contexts.items() if index < len(sweep_cells)
    }
    sweep = (
        SweepResult.from_cells(run, sweep_cells, sweep_contexts) if len(sweep_cells) > 1 else None
    )
    return RunResult(manifest.name, cells, finished, sweep)


def _analyze_cell(context: AnalysisContext) -> CellResult:
    log, cell = context.log, context.cell
    sections = [
        section for section_type in SECTIONS if (section := context.get_section(section_type))
    ]
    status = "unfinished" if log.missing_blocks else "finished"
    return CellResult(cell.index, cell.settings, status, log.digest, log.federation_count, sections)


def _build_empty_result(cell: ResolvedConfig | RefusedCell, status: str, reason: str) -> CellResult:
    return CellResult(
        cell.index, cell.settings, status, None, 0, [RiskSection.from_failure(reason)], reason
    )
