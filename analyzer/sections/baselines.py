"""Comparison with the references: the same study with no server, pooled data or float32 links."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from fedgap.analyzer.estimators.gaps import GapEstimator
from fedgap.analyzer.estimators.row_risks import estimate_row_risks
from fedgap.analyzer.report.document import (
    DocumentBlock,
    Explanation,
    Figure,
    Heading,
    OmissionReason,
    Panel,
    PlotSeries,
    ReportTable,
    Summary,
)
from fedgap.analyzer.report.formatting import format_client_names
from fedgap.analyzer.sections.base import AnalysisContext, Section
from fedgap.analyzer.sections.cell_differences import (
    compute_paired_difference,
    compute_row_differences,
)
from fedgap.analyzer.sections.rows import RiskRow
from fedgap.analyzer.stats.estimate import ABSENT, Estimate, make_estimate
from fedgap.analyzer.stats.influence import RowInfluence
from fedgap.analyzer.stats.statistic import MEAN_INDEX

_ROUNDING_TOLERANCE = 1e-6  # Relative difference that float32 rounding alone can cause.
_POOLING_CAVEAT = (
    "So pooling is no best case here: it trains one model for all, with the learning rate and the "
    "number of steps of a single client."
)


class BaselineDifferences(NamedTuple):
    versus: Mapping[str, RiskRow]  # The study minus each reference.


@dataclass(frozen=True)
class RiskDecomposition:
    """An additive decomposition of the test risk."""

    data_allow: Estimate  # The test risk of `pooled`.
    federating_costs: Estimate  # float32 minus pooled; without float32, the study minus pooled.
    budget_costs: Estimate = ABSENT  # The study minus float32.


class ParticipationGain(NamedTuple):
    """A client's test risk under local-only training, minus its test risk in the federation."""

    name: str
    gain: Estimate
    verdict: str  # "gains", "loses" or "unclear", Bonferroni-corrected over the clients.


@dataclass(frozen=True)
class BaselineSection(Section):
    """Differences from the references. They use the study's data draws, so every one is paired."""

    mean: BaselineDifferences
    clients: Sequence[BaselineDifferences]
    risk_split: RiskDecomposition | None = None
    joining: Sequence[ParticipationGain] | None = None
    mean_gain: Estimate = ABSENT  # Where clients are drawn, its interval is over clients.
    _missing_references: Sequence[str] = ()  # The references without results.
    _has_privacy: bool = False  # The study has [privacy], which `none` and `pooled` lack.
    _is_client_sample: bool = False  # Only a sample of the clients is scored.
    _clients_vary: bool = False  # Test risks are those of an unseen client.

    @classmethod
    def from_context(cls, context: AnalysisContext) -> Self | None:
        if not (cell_indices := context.cell.references):
            return None
        references = {
            name: context.peers[index]
            for name, index in cell_indices.items()
            if index in context.peers
        }
        rows = [*range(context.cell.preamble.clients), MEAN_INDEX]
        differences = {
            name: compute_row_differences(context, reference, rows)
            for name, reference in references.items()
        }
        *clients, mean = (
            BaselineDifferences({name: differences[name][row] for name in differences})
            for row in rows
        )
        decomposition = None
        if pooled := references.get("pooled"):
            lossless = references.get("float32")
            decomposition = RiskDecomposition(
                pooled.gaps.test[MEAN_INDEX].to_estimate(),
                compute_row_differences(lossless or context, pooled, [MEAN_INDEX])[0].test_risk,
                mean.versus["float32"].test_risk if lossless else ABSENT,
            )
        local_only, cell = references.get("none"), context.cell
        client_gains, mean_gain = (
            _estimate_participation_gains(context.gaps, local_only.gaps)
            if local_only
            else (None, ABSENT)
        )
        missing_references = [name for name in cell_indices if name not in references]
        return cls(
            mean,
            clients,
            decomposition,
            client_gains,
            mean_gain,
            _missing_references=missing_references,
            _has_privacy=bool(cell.preamble.privacy),
            _is_client_sample=context.log.is_client_sample,
            _clients_vary=cell.clients_vary,
        )

    def build_blocks(self) -> Iterator[DocumentBlock]:
        yield from (
            OmissionReason(f"The reference {name} has no results.")
            for name in self._missing_references
        )
        yield from map(Summary, self._summarize_results())
        yield Heading("Against the references")
        yield Explanation(
            "The references use the same data draws. In none, each client trains alone. In pooled, "
            "one learner has all the data. In float32, the links are lossless."
        )
        rows = [
            (name, row.test_risk, row.gap, row.test_error)
            for name, row in self.mean.versus.items()
            # An unseen client would not use another client's local-only model.
            if not (name == "none" and self._clients_vary and self.joining)
        ]
        if rows:
            yield ReportTable(
                "The study minus each reference" + ", for a new client" * self._clients_vary,
                ["reference", "test risk", "gap", "test error"],
                rows,
            )
        if self.joining:
            ranked = sorted(
                self.joining, key=lambda client: client.gain.value if client.gain.is_known else 0
            )
            gains = [PlotSeries("", [client.gain for client in ranked], style="dots")]
            names, label = [client.name for client in ranked], "clients, the least gain first"
            panel = Panel("Gain by joining", gains, label, required_values=[0], names=names)
            yield Explanation(
                "A verdict is corrected for multiple comparisons, so an interval that excludes 0 is "
                "not sufficient. A client that trains alone uses the federation's hyperparameters, "
                "which may not be its best."
            )
            yield Figure("joining", "Test risk alone, minus that in the federation.", [panel])
            yield ReportTable(
                "Gain in test risk by joining, the least first",
                ["client", "gain", "verdict"],
                ranked,
                ["mean", self.mean_gain, None],
            )

    def _summarize_results(self) -> Iterator[str]:
        if (decomposition := self.risk_split) and decomposition.data_allow.is_known:
            has_budget_cost = decomposition.budget_costs is not ABSENT
            factors = " and ".join(
                ["its budget"] * (not has_budget_cost) + ["privacy"] * self._has_privacy
            )
            subject = f"Federating, with {factors}," if factors else "Federating"
            tolerance = _ROUNDING_TOLERANCE * abs(decomposition.data_allow.value)
            costs = [_describe_cost(subject, decomposition.federating_costs, tolerance)]
            costs += [_POOLING_CAVEAT] * (decomposition.federating_costs.high < -tolerance)
            costs += [
                _describe_cost("The budget", decomposition.budget_costs, tolerance)
            ] * has_budget_cost
            risk_label = "a new client's test risk" if self._clients_vary else "the test risk"
            yield f"With all the data pooled, {risk_label} is {decomposition.data_allow}. {' '.join(costs)}"
        if self.joining:
            if self.mean_gain.is_known:
                yield _describe_mean_gain(self.mean_gain)
            gaining_clients, losing_clients = (
                [client.name for client in self.joining if client.verdict == verdict]
                for verdict in ("gains", "loses")
            )
            if len(gaining_clients) == len(self.joining):
                yield f"Every {'scored ' * self._is_client_sample}client gains by joining."
            elif gaining_clients:
                yield f"Joining clearly beats training alone for {format_client_names(gaining_clients)}."
            if losing_clients:
                yield f"Training alone clearly beats joining for {format_client_names(losing_clients)}."
            if not gaining_clients and not losing_clients:
                yield "No single client clearly gains or loses by joining."


