"""Diagnostic warnings. A small gap can be due to an untrained model or an unfinished run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from fedgap.analyzer.estimators.gaps import GapEstimator, compute_max_relative_half_width
from fedgap.analyzer.estimators.row_risks import MIN_DATASET_COUNT
from fedgap.analyzer.report.document import DocumentBlock, Heading, ReportTable, Summary
from fedgap.analyzer.report.formatting import format_client_names, format_count
from fedgap.analyzer.sections.base import AnalysisContext, Section
from fedgap.analyzer.sections.new_clients.left_out import MemberRiskEstimator
from fedgap.analyzer.stats.estimate import Estimate
from fedgap.analyzer.stats.statistic import MEAN_INDEX
from fedgap.protocol.config.cell import ResolvedConfig

_MIN_RELATIVE_IMPROVEMENT = 0.02  # Of the test risk, over the last quarter of the rounds.
_MAX_NAMED_CLIENTS = 5
_METRIC_LABELS = {"loss": "test risk", "error": "test error"}


@dataclass(frozen=True)
class DiagnosticsSection(Section):
    """Warnings about the run. Only its `notes` appear in the JSON."""

    # By metric and client name: the excess over the constant predictor, where it is significant.
    _worse_than_constant: Mapping[str, Mapping[str, Estimate]]
    _outlier_summary: str

    @classmethod
    def from_context(cls, context: AnalysisContext) -> Self:
        estimators = [gaps for gaps in (context.gaps, context.errors) if gaps and gaps.constant]
        worse_clients = {gaps.metric: _find_worse_than_constant(gaps) for gaps in estimators}
        notes = [
            *_describe_interval_limits(context),
            *(
                note
                for gaps in estimators
                for note in _describe_constant_baseline(gaps, list(worse_clients[gaps.metric]))
            ),
            *_describe_nonconvergence(context.curve),
            *_describe_damping(context.cell),
            *_describe_compensation(context.cell),
            *_describe_overflow(context),
        ]
        return cls(worse_clients, _describe_outlier_clients(context), notes=notes)

    def build_blocks(self) -> Iterator[DocumentBlock]:
        if self._outlier_summary:
            yield Summary(self._outlier_summary)
        for metric, worse_clients in self._worse_than_constant.items():
            if len(worse_clients) > _MAX_NAMED_CLIENTS:
                yield Heading(f"Against a constant predictor, in {_METRIC_LABELS[metric]}")
                headers = ["client", f"{_METRIC_LABELS[metric]} minus the constant's"]
                yield ReportTable(
                    "Clients that lose to it", headers, [*worse_clients.items()], terminal_rows=0
                )


def _describe_interval_limits(context: AnalysisContext) -> Iterator[str]:
    log, replicates = context.log, context.cell.study.replicates
    if log.missing_blocks:
        planned_count = context.cell.datasets * replicates.runs
        yield f"The run is unfinished: {log.federation_count:,} of {planned_count:,} federations are logged."
    if (
        replicates.precision
        and compute_max_relative_half_width(context.gaps) > replicates.precision
    ):
        yield (
            f"Some gap's interval is still wider than ±{replicates.precision:.0%}, which "
            "replicates.precision asks for. A larger replicates.datasets extends the run."
        )
    population = context.cell.population
    if population.drawn_share and not context.cell.scored_rows:
        cause = "log.rows is 0" if population.rows else "Log format 1 has no row scores"
        yield (
            f"{cause}, so each client's intervals are over replicates and hold for this table alone. "
            "They are too narrow for the clients' populations, so no client is singled out."
        )
    elif population.drawn_share and len(log.datasets) < MIN_DATASET_COUNT:
        yield (
            f"With under {MIN_DATASET_COUNT} datasets, the intervals are over rows, and leave out "
            "how training varies."
        )


def _count_comparisons(cell: ResolvedConfig) -> int:
    """Return the number of per-client hypothesis tests: one for the gap and one for each metric.

    It is 0 on a table without row scores, whose intervals do not apply to the clients' populations.
    """
    is_testable = cell.scored_rows or not cell.population.drawn_share
    return len(cell.population.names) * (1 + len(cell.description.metrics)) if is_testable else 0


def _describe_damping(cell: ResolvedConfig) -> Iterator[str]:
    if noise := cell.preamble.noise:
        yield (
            f"The links add noise of up to {noise.total:.3g} times a step's square, so the server "
            "took only as much of each step as was safe. More bits would let it take more."
        )


def _describe_compensation(cell: ResolvedConfig) -> Iterator[str]:
    if cell.preamble.compensation:
        yield (
            "The links delay and perturb each step, so the server reduced its momentum as far as "
            "stability required. With more bits it comes closer to the float32 algorithm."
        )


def _describe_overflow(context: AnalysisContext) -> Iterator[str]:
    counts = context.log.reports.get("overflow_count")  # [client, dataset, run]
    if counts is None or not counts.any():
        return
    members = np.unique(context.log.reports["member"][counts > 0])
    names = format_client_names(
        [context.cell.population.names[member] for member in members], _MAX_NAMED_CLIENTS
    )
    yield (
        f"{format_count(int(counts.sum()), 'update')} of {names} overflowed, in "
        f"{counts.any(axis=0).sum():,} of {format_count(counts[0].size, 'federation')}, and "
        f"{context.cell.preamble.server} discarded them. Check the scale of that data, or lower "
        "client.lr."
    )


def _find_worse_than_constant(gaps: GapEstimator) -> dict[str, Estimate]:
    """Return the excess over the constant predictor, for each client on which it is significant."""
    cell = gaps.log.cell
    if not gaps.constant or not (comparison_count := _count_comparisons(cell)):
        return {}
    if cell.draws_clients:
        excess = MemberRiskEstimator(gaps).estimate_excess_over_constant()
    else:
        differences = gaps.test - gaps.constant[1]
        excess = [differences[client] for client in range(len(cell.client_names))]
    bounds = gaps.gap_bounds._replace(is_proportion=gaps.risk_bounds.is_proportion)
    named_excess = zip(
        cell.population.names,
        (statistic.attach_bounds(bounds) for statistic in excess),
        strict=True,
    )
    return {
        name: statistic.to_estimate()
        for name, statistic in named_excess
        if statistic.to_estimate(comparison_count).low > 0
    }


def _describe_constant_baseline(gaps: GapEstimator, worse_clients: list[str]) -> Iterator[str]:
    assert gaps.constant
    excess = (gaps.test - gaps.constant[1])[MEAN_INDEX].to_estimate()
    label = _METRIC_LABELS[gaps.metric]
    comparison = f"{label} {gaps.test.value[MEAN_INDEX]:.3g} against {gaps.constant[1].value[MEAN_INDEX]:.3g}"
    metric_suffix = " in error rate" * (gaps.metric == "error")
    if excess.low > 0:
        yield (
            f"The model loses to a constant predictor{metric_suffix}: {comparison}. Its gap is "
            "uninformative."
        )
        return
    if excess.high >= 0 and not metric_suffix:
        yield f"The model is not clearly better than a constant predictor: {comparison}."
    if worse_clients:
        names = format_client_names(worse_clients, _MAX_NAMED_CLIENTS)
        yield f"The model loses to a constant predictor{metric_suffix} on {names}."


def _describe_outlier_clients(context: AnalysisContext) -> str:
    """Name the clients whose gap is significantly above the mean, or else below it, in a paired test."""
    cell, gap = context.cell, context.gaps.gap
    if (
        len(cell.client_names) < 2
        or not (comparison_count := _count_comparisons(cell))
        or cell.draws_clients
    ):
        return ""
    deviations = [gap[client] - gap[MEAN_INDEX] for client in range(len(cell.client_names))]
    estimates = [deviation.to_estimate(comparison_count) for deviation in deviations]
    # A client whose rows happen to have low variance must also be significant at the pooled
    # variance.
    sizes = np.array(cell.population.unit_counts or cell.population.samples)
    pooled_variances = (
        np.mean([deviation.compute_moments().variance for deviation in deviations] * sizes) / sizes
    )
    threshold = -ndtri(0.025 / comparison_count) * np.sqrt(pooled_variances)
    is_outlier = np.abs(gap.value[:-1] - gap.value[MEAN_INDEX]) > threshold
    outliers = [client for client in np.argsort(-gap.value[:-1]) if is_outlier[client]]
    if above := [client for client in outliers if estimates[client].low > 0]:
        names = format_client_names([cell.client_names[client] for client in above])
        max_gap = gap[above[0]].to_estimate()
        return f"The gap is clearly above the clients' mean on {names}. It reaches {max_gap}."
    if below := [
        cell.client_names[client] for client in outliers[::-1] if estimates[client].high < 0
    ]:
        return f"The gap is clearly below the clients' mean on {format_client_names(below)}."
    return "The clients' gaps do not differ by more than chance." * all(
        deviation.is_known for deviation in estimates
    )


def _describe_nonconvergence(curve: Mapping[int, GapEstimator]) -> Iterator[str]:
    *earlier_rounds, last_round = curve
    if not earlier_rounds or not earlier_rounds[-1]:
        return
    previous, final = curve[earlier_rounds[-1]], curve[last_round]
    previous_risk, final_risk = previous.test.value[MEAN_INDEX], final.test.value[MEAN_INDEX]
    improvement = (previous.test - final.test)[MEAN_INDEX].to_estimate()
    if improvement.low > 0 and previous_risk - final_risk > _MIN_RELATIVE_IMPROVEMENT * abs(
        final_risk
    ):
        yield (
            f"The model was still improving: its test risk fell from {previous_risk:.3g} to {final_risk:.3g} "
            f"between rounds {earlier_rounds[-1]} and {last_round}. The gap may change with more rounds."
        )
