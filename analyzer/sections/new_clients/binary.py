"""AUC, sensitivity and specificity, from the counts in the clients' reports.

Each is a ratio of counts summed over datasets, so a dataset that lacks a class contributes nothing.
The AUC ranks rows within a client. The other two use a threshold of 0.5.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from fedgap.analyzer.estimators.members import MemberEstimates, MemberScores
from fedgap.analyzer.estimators.row_risks import compute_row_influence, compute_row_means
from fedgap.analyzer.io.logs import CellLog
from fedgap.analyzer.report.document import DocumentBlock, Explanation, Heading
from fedgap.analyzer.sections.base import AnalysisContext, Section
from fedgap.analyzer.sections.rows import ClientRowsView
from fedgap.analyzer.stats.estimate import Estimate, make_estimate, make_unknown_estimate
from fedgap.analyzer.stats.influence import NO_ROW_INFLUENCE, RowInfluence
from fedgap.analyzer.stats.statistic import Statistic, ValueRange
from fedgap.protocol.arrays import Array, Indices
from fedgap.protocol.log.row_tables import RowScoreKey

_MIN_CLASS_SIZE = 10  # rows, or row groups; the AUC interval is widened for a smaller class
_MISSING_CLASS_REASONS = {
    "auc": "no scored set has both classes",
    "sensitivity": "no scored set has a positive",
    "specificity": "no scored set has a negative",
}


@dataclass(frozen=True)
class BinaryMetrics:
    """One client's metrics and mean class sizes, or the metrics' means over clients."""

    auc: Estimate
    sensitivity: Estimate
    specificity: Estimate
    name: str | None = None
    positives: float | None = None
    negatives: float | None = None


class SplitBinaryMetrics(NamedTuple):
    """The metrics on held-out or on left-out rows."""

    clients: Sequence[BinaryMetrics]
    mean: BinaryMetrics


@dataclass(frozen=True)
class BinaryResult:
    """Metrics on participants' held-out rows and, if clients are drawn, on left-out clients."""

    positive: str
    held_out: SplitBinaryMetrics
    left_out: SplitBinaryMetrics | None = None


@dataclass(frozen=True)
class BinarySection(Section):
    """The report section on a binary classifier's discrimination."""

    binary: BinaryResult

    @classmethod
    def from_context(cls, context: AnalysisContext) -> Self | None:
        log, reports, population = context.log, context.log.reports, context.cell.population
        if "held_out_counts" not in reports:
            return None
        members, is_left_out = reports["member"][..., 0], None
        if "next_counts" in reports:
            scored = reports["next_member"][..., 0]
            offsets = np.arange(len(log.datasets)) * len(population.names)
            is_nonparticipant = ~np.isin(scored + offsets, log.sampled_client_ids + offsets)
            counts = reports["next_counts"] * is_nonparticipant[..., None, None]
            is_left_out = _estimate_metrics(log, scored, counts, is_left_out=True)
        held_out = _estimate_metrics(log, members, reports["held_out_counts"], is_left_out=False)
        classes = population.details.get("target", {}).get("classes", "01")
        return cls(BinaryResult(classes[1], held_out, is_left_out))

    def build_blocks(self) -> Iterator[DocumentBlock]:
        yield Heading("Telling the two classes apart")
        yield Explanation(
            "The AUC is the chance that a positive row scores above a negative one. Sensitivity is "
            "the fraction of positives that the model calls positive, and specificity that of negatives "
            "that it calls negative, at a probability of ½. For a rare class, see the next section."
        )
        for name, split_label, split in (
            ("binary-held-out", "On held-out rows", self.binary.held_out),
            ("binary-left-out", "When left out", self.binary.left_out),
        ):
            if split:
                view = ClientRowsView(*split, "auc")
                title = f"{split_label}, with {self.binary.positive!r} as positive"
                panels = {"AUC": ["auc"], "Rows called correctly": ["sensitivity", "specificity"]}
                yield view.build_figure(name, f"{title}.", panels, required_values=(0.5, 1))
                yield view.build_table(title, (*_MISSING_CLASS_REASONS, "positives", "negatives"))


