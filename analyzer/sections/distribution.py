"""The distribution of the held-out risk over clients, and the mean of its worst decile."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fedgap.analyzer.estimators.gaps import GapEstimator
from fedgap.analyzer.report.document import (
    DocumentBlock,
    Explanation,
    Figure,
    Heading,
    KeyMetric,
    Panel,
    PlotSeries,
    ReportTable,
    Summary,
    TableEntry,
)
from fedgap.analyzer.sections.base import AnalysisContext, Section
from fedgap.analyzer.sections.new_clients import NewClientsSection
from fedgap.analyzer.sections.rows import get_field_title
from fedgap.analyzer.stats.estimate import Estimate, make_estimate, make_unknown_estimate
from fedgap.analyzer.stats.statistic import MEAN_INDEX, Statistic, ValueRange
from fedgap.protocol.arrays import Doubles

MIN_CLIENT_COUNT = 40  # With fewer, the 10th and 90th percentiles have no 95% interval.
_PERCENTILES = (10, 25, 50, 75, 90)


class ClientDistribution(NamedTuple):
    """The distribution of one quantity's per-client measurements, including their noise."""

    percentiles: Mapping[str, Estimate]
    worst_tenth: Estimate  # The mean over the 10% of clients with the highest values.


@dataclass(frozen=True)
class DistributionSection(Section):
    """Distributions by quantity. Intervals treat the clients as a sample from a population."""

    over_clients: Mapping[str, ClientDistribution]
    _client_count: int

    @classmethod
    def from_context(cls, context: AnalysisContext) -> Self | None:
        finite_values = {
            key: values[np.isfinite(values).all(axis=1)]
            for key, values in _collect_client_values(context).items()
        }
        samples = {
            key: values for key, values in finite_values.items() if len(values) >= MIN_CLIENT_COUNT
        }
        if not samples:
            return None
        distributions = {key: _estimate_distribution(values) for key, values in samples.items()}
        return cls(distributions, len(next(iter(samples.values()))))

    def build_blocks(self) -> Iterator[DocumentBlock]:
        key, first = next(iter(self.over_clients.items()))
        if first.worst_tenth.is_known:
            yield KeyMetric(
                f"Worst tenth's {get_field_title(key)}", first.worst_tenth, show_in_sweep=True
            )
            yield Summary(
                f"As measured on {self._client_count:,} clients, the median {get_field_title(key)} is "
                f"{first.percentiles['50']}, and that of the worst tenth is {first.worst_tenth}."
            )
        yield Heading("The distribution over clients")
        yield Explanation(
            "Each client's value is measured on a finite sample, so part of this variation is sampling "
            "noise, and even identical clients have a worst tenth. The worst tenth is the mean over "
            "the tenth of the clients with the highest values."
        )
        panels = [
            Panel(
                get_field_title(key),
                [PlotSeries("", [*distribution.percentiles.values()], _PERCENTILES)],
                "percentile",
            )
            for key, distribution in self.over_clients.items()
        ]
        yield Figure("over-clients", "Percentiles over the clients.", panels)
        rows: list[list[TableEntry]] = [
            [
                get_field_title(key),
                *(distribution.percentiles[percent] for percent in ("10", "50", "90")),
                distribution.worst_tenth,
            ]
            for key, distribution in self.over_clients.items()
        ]
        yield ReportTable("Over clients", ["", "10%", "median", "90%", "worst tenth"], rows)


def _collect_client_values(context: AnalysisContext) -> dict[str, Doubles]:
    """Return [client, column] by quantity: one column, or one per dataset under two-stage sampling."""
    cell, unseen_section = context.cell, context.get_section(NewClientsSection)
    assert unseen_section
    if len(cell.population.names) < MIN_CLIENT_COUNT:
        return {}
    if cell.draws_clients:
        members = unseen_section.new_clients.members
        keys = ("test_risk", "gap", "test_error")
        return {key: np.array([[getattr(member, key).value] for member in members]) for key in keys}
    estimators = {"risk": context.gaps} | ({"error": context.errors} if context.errors else {})
    if cell.population.two_stage:
        name = "excess" if cell.extra_sample == "truth" else "held_out"
        return {
            f"{name}_{metric}": _get_held_out_risks(gaps) for metric, gaps in estimators.items()
        }
    statistics = {f"test_{metric}": gaps.test for metric, gaps in estimators.items()}
    statistics["gap"] = context.gaps.gap
    return {key: statistic.value[:MEAN_INDEX, None] for key, statistic in statistics.items()}


def _get_held_out_risks(gaps: GapEstimator) -> Doubles:
    """Return [client, dataset] each model's risk on its own client's extra sample."""
    parts = gaps.get_risk_matrices(gaps.log.cell.extra_sample or "")
    diagonals = [np.diagonal(part.risks, axis1=-2, axis2=-1) for part in parts]
    return np.hstack([risks.reshape(len(risks), -1) for risks in diagonals], dtype=np.float64)


def _estimate_distribution(values: Doubles) -> ClientDistribution:
    """Summarize [client, column]. Several columns are federations, and the intervals are over them."""
    q90 = np.quantile(values, 0.9, axis=0)
    # The worst tenth's mean is that of q90 + 10 (value - q90)⁺ (Rockafellar and Uryasev, 2000).
    terms = q90 + 10 * np.maximum(values - q90, 0)
    bounds = ValueRange(0 if values.min() >= 0 else -math.inf)
    if values.shape[1] == 1:
        percentiles: Sequence[Estimate] = [
            _estimate_percentile(values[:, 0], percent) for percent in _PERCENTILES
        ]
        tail_mean = Statistic.from_mean(terms[:, 0])
    else:
        statistic = Statistic.from_mean(np.percentile(values, _PERCENTILES, axis=0))
        percentiles = [
            statistic[index].attach_bounds(bounds).to_estimate()
            for index in range(len(_PERCENTILES))
        ]
        tail_mean = Statistic.from_mean(terms.mean(axis=0))
    by_name = dict(zip(map(str, _PERCENTILES), percentiles, strict=True))
    return ClientDistribution(by_name, tail_mean.attach_bounds(bounds).to_estimate())


def _estimate_percentile(values: Doubles, percent: int) -> Estimate:
    """Return a percentile with the distribution-free interval between two order statistics."""
    from scipy.special import bdtr

    sorted_values, rank_cdf = (
        np.sort(values),
        bdtr(np.arange(len(values)), len(values), percent / 100),
    )
    low, high = np.searchsorted(rank_cdf, 0.025, "right") - 1, np.searchsorted(rank_cdf, 0.975)
    if low < 0 or high >= len(values):
        return make_unknown_estimate("there are too few clients for this percentile")
    return make_estimate(np.percentile(values, percent), sorted_values[low], sorted_values[high])
