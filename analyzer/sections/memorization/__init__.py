"""The report section on memorization: per-row gaps, membership information and inference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from fedgap.analyzer.io.logs import CellLog
from fedgap.analyzer.report.document import CsvSheet, DocumentBlock, OmissionReason, Summary
from fedgap.analyzer.sections.base import AnalysisContext, Section
from fedgap.analyzer.sections.memorization import describe
from fedgap.analyzer.sections.memorization.listing import (
    MemorizedRow,
    build_row_sheet,
    find_most_memorized_rows,
)
from fedgap.analyzer.sections.memorization.metrics import MemorizationEstimator, MemorizationMetrics
from fedgap.analyzer.sections.memorization.row_distribution import RowDistribution
from fedgap.analyzer.stats.estimate import ABSENT, Estimate


class ClientMemorization(NamedTuple):
    why: MemorizationMetrics


@dataclass(frozen=True)
class MemorizationSection(Section):
    """Memorization metrics for the federation and for each client.

    If clients are drawn, `clients` are slots, and `why_by_member` has the table's clients.
    """

    why: MemorizationMetrics
    clients: Sequence[ClientMemorization]
    why_by_member: Sequence[MemorizationMetrics] | None = None
    _member_metrics: Sequence[MemorizationMetrics] = ()
    _memorized_rows: Sequence[MemorizedRow] = ()
    _row_distribution: RowDistribution | None = None  # of the most memorized row
    _sheet: CsvSheet | None = None
    _bits_sent: float = 0
    _parameter_count: int = 0
    _uplink_excess: Estimate = ABSENT  # membership bits of the last uplink, minus the final model's
    _has_test_set: bool = False  # whether the cell's test risks are on a fixed test set

    @classmethod
    def from_context(cls, context: AnalysisContext) -> Self:
        log, cell, slot_count = context.log, context.cell, context.cell.preamble.clients
        if not cell.scored_rows:
            missing = MemorizationMetrics.make_unknown(explain_missing_row_scores(log))
            return cls(missing, [ClientMemorization(missing)] * slot_count)
        members, uplink_excess = range(len(cell.population.names)), ABSENT
        with np.errstate(all="ignore"):  # a row that is always in, or always out, gives NaN
            final = MemorizationEstimator(log, "final")
            overall = final.estimate_federation()
            client_metrics = [final.estimate_member(member) for member in members]
            if cell.preamble.uplink and final.members:
                uplink = MemorizationEstimator(log, "uplink")
                overall = replace(overall, uplink=uplink.estimate_federation())
                client_metrics = [
                    replace(client_metrics[member], uplink=uplink.estimate_member(member))
                    for member in members
                ]
                uplink_excess = (
                    uplink.average_over_clients("membership_bits")
                    - final.average_over_clients("membership_bits")
                ).to_estimate()
            sheet = build_row_sheet(log, final)
        member_metrics = [
            replace(metrics, name=name)
            for metrics, name in zip(client_metrics, cell.population.names, strict=True)
        ]
        if cell.draws_clients:
            missing = MemorizationMetrics.make_unknown("clients are drawn: see why_by_member")
            client_metrics = [missing] * slot_count
        memorized_rows = find_most_memorized_rows(sheet)
        bits_sent = log.compute_bits_per_client()[0]
        return cls(
            overall,
            [*map(ClientMemorization, client_metrics)],
            member_metrics if cell.draws_clients else None,
            member_metrics,
            memorized_rows,
            RowDistribution.from_log(
                log,
                memorized_rows[0].row,
                cell.find_client_index(memorized_rows[0].client, members=True),
            )
            if memorized_rows
            else None,
            sheet,
            float(bits_sent),
            cell.preamble.model_size,
            uplink_excess,
            bool(cell.population.test_rows),
        )

    def build_blocks(self) -> Iterator[DocumentBlock]:
        if self._sheet:
            yield self._sheet
        if not self.why.membership_bits.is_known:
            yield OmissionReason(
                f"The gap is not explained row by row: {self.why.membership_bits.reason}."
            )
            return
        if self._has_test_set:
            yield Summary(
                f"Between held-out and trained rows of the training data, the gap is {self.why.gap}. "
                "Any more than that comes from how the test set's rows differ."
            )
        yield from describe.describe_findings(
            self.why, self._bits_sent, self._parameter_count, self._uplink_excess
        )
        yield from describe.describe_details(self.why, self._member_metrics, self._memorized_rows)
        if self._row_distribution:
            yield self._row_distribution.build_figure()


def explain_missing_row_scores(log: CellLog) -> str:
    """Return the reason why the cell of `log` has no row scores."""
    if not log.cell.population.drawn_share:
        return "this source draws new points every time. Set data.pool to keep some as a table"
    if not log.cell.population.rows:
        return "log format 1 has no row scores. Run the study again in a new directory"
    return "log.rows is 0, so no rows were scored"