def _estimate_metrics(
    log: CellLog, members: Indices, counts: Array, is_left_out: bool
) -> SplitBinaryMetrics:
    """Estimate the metrics from [client, dataset] members and [client, dataset, run, 5] counts."""
    positives, negatives, true_positives, true_negatives, concordant_pairs = np.moveaxis(
        counts, -1, 0
    )

    def estimate_ratio(totals: Array, weights: Array) -> MemberEstimates:
        sums = (array.sum(axis=-1)[:, None, :, None] for array in (totals, weights))
        dataset_indices = np.arange(len(log.datasets))[None]
        return MemberEstimates.from_scores(
            log, [MemberScores(members[:, None], dataset_indices, *sums)]
        )

    metrics = {
        "auc": estimate_ratio(concordant_pairs, positives * negatives),
        "sensitivity": estimate_ratio(true_positives, positives),
        "specificity": estimate_ratio(true_negatives, negatives),
    }
    scored = positives + negatives > 0
    sizes = np.nan_to_num(
        [estimate_ratio(in_class, scored).values for in_class in (positives, negatives)]
    ).tolist()
    row_influence = [
        _compute_row_influence(log, member, is_left_out)
        for member in range(len(log.cell.population.names))
    ]
    clients = [
        BinaryMetrics(
            **{
                key: _to_estimate(estimates.get_statistic(member, row_influence[member][key]), key)
                for key, estimates in metrics.items()
            },
            name=name,
            positives=sizes[0][member],
            negatives=sizes[1][member],
        )
        for member, name in enumerate(log.cell.population.names)
    ]
    clients = [
        replace(client, auc=_extend_auc_for_rare_class(client.auc, member_influence))
        for client, member_influence in zip(clients, row_influence, strict=True)
    ]
    mean = {}
    for key, estimates in metrics.items():
        influence = RowInfluence.from_sum(
            [member_influence[key] for member_influence in row_influence]
        ).scale_by(1 / max(int((estimates.cluster_counts > 0).sum()), 1))
        mean[key] = by_row = _to_estimate(replace(estimates.mean, row_influence=[influence]), key)
        if is_left_out or log.is_client_sample:
            # Clients can agree by chance, so the interval also includes the one over rows.
            by_client = _to_estimate(
                replace(estimates.mean, row_influence=[estimates.compute_member_influence()]),
                key,
                False,
            )
            mean[key] = _extend_interval(by_client, by_row.low, by_row.high)
    return SplitBinaryMetrics(
        clients, BinaryMetrics(mean["auc"], mean["sensitivity"], mean["specificity"])
    )


def _to_estimate(statistic: Statistic, key: str, counts_rows: bool = True) -> Estimate:
    if not np.isfinite(statistic.value):
        return make_unknown_estimate(_MISSING_CLASS_REASONS[key])
    return statistic.attach_bounds(ValueRange(0, 1, counts_rows)).to_estimate()


def _extend_auc_for_rare_class(
    auc: Estimate, row_influence: Mapping[str, RowInfluence]
) -> Estimate:
    """Widen the AUC's interval if the n rows of a class are too few to estimate its variance.

    Under the null, a row's normalized rank has a third of the variance of a fair Bernoulli trial,
    so the result includes the Wilson interval for 3n trials.
    """
    count = min(len(row_influence[key].unit_ids) for key in ("sensitivity", "specificity"))
    if not 0 < count < _MIN_CLASS_SIZE:
        return auc
    shrinkage = 1.96**2 / (3 * count)
    half_width = math.sqrt(shrinkage * auc.value * (1 - auc.value) + shrinkage**2 / 4)
    return _extend_interval(
        auc,
        *(
            (auc.value + shrinkage / 2 + offset) / (1 + shrinkage)
            for offset in (-half_width, half_width)
        ),
    )


def _extend_interval(estimate: Estimate, low: float, high: float) -> Estimate:
    """Extend the interval of `estimate` to include `low` and `high`, if they are known."""
    if not estimate.is_known:
        return estimate
    return make_estimate(estimate.value, min(estimate.low, low), max(estimate.high, high))


def _compute_row_influence(log: CellLog, member: int, is_left_out: bool) -> dict[str, RowInfluence]:
    """Return the rows' influence values by metric. The AUC's are DeLong's, on the mean margins."""
    log = log.test_set or log
    score_key = RowScoreKey(log.cell.preamble.rounds, "left-out" if is_left_out else "final")
    if not (scores := log.row_scores.get(score_key, {}).get(member)):
        return dict.fromkeys(_MISSING_CLASS_REASONS, NO_ROW_INFLUENCE)
    positive = log.row_metadata[member].label == 1
    accuracies = 1 - compute_row_means(log, scores, "error", ~scores.trained)[1:]
    margin_scores = scores._replace(loss=scores.margin)
    logits = compute_row_means(log, margin_scores, "loss", ~scores.trained)[1:]
    logits *= np.where(positive, 1, -1)
    # [half, row] Fraction of the other class against which the row is ranked correctly.
    ranks = np.full_like(logits, np.nan)
    for half, values in zip(ranks, logits, strict=True):
        for in_class, sign in ((positive, 1), (~positive, -1)):
            other_class = np.sort(sign * values[~in_class & np.isfinite(values)])
            is_ranked = in_class & np.isfinite(values)
            below = sum(
                other_class.searchsorted(sign * values[is_ranked], end) for end in ("left", "right")
            )
            half[is_ranked] = below / (2 * len(other_class)) if len(other_class) else np.nan

    def compute_class_influence(values: Array, in_class: Array) -> RowInfluence:
        return compute_row_influence(log, member, values[:, in_class], in_class)

    return {
        "auc": RowInfluence.from_sum(
            [compute_class_influence(ranks, positive), compute_class_influence(ranks, ~positive)]
        ),
        "sensitivity": compute_class_influence(accuracies, positive),
        "specificity": compute_class_influence(accuracies, ~positive),
    }
