"""Memorization metrics from row scores, for each member and for the federation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fedgap.analyzer.io.logs import CellLog, RowScores
from fedgap.analyzer.sections.memorization import information
from fedgap.analyzer.sections.memorization.attack import FALSE_POSITIVE_RATES, run_membership_attack
from fedgap.analyzer.sections.memorization.folds import (
    ALL_FOLDS,
    FOLD_COUNT,
    HALVES,
    RowMoments,
    average_rows,
    compute_jackknife,
)
from fedgap.analyzer.stats.estimate import ABSENT, Estimate, make_unknown_estimate
from fedgap.analyzer.stats.influence import RowInfluence
from fedgap.analyzer.stats.statistic import MEAN_INDEX, NONNEGATIVE, Statistic, ValueRange
from fedgap.protocol.arrays import Array, Doubles, Indices
from fedgap.protocol.log.row_tables import RowScoreKey

MIN_DATASET_COUNT = 2 * FOLD_COUNT
TOO_FEW_DATASETS_REASON = (
    f"it takes at least {MIN_DATASET_COUNT} datasets with the client in: raise replicates.datasets"
)
NO_HELD_OUT_ROWS_REASON = (
    'every row is in every training set. Set data.samples = "half", and replicates.datasets to '
    f"{MIN_DATASET_COUNT} or more"
)
_UNIT_RANGE = ValueRange(0, 1)


class RocPoint(NamedTuple):
    false_positive_rate: float
    true_positive_rate: Estimate


@dataclass(frozen=True, kw_only=True)
class MemorizationMetrics:
    """The metrics of docs/why.md, for one client or for the federation."""

    membership_bits: Estimate
    effective_parameters: Estimate
    attack_auc: Estimate
    top_tenth_share: Estimate
    gap: Estimate = ABSENT  # the mean of the scored rows' gaps
    gap_bound: Estimate = ABSENT
    gap_bound_floor: Estimate = ABSENT
    error_gap_bound: Estimate = ABSENT
    error_gap_bound_floor: Estimate = ABSENT
    gap_by_class: dict[str, Estimate] | None = None
    roc: Sequence[RocPoint] | None = None
    # Of the model that the server can reconstruct from the last uplink.
    uplink: MemorizationMetrics | None = None
    name: str | None = None

    @classmethod
    def make_unknown(cls, reason: str) -> MemorizationMetrics:
        unknown = make_unknown_estimate(reason)
        return cls(
            membership_bits=unknown,
            effective_parameters=unknown,
            attack_auc=unknown,
            top_tenth_share=unknown,
        )


class MemberStatistics:
    """Statistics of one member's row scores. Arrays are [subset, row] or [row]."""

    def __init__(self, log: CellLog, member: int, scores: RowScores) -> None:
        population, self.metadata = log.cell.population, log.row_metadata[member]
        folds, units = np.arange(len(scores.dataset_indices)) % FOLD_COUNT, self.metadata.unit
        self.losses = RowMoments.from_values(scores.loss, scores.trained, folds)
        self.gaps = self.losses.mean_difference

        # All rows of a group have the same membership, so the group is represented by its mean
        # margin.
        groups, first_rows, group_indices, sizes = np.unique(units, True, True, True)
        order, starts = np.argsort(group_indices, kind="stable"), np.cumsum(sizes) - sizes
        margins = np.add.reduceat(scores.margin[:, order], starts, axis=1) / sizes
        trained = scores.trained[:, first_rows]
        moments = RowMoments.from_values(margins, trained, folds)
        shuffled = np.roll(scores.trained, 1, axis=0)  # membership of another dataset
        null_moments = RowMoments.from_values(margins, shuffled[:, first_rows], folds)
        train_fraction, unit_count = (
            (population.drawn_share or ())[member],
            population.unit_counts[member],
        )
        separations, bits = information.estimate_debiased_information(
            moments, null_moments, train_fraction
        )
        self.bits = bits[ALL_FOLDS, group_indices]
        self.has_infinite_separation = bool(np.isposinf(separations[ALL_FOLDS]).any())
        self.attack = run_membership_attack(margins, trained, folds, moments, groups)
        self.statistics = {
            "membership_bits": average_rows(bits, groups) * unit_count,
            "effective_parameters": average_rows(separations, groups)
            * (unit_count * train_fraction * (1 - train_fraction)),
            "attack_auc": self.attack.auc,
            "gap": average_rows(self.gaps, units),
        }
        for metric, key in zip(
            log.cell.description.metrics, ("gap_bound", "error_gap_bound"), strict=False
        ):
            for suffix, membership in (("", scores.trained), ("_floor", shuffled)):
                bounds = information.compute_gap_bound(scores.get_metric(metric), membership)
                self.statistics[key + suffix] = average_rows(
                    np.broadcast_to(bounds, self.gaps.shape), units
                )


