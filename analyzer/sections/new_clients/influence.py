"""The report section on each client's effect on the others' risk, if clients are drawn."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fedgap.analyzer.report.document import DocumentBlock, Explanation, Heading, ReportTable
from fedgap.analyzer.sections.base import AnalysisContext, Section
from fedgap.analyzer.stats.estimate import Estimate, make_unknown_estimate
from fedgap.analyzer.stats.statistic import Statistic
from fedgap.protocol.log.row_tables import RowScoreKey

_MIN_DATASET_COUNT = 4  # datasets needed with the client, and without it


class MemberInfluence(NamedTuple):
    name: str
    influence: Estimate
    verdict: str  # "helps", "harms" or "unclear", corrected for multiple comparisons


@dataclass(frozen=True)
class InfluenceSection(Section):
    """A client's influence: the others' held-out risk without it, minus their risk with it.

    Another client fills its slot when it is absent, so the average client's influence is 0.
    """

    influence: Sequence[MemberInfluence]

    @classmethod
    def from_context(cls, context: AnalysisContext) -> Self | None:
        log, cell, names = context.log, context.cell, context.cell.population.names
        if not (cell.draws_clients and cell.scored_rows) or cell.preamble.clients < 2:
            return None
        if log.full_config.preamble.scored:  # a member may be present and not scored
            return None
        # [member, dataset] Mean held-out loss, minus the same rows' mean over all datasets.
        excess, present = np.zeros((2, len(names), len(log.datasets)))
        for member, scores in log.row_scores[RowScoreKey(cell.preamble.rounds, "final")].items():
            held_out = ~scores.trained
            row_means = (scores.loss * held_out).sum(axis=0, dtype=float) / np.maximum(
                held_out.sum(axis=0), 1
            )
            mean_excess = ((scores.loss - row_means) * held_out).sum(axis=1) / np.maximum(
                held_out.sum(axis=1), 1
            )
            excess[member, scores.dataset_indices] = mean_excess
            present[member, scores.dataset_indices] = 1
        other_risks = (excess.sum(axis=0) - excess) / (cell.preamble.clients - present)
        members = []
        for name, risks, is_present in zip(names, other_risks, present > 0, strict=True):
            counts = np.array([(~is_present).sum(), is_present.sum()])
            if counts.min() < _MIN_DATASET_COUNT:
                unknown = make_unknown_estimate(
                    "it was too seldom drawn, or left out: raise replicates.datasets"
                )
                members.append(MemberInfluence(name, unknown, "unclear"))
                continue
            means = np.array([risks[~is_present].mean(), risks[is_present].mean()])
            group_indices = is_present.astype(int)
            influence_values = (risks - means[group_indices]) * (
                [1, -1] / np.sqrt(counts * (counts - 1))
            )[group_indices]
            statistic = Statistic(
                np.asarray(means[0] - means[1]),
                influence_values,
                counts.min() - 1,
                log.dataset_clusters,
            )
            simultaneous = statistic.to_estimate(len(names))
            verdict = (
                "helps" if simultaneous.low > 0 else "harms" if simultaneous.high < 0 else "unclear"
            )
            members.append(MemberInfluence(name, statistic.to_estimate(), verdict))
        return cls(members)

    def build_blocks(self) -> Iterator[DocumentBlock]:
        yield Heading("Each client's influence on the others")
        yield Explanation(
            "This is the others' held-out risk when the client is absent, minus that when it takes "
            "part. Another fills its slot, so it is 0 for an average client. It is the influence of "
            "the rows that the client has in this table, and the intervals hold for those rows alone."
        )
        ranked = sorted(
            self.influence,
            key=lambda member: member.influence.value if member.influence.is_known else 0,
        )
        yield ReportTable(
            "Influence of each client's rows, the most harmful first",
            ["client", "influence", "verdict"],
            ranked,
            terminal_rows=8,
        )