def _describe_mean_gain(gain: Estimate) -> str:
    change = "lowers" if gain.low > 0 else "raises" if gain.high < 0 else ""
    if not change:
        return f"Against training alone, the mean gain by joining is unclear ({gain})."
    size = gain if gain.low > 0 else make_estimate(-gain.value, -gain.high, -gain.low)
    return f"Against training alone, joining {change} a client's test risk by {size} on average."


def _describe_cost(subject: str, change: Estimate, tolerance: float) -> str:
    if max(-change.low, change.high) < tolerance:
        return f"{subject} makes no difference."
    if change.low > 0:
        return f"{subject} adds {change}."
    return (
        f"{subject} changes it by {change}."
        if change.high < 0
        else f"{subject} makes no clear difference ({change})."
    )


def _estimate_participation_gains(
    study: GapEstimator, local_only: GapEstimator
) -> tuple[list[ParticipationGain] | None, Estimate]:
    """Return each client's gain, and the mean gain.

    Where clients are drawn from a table, the risks are on a participating client's held-out rows.
    """
    cell, estimators = study.log.cell, (local_only, study)
    if cell.draws_clients and not cell.scored_rows:
        return None, ABSENT
    risks = [
        estimate_row_risks(estimator.log, cell.preamble.rounds, "loss").test
        if cell.draws_clients
        else estimator.same_client_test
        for estimator in estimators
    ]
    results, names, logs = [], cell.population.names, [estimator.log for estimator in estimators]
    *gains, mean = (
        compute_paired_difference(logs, [risk[index] for risk in risks])
        for index in [*range(len(names)), MEAN_INDEX]
    )
    for name, gain in zip(names, gains, strict=True):
        simultaneous = gain.to_estimate(len(names))
        verdict = (
            "gains" if simultaneous.low > 0 else "loses" if simultaneous.high < 0 else "unclear"
        )
        results.append(ParticipationGain(name, gain.to_estimate(), verdict))
    if cell.draws_clients:
        known_members = np.flatnonzero(
            np.isfinite(values := np.array([gain.value for gain in gains]))
        )
        mean = replace(
            mean,
            row_influence=[
                RowInfluence.from_mean(known_members, np.tile(values[known_members], (2, 1)))
            ],
        )
    return results, mean.to_estimate()