class MemorizationEstimator:
    """Estimates the metrics of the "final" or the "uplink" model.

    `members` has those that participated in at least `MIN_DATASET_COUNT` datasets and have
    held-out rows.
    """

    def __init__(self, log: CellLog, model: str) -> None:
        self._log, row_scores = log, log.row_scores[RowScoreKey(log.cell.preamble.rounds, model)]
        self._train_fractions = train_fractions = log.cell.population.drawn_share or ()
        self.members = {
            member: MemberStatistics(log, member, scores)
            for member, scores in sorted(row_scores.items())
            if len(scores.dataset_indices) >= MIN_DATASET_COUNT and train_fractions[member] < 1
        }

    def estimate_member(self, member: int) -> MemorizationMetrics:
        member_statistics = self.members.get(member)
        if not member_statistics:
            return _make_unknown_metrics(self._train_fractions[member])
        return self._build_metrics([member_statistics], member_statistics.statistics)

    def estimate_federation(self) -> MemorizationMetrics:
        """Return the means over clients, except for the effective parameters, which are summed."""
        if not (parts := list(self.members.values())):
            return _make_unknown_metrics(min(self._train_fractions))
        means = {key: self.average_over_clients(key) for key in parts[0].statistics}
        means["effective_parameters"] *= self._log.full_config.preamble.clients
        curves = zip(
            FALSE_POSITIVE_RATES, zip(*(p.attack.roc for p in parts), strict=True), strict=True
        )
        roc = [
            RocPoint(
                rate, _average_statistics(client_rates).attach_bounds(_UNIT_RANGE).to_estimate()
            )
            for rate, client_rates in curves
        ]
        return replace(self._build_metrics(parts, means), roc=roc)

    def average_over_clients(self, key: str) -> Statistic:
        """Average the metric `key`. Drawn or subsampled clients replace rows as sampling units."""
        parts = [part.statistics[key] for part in self.members.values()]
        if not (self._log.cell.draws_clients or self._log.is_client_sample):
            return _average_statistics(parts)
        values = np.array([[part.value for part in parts]] * 2)
        return replace(
            _average_statistics(parts),
            row_influence=[RowInfluence.from_mean(np.array([*self.members]), values)],
        )

    def _build_metrics(
        self, parts: list[MemberStatistics], statistics: dict[str, Statistic]
    ) -> MemorizationMetrics:
        ranges = {"attack_auc": _UNIT_RANGE, "gap": ValueRange()}
        estimates = {
            key: statistic.attach_bounds(ranges.get(key, NONNEGATIVE)).to_estimate()
            for key, statistic in statistics.items()
        }
        if any(part.has_infinite_separation for part in parts):
            estimates["effective_parameters"] = make_unknown_estimate(
                "some row's output follows from its membership alone"
            )
        gaps = np.concatenate([part.gaps for part in parts], axis=1)
        units, labels = (
            np.concatenate([getattr(p.metadata, key) for p in parts]) for key in ("unit", "label")
        )
        estimates["top_tenth_share"] = (
            estimate_top_tenth_share(gaps, units)
            if estimates["gap"].low > 0
            else make_unknown_estimate("the gap is not clearly above 0")
        )
        names = self._log.cell.population.details.get("target", {}).get("classes")
        by_class = {
            names[label] if names else str(label): average_rows(
                gaps[:, labels == label], units[labels == label]
            ).to_estimate()
            for label in np.unique(labels[labels >= 0])
        }
        return MemorizationMetrics(**estimates, gap_by_class=by_class or None)  # type: ignore[arg-type]


def estimate_top_tenth_share(gaps: Doubles, units: Indices) -> Estimate:
    """Estimate the fraction of the total gap due to the 10% of rows with the largest gaps.

    The rows are selected on one half of the datasets and measured on the other, and vice versa.
    Selecting and measuring on the same datasets would count noise as concentration.
    """
    is_finite = np.isfinite(gaps[HALVES]).all(axis=0)
    if is_finite.sum() < 10:
        return make_unknown_estimate("fewer than 10 rows were both in and out often enough")
    halves, units = gaps[HALVES][:, is_finite], units[is_finite]
    top_count = round(len(units) / 10)
    is_top: Array = np.argsort(np.argsort(-halves[::-1], axis=1), axis=1) < top_count
    fraction = (is_top * halves).sum() / halves.sum()
    # Omitting a fold changes its half's mean twice as much as the overall mean.
    changes = np.nan_to_num(gaps[1 : FOLD_COUNT + 1, is_finite] - gaps[ALL_FOLDS, is_finite]) * 2
    fold_shifts = ((is_top[np.arange(FOLD_COUNT) % 2] - fraction) * changes).sum(
        axis=1
    ) / halves.sum()
    # A row that enters the top 10% displaces one with this gap.
    cutoff_gap = np.sort(halves.mean(axis=0))[-top_count]
    influence = (is_top * (halves - cutoff_gap) - fraction * halves) / halves.mean()
    subset_values = np.concatenate([[fraction], fraction + fold_shifts])
    return (
        compute_jackknife(subset_values, RowInfluence.from_mean(units, influence))
        .attach_bounds(_UNIT_RANGE)
        .to_estimate()
    )


def _make_unknown_metrics(train_fraction: float) -> MemorizationMetrics:
    reason = TOO_FEW_DATASETS_REASON if train_fraction < 1 else NO_HELD_OUT_ROWS_REASON
    return MemorizationMetrics.make_unknown(reason)


def _average_statistics(parts: Sequence[Statistic]) -> Statistic:
    return Statistic.stack_with_mean(parts)[MEAN_INDEX]
