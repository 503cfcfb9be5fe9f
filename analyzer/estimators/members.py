"""Per-member estimates, pooled over the client slots that each member filled."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from fedgap.analyzer.estimators.cross_evaluation import RiskMatrices
from fedgap.analyzer.io.logs import CellLog
from fedgap.analyzer.stats.influence import NO_ROW_INFLUENCE, RowInfluence
from fedgap.analyzer.stats.statistic import Statistic
from fedgap.protocol.arrays import Array, Doubles, Indices


class MemberScores(NamedTuple):
    """Risks of models on members' datasets. A member's estimate is Σ totals / Σ weights."""

    members: Indices  # [client, group, dataset] The member to which the set belongs.
    dataset_indices: Indices  # [group, dataset]
    totals: (
        Array  # [client, group, dataset, model] The group's models, or only the set's own model.
    )
    weights: Array  # The same shape; 0 where a score is excluded.


@dataclass(frozen=True)
class MemberEstimates:
    """Ratio estimates for each member, with each dataset's influence on them."""

    values: Doubles  # [member] NaN if the member was never scored.
    influence_values: sparse.csr_array  # [member, dataset cluster]
    cluster_counts: Indices  # [member] Number of independent dataset clusters that include it.
    mean: Statistic  # The mean over the scored members.

    @classmethod
    def from_scores(cls, log: CellLog, parts: Iterable[MemberScores]) -> Self:
        """Pool `parts` by member. A dataset has influence as evaluation data and through its models."""
        parts, shape = list(parts), (len(log.cell.population.names), len(log.datasets))
        influence = sparse.csr_array(shape)
        dataset_weights = sum(
            (_sum_by_evaluation_dataset(part, part.weights, shape) for part in parts), influence
        )
        totals = sum(
            (_sum_by_evaluation_dataset(part, part.totals, shape) for part in parts), influence
        )
        weights = dataset_weights.sum(axis=1)
        with np.errstate(invalid="ignore"):
            values = totals.sum(axis=1) / weights
        for part in parts:
            errors = part.totals - part.weights * np.nan_to_num(values)[part.members][..., None]
            errors /= np.where(weights > 0, weights, 1)[part.members][..., None]
            influence += _sum_by_evaluation_dataset(part, errors, shape)
            if errors.shape[-1] > 1 and log.dataset_clusters is None:
                influence += _sum_by_model_dataset(part, errors, shape)
        is_scored = weights > 0
        mean = Statistic(
            np.asarray(values[is_scored].mean() if is_scored.any() else np.nan),
            influence.sum(axis=0) / max(is_scored.sum(), 1),
            shape[1] - 1,
            log.dataset_clusters,
        )
        if log.dataset_clusters is not None:
            cluster_matrix = sparse.csr_array(
                (np.ones(shape[1]), (np.arange(shape[1]), log.dataset_clusters))
            )
            influence, dataset_weights = (
                influence @ cluster_matrix,
                dataset_weights @ cluster_matrix,
            )
        counts = (dataset_weights > 0).sum(axis=1)
        return cls(values, influence, counts, mean)

    @classmethod
    def estimate_in_sample(cls, log: CellLog, matrices: Sequence[RiskMatrices]) -> Self:
        """Estimate each member's risk under the models of federations that included it."""
        scores = []
        for part in matrices:
            in_sample_risks = np.diagonal(part.risks, axis1=-2, axis2=-1)[..., None].astype(
                np.float64
            )
            members = log.reports["member"][:, part.dataset_indices, 0]
            scores.append(
                MemberScores(
                    members, part.dataset_indices, in_sample_risks, np.ones_like(in_sample_risks)
                )
            )
        return cls.from_scores(log, scores)

    @classmethod
    def estimate_left_out(
        cls, log: CellLog, matrices: Sequence[RiskMatrices], subtract_in_sample: bool = False
    ) -> Self:
        """Estimate each member's risk under the models of federations that excluded it.

        With `subtract_in_sample`, estimate the difference from its in-sample risk instead.
        """
        scores = []
        for part in matrices:
            assert part.pair_mask is not None
            risks, pair_mask = np.swapaxes(part.risks, -1, -2), np.swapaxes(part.pair_mask, -1, -2)
            in_sample_risks = (
                np.diagonal(risks, axis1=-2, axis2=-1)[..., None] if subtract_in_sample else 0
            )
            members = log.reports["member"][:, part.dataset_indices, 0]
            totals = np.subtract(risks, in_sample_risks, dtype=np.float64) * pair_mask
            scores.append(MemberScores(members, part.dataset_indices, totals, pair_mask))
        return cls.from_scores(log, scores)

    def get_statistic(
        self, member: int, row_influence: RowInfluence = NO_ROW_INFLUENCE
    ) -> Statistic:
        """Return one member's statistic with `row_influence` attached; NaN if it was never scored."""
        count = self.cluster_counts[member]
        start, stop = self.influence_values.indptr[member : member + 2]
        influence = np.append(self.influence_values.data[start:stop], [0, 0])
        influence *= math.sqrt(count / max(count - 1, 1))
        return Statistic(
            np.asarray(self.values[member]), influence, count - 1, None, [row_influence]
        )

    def compute_member_influence(self) -> RowInfluence:
        """Return the members' influence on their mean, an error that more replicates do not reduce."""
        scored = np.flatnonzero(self.cluster_counts > 0)
        return RowInfluence.from_mean(scored, np.tile(self.values[scored], (2, 1)))


def _sum_by_evaluation_dataset(
    part: MemberScores, terms: Array, shape: tuple[int, int]
) -> sparse.csr_array:
    """Sum `terms` into [member, evaluation dataset]."""
    dataset_indices = np.broadcast_to(part.dataset_indices, part.members.shape)
    sums = terms.sum(axis=-1, dtype=np.float64)
    return sparse.csr_array((sums.ravel(), (part.members.ravel(), dataset_indices.ravel())), shape)


def _sum_by_model_dataset(
    part: MemberScores, terms: Array, shape: tuple[int, int]
) -> sparse.csr_array:
    """Sum `terms` into [member, training dataset]."""
    members = np.broadcast_to(part.members[..., None], terms.shape)
    dataset_indices = np.broadcast_to(part.dataset_indices[:, None, :], terms.shape)
    return sparse.csr_array((terms.ravel(), (members.ravel(), dataset_indices.ravel())), shape)
