"""The report section on unseen clients. Its intervals are over clients, not replicates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedgap.analyzer.report.document import (
    DocumentBlock,
    Explanation,
    Heading,
    ReportTable,
    Summary,
)
from fedgap.analyzer.sections.base import AnalysisContext, Section
from fedgap.analyzer.sections.new_clients.left_out import compute_member_statistics
from fedgap.analyzer.sections.rows import ClientRowsView, RiskRow, build_risk_row, get_field_title
from fedgap.analyzer.stats.estimate import ABSENT, Estimate, make_unknown_estimate
from fedgap.analyzer.stats.statistic import MEAN_INDEX, Statistic

_MIN_RELIABLE_CLIENTS = 10
_NEVER_LEFT_OUT_REASON = (
    "it was never scored by a federation that left it out: raise replicates.datasets"
)
_NEW_CLIENT_KEYS = (
    "test_risk",
    "constant_test_risk",
    "gap",
    "participation_gap",
    "test_error",
    "constant_test_error",
    "error_gap",
)


@dataclass(frozen=True, kw_only=True)
class LeftOutMember(RiskRow):
    """One client of a table. Its test risk and gap come from the federations that left it out."""

    samples: int
    datasets: int  # number of datasets in which it participated
    held_out_risk: Estimate = ABSENT


@dataclass(frozen=True, kw_only=True)
class NewClientRisks(RiskRow):
    """The risks of an unseen client. `unit` is the clients' origin: "fresh", "table" or None."""

    unit: str | None
    reason: str | None = None
    count: int | None = None
    summary: str | None = None
    members: Sequence[LeftOutMember] = ()


def select_new_client_estimates(row: RiskRow) -> dict[str, Estimate]:
    """Return the estimates of `row` that apply to an unseen client, by field name."""
    return {key: value for key in _NEW_CLIENT_KEYS if (value := getattr(row, key)) is not ABSENT}


@dataclass(frozen=True)
class NewClientsSection(Section):
    """The risks of an unseen client, or the reason why they cannot be estimated."""

    new_clients: NewClientRisks

    @classmethod
    def from_context(cls, context: AnalysisContext) -> Self:
        cell, population, notes = context.cell, context.cell.population, []
        mean = build_risk_row(context.gaps, context.errors, MEAN_INDEX)
        if cell.draws_clients:
            result = _estimate_from_table(context, mean)
            if (result.count or 0) < _MIN_RELIABLE_CLIENTS:
                notes.append(
                    f"The answer for a new client rests on only {result.count} clients. Below "
                    f"{_MIN_RELIABLE_CLIENTS}, even its interval is rough, and more replicates "
                    "do not help."
                )
        elif population.two_stage:
            count = cell.preamble.clients * len(context.log.datasets)
            summary = (
                "Every dataset draws new clients from the source, so the intervals over datasets "
                f"are over clients too, {count:,} in all."
            )
            result = NewClientRisks(
                unit="fresh", count=count, summary=summary, members=[]
            ).replace_estimates(select_new_client_estimates(mean))
        else:
            result = NewClientRisks(
                unit=None, reason="the same clients take part in every federation"
            )
            count = len(context.log.full_config.client_names)
            if population.details.get("dealt") is False and count > 1:
                notes.append(
                    f"These results are for the {count:,} clients that take part. For a new client, "
                    f"set clients below {count:,}: each dataset then leaves some out."
                )
        return cls(result, notes=notes)

    def build_blocks(self) -> Iterator[DocumentBlock]:
        result = self.new_clients
        if result.over_replicates:
            view = ClientRowsView(result.members, None, "test_risk")
            risks = ("held_out_risk", "test_risk")
            if result.test_risk.is_known:
                yield Summary(_format_finding(result))
            yield Heading("For a new client")
            yield Explanation(
                "Each dataset leaves some clients out. A client's held-out risk is that on its unseen "
                "rows when it takes part, and its test risk that when it is left out."
            )
            caption = "Each client's risk on rows that the model never saw."
            yield view.build_figure("left-out", caption, {"Risk": risks})
            yield view.build_table("Taking part (held-out) and left out (test)", risks)
            rows = [
                (get_field_title(key), estimate, getattr(result.over_replicates, key))
                for key, estimate in select_new_client_estimates(result).items()
            ]
            yield ReportTable("For a new client", ["", "a new client", "these clients alone"], rows)
        if result.summary:
            yield result.summary


def _format_finding(result: NewClientRisks) -> str:
    risks = [member.test_risk.value for member in result.members if member.test_risk.is_known]
    constant = result.constant_test_risk
    return (
        f"At a new client, expect a test risk of {result.test_risk} on average"
        + f", where a constant has {constant.value:.3g}" * constant.is_known
        + f". The table's clients, when left out, range from {min(risks):.3g} to {max(risks):.3g}."
    )


def _estimate_from_table(context: AnalysisContext, mean: RiskRow) -> NewClientRisks:
    population = context.cell.population
    statistics = compute_member_statistics(context.gaps, context.errors)
    client_count = sum(bool(np.isfinite(by_member.value)) for by_member in statistics["test_risk"])
    dataset_counts = np.bincount(
        context.log.sampled_client_ids.ravel(), minlength=len(population.names)
    )
    members = [
        LeftOutMember(
            name=name,
            samples=population.samples[member],
            datasets=int(dataset_counts[member]),
            over_replicates=RiskRow().replace_estimates(
                {
                    key: _to_estimate(by_member[member].drop_row_influence())
                    for key, by_member in statistics.items()
                    if key != "held_out_risk"
                }
            ),
        ).replace_estimates(
            {key: _to_estimate(by_member[member]) for key, by_member in statistics.items()}
        )
        for member, name in enumerate(population.names)
    ]
    return NewClientRisks(
        unit="table",
        count=client_count,
        summary=f"Intervals for a new client are over the table's {client_count:,} clients, taken as a "
        "sample of all such clients. They are for the average new client; one alone varies as the "
        "listed ones do.",
        over_replicates=RiskRow().replace_estimates(
            select_new_client_estimates(mean.over_replicates or mean)
        ),
        members=members,
    ).replace_estimates(select_new_client_estimates(mean))


def _to_estimate(statistic: Statistic) -> Estimate:
    if not np.isfinite(statistic.value):
        return make_unknown_estimate(_NEVER_LEFT_OUT_REASON)
    return statistic.to_estimate()
