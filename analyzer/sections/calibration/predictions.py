"""A binary classifier's out-of-sample predictions, and confidence intervals for their means.

Each quantity is an average over unseen rows and over the study's trained models. Several models
predict each row, so those predictions split the row's weight and form one sampling unit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import betaincinv, expit, ndtri, stdtrit

from fedgap.analyzer.estimators.row_risks import MIN_DATASET_COUNT
from fedgap.analyzer.io.logs import CellLog, RowScores
from fedgap.analyzer.stats.estimate import Estimate, make_estimate
from fedgap.analyzer.stats.influence import RowInfluence
from fedgap.analyzer.stats.statistic import Statistic, ValueRange
from fedgap.protocol.arrays import Array, Doubles, Indices, Mask

Z_95 = float(ndtri(0.975))  # half-width of a 95% interval, in standard errors
# Above this many scores, row sampling dominates the error, so further datasets are skipped.
_TARGET_SCORE_COUNT, _MIN_DATASETS_READ = 400_000, 16
MIN_GROUP_COUNT = 10  # rows, or row groups, needed for a reliable variance estimate


@dataclass(frozen=True)
class BinaryPredictions:
    """Arrays of shape [prediction], where a prediction is one model's output on one row."""

    logit: Doubles  # of the probability of the positive class
    positive: Mask
    weight: Doubles  # a row's weights sum to the number of table rows that it represents
    row: Indices  # row ID, unique across members
    group: Indices  # ID of the row's group, or of the row if rows are sampled individually
    replicate: Indices  # index of the model's dataset, or of its cluster of dependent datasets
    client: Indices | None = None  # set if clients are the sampling units

    @classmethod
    def from_row_scores(cls, log: CellLog, member: int, scores: RowScores) -> Self:
        """Collect the predictions on each row of `member` by the models not trained on it."""
        metadata, population = log.row_metadata[member], log.cell.population
        scored_counts = log.cell.scored_rows or ()
        max_datasets = max(_TARGET_SCORE_COUNT // sum(scored_counts), _MIN_DATASETS_READ)
        dataset, row = np.nonzero(~scores.trained[:max_datasets])
        positive, dataset_indices = metadata.label[row] == 1, scores.dataset_indices[dataset]
        row_counts = (population.test_rows if log.is_test_set else population.rows) or ()
        return cls(
            np.where(positive, 1.0, -1.0) * scores.margin[dataset, row],
            positive,
            row_counts[member] / len(metadata.row) / np.bincount(row)[row],
            row + sum(scored_counts[:member]),
            metadata.unit[row],
            dataset_indices
            if log.dataset_clusters is None
            else log.dataset_clusters[dataset_indices],
        )

    @classmethod
    def concatenate_clients(cls, parts: Sequence[Self], clients_are_units: bool) -> Self:
        """Concatenate one part per client. With `clients_are_units`, each is one sampling unit."""
        names = [field.name for field in fields(cls) if field.name != "client"]
        arrays: list[Any] = [np.concatenate([getattr(p, name) for p in parts]) for name in names]
        pooled = cls(*arrays)
        if not clients_are_units:
            return pooled
        clients = np.repeat(np.arange(len(parts)), [len(part.row) for part in parts])
        return replace(pooled, client=clients)

    @cached_property
    def probability(self) -> Doubles:
        return np.asarray(expit(self.logit))

    @cached_property
    def class_counts(self) -> tuple[int, int]:
        """The numbers of distinct negative and positive rows."""
        rows, size = self._row_codes
        positives = np.count_nonzero(np.bincount(rows, self.positive, size))
        return size - int(positives), int(positives)

    @cached_property
    def minority_group_count(self) -> int:
        """The number of groups that contain a class, minimized over the two classes."""
        return min(len(np.unique(self.group[side])) for side in (self.positive, ~self.positive))

    @property
    def unit_count(self) -> int:
        return self._unit_codes[1]

    def compute_mean(self, values: Array, mask: Mask | None = None) -> tuple[float, Doubles]:
        """Return the weighted mean of `values` within `mask`, and [prediction] error terms."""
        weight = self.weight if mask is None else self.weight * mask
        weight = weight / weight.sum()
        value = float((weight * values).sum())  # `@` starts BLAS threads, which are slower here
        return value, weight * (values - value)

    def build_statistic(self, value: float, errors: Doubles) -> Statistic:
        """Return a statistic whose error is the sum of `errors`, split into units and replicates.

        A replicate's influence value is the difference between its predictions and the other
        replicates' on the same rows.
        """
        (units, unit_count), (replicates, replicate_count) = self._unit_codes, self._replicate_codes
        by_unit = np.bincount(units, errors, unit_count) * math.sqrt(
            unit_count / max(unit_count - 1, 1)
        )
        row_influence = [RowInfluence(np.arange(unit_count), np.tile(by_unit, (2, 1)))]
        if (
            replicate_count < MIN_DATASET_COUNT
        ):  # the units' influence includes the replicates' part
            return Statistic(np.asarray(value), np.zeros(replicate_count), 0, None, row_influence)
        rows = self._row_codes[0]
        row_mean_errors = np.bincount(rows, errors) / np.bincount(rows, self.weight)
        by_replicate = np.bincount(
            replicates, (errors - self.weight * row_mean_errors[rows]) * self._leave_one_out_factors
        )
        influence_values = by_replicate.astype(float) * math.sqrt(
            (replicate_count - 1) / replicate_count
        )
        return Statistic(
            np.asarray(value), influence_values, replicate_count - 1, None, row_influence
        )

    def compute_half_width(self, errors: Doubles) -> float:
        """Return the half-width of a t interval with Welch's degrees of freedom."""
        statistic = self.build_statistic(0, errors)
        variances = np.array(
            [
                (values**2).sum()
                for values in (
                    statistic.row_influence[0].split_half_values[0],
                    statistic.influence_values,
                )
            ]
        )
        if (variance := variances.sum()) < 1e-20:
            return 0
        degrees_of_freedom = np.array([self.unit_count - 1, statistic.degrees_of_freedom or 1])
        return math.sqrt(variance) * float(
            stdtrit(variance**2 / (variances**2 / degrees_of_freedom).sum(), 0.975)
        )

    def estimate_bounded_mean(self, value: float, errors: Doubles, low: float) -> Estimate:
        """Estimate a mean of values in [low, 1], allowing for rare, unobserved large values."""
        bounds = ValueRange(
            low, 1, is_proportion=self.client is None, is_over_clients=self.client is not None
        )
        return self.build_statistic(value, errors).attach_bounds(bounds).to_estimate()

    def estimate_proportion(self, value: float, errors: Doubles, mask: Mask) -> Estimate:
        """Estimate a proportion p of the rows in `mask`, with the Korn-Graubard (1998) interval.

        This is the Clopper-Pearson interval for the effective sample size p (1 - p) / variance,
        capped at the row count. Unlike the Wald interval, it is valid with few or no successes.
        If the within-group correlation cannot be estimated, each group counts as one row.
        """
        value, weight = min(max(value, 0), 1), self.weight * mask
        size = _compute_effective_size(self._group_codes[0], weight)
        if _compute_effective_size(self._unit_codes[0], weight) < 1 + 1e-9:
            size = 1  # all rows belong to one client
        elif 1e-9 < value < 1 - 1e-9 and (half_width := self.compute_half_width(errors)):
            max_size = (
                size
                if size < MIN_GROUP_COUNT
                else _compute_effective_size(self._row_codes[0], weight)
            )
            size = min(max_size, value * (1 - value) * (Z_95 / half_width) ** 2)
        successes, failures = size * value, size * (1 - value)
        low = betaincinv(successes, failures + 1, 0.025) if successes > 1e-9 else 0
        high = betaincinv(successes + 1, failures, 0.975) if failures > 1e-9 else 1
        return make_estimate(value, low, high)

    @cached_property
    def _leave_one_out_factors(self) -> Doubles:
        """[prediction] Factors c / (c - 1), for a row with c predictions.

        They convert a deviation from the row's mean into one from the other predictions' mean.
        Rows with c = 1 have no such deviation, so the other rows are scaled up to compensate.
        """
        counts = np.bincount(self._row_codes[0])[self._row_codes[0]]
        repeated_fraction = np.average(counts > 1, weights=self.weight) or 1
        return np.asarray(counts / np.maximum(counts - 1, 1) / repeated_fraction)

    @cached_property
    def _row_codes(self) -> tuple[Indices, int]:
        return _factorize_ids(self.row)

    @cached_property
    def _unit_codes(self) -> tuple[Indices, int]:
        return self._group_codes if self.client is None else _factorize_ids(self.client)

    @cached_property
    def _group_codes(self) -> tuple[Indices, int]:
        return _factorize_ids(self.group)

    @cached_property
    def _replicate_codes(self) -> tuple[Indices, int]:
        return _factorize_ids(self.replicate)


def _compute_effective_size(codes: Indices, weights: Doubles) -> float:
    """Return Kish's effective number of distinct `codes`: their count if weights are equal."""
    totals = np.bincount(codes, weights)
    return float(totals.sum() ** 2 / (totals**2).sum())


def _factorize_ids(ids: Indices) -> tuple[Indices, int]:
    """Return each ID's index among the distinct IDs, and the number of distinct IDs."""
    distinct, codes = np.unique(ids, return_inverse=True)
    return codes, len(distinct)
