"""Membership inference: predicting from a model's margin on a row whether it trained on that row.

This is the likelihood-ratio attack of Carlini et al. (2022), with the score Δ / s² · (margin - the
midpoint of the two means). Δ, s and the midpoint are fitted on the other folds of datasets. Fitted
on the same fold, the attack would beat chance even on an untrained model.
"""

import math
from typing import NamedTuple

import numpy as np

from fedgap.analyzer.sections.memorization.folds import FOLD_COUNT, LEAVE_ONE_OUT, RowMoments
from fedgap.analyzer.stats.influence import NO_ROW_INFLUENCE, RowInfluence
from fedgap.analyzer.stats.statistic import Statistic
from fedgap.protocol.arrays import Array, Doubles, Indices, Mask

FALSE_POSITIVE_RATES = (0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)


class AttackResult(NamedTuple):
    """The attack's performance on one client's rows."""

    auc: Statistic
    roc: list[Statistic]  # the true positive rate at each of the FALSE_POSITIVE_RATES


def run_membership_attack(
    margins: Array, trained: Mask, folds: Indices, moments: RowMoments, units: Indices
) -> AttackResult:
    """Cross-validate the attack.

    Args:
        margins: [dataset, row] margins.
        trained: [dataset, row] whether the row is in the training set.
        folds: [dataset] fold indices.
        moments: The moments of `margins`.
        units: [row] IDs of the sampling units.
    """
    score_scales = -moments.mean_difference[LEAVE_ONE_OUT] / np.maximum(
        moments.variance[LEAVE_ONE_OUT], 1e-30
    )
    midpoints, rates = moments.means[:, LEAVE_ONE_OUT].mean(axis=0), np.array(FALSE_POSITIVE_RATES)
    by_fold, by_row = np.full((1 + len(rates), FOLD_COUNT), np.nan), np.zeros((2, len(units)))
    for fold in np.unique(folds):
        scores = np.nan_to_num(score_scales[fold] * (margins[folds == fold] - midpoints[fold]))
        is_member = trained[folds == fold]
        if is_member.all() or not is_member.any():
            continue
        _, score_ranks = np.unique(scores, return_inverse=True)
        member_counts, nonmember_counts = (
            np.bincount(score_ranks[mask], minlength=score_ranks.max() + 1)
            for mask in (is_member, ~is_member)
        )
        member_placements, nonmember_placements = (
            (np.cumsum(nonmember_counts) - nonmember_counts / 2) / nonmember_counts.sum(),
            1 - (np.cumsum(member_counts) - member_counts / 2) / member_counts.sum(),
        )
        auc = member_counts @ member_placements / member_counts.sum()
        # A member's rank is uniformly distributed among the non-members that it ties with.
        member_ranks = np.flatnonzero(member_counts)
        higher_counts = nonmember_counts.sum() - np.cumsum(nonmember_counts)[member_ranks]
        detected = np.clip(
            (rates[:, None] * (nonmember_counts.sum() + 1) - higher_counts)
            / (nonmember_counts[member_ranks] + 1),
            0,
            1,
        )
        by_fold[:, fold] = [auc, *(detected @ member_counts[member_ranks] / member_counts.sum())]
        # DeLong's influence values: each score's placement minus the AUC.
        influence_values = np.where(
            is_member,
            (member_placements - auc)[score_ranks] / member_counts.sum(),
            (nonmember_placements - auc)[score_ranks] / nonmember_counts.sum(),
        )
        by_row[fold % 2] += influence_values.sum(axis=0) / (FOLD_COUNT / 2)
    return AttackResult(
        _average_folds(by_fold[0], RowInfluence(units, by_row)),
        [_average_folds(rate_by_fold, NO_ROW_INFLUENCE) for rate_by_fold in by_fold[1:]],
    )


def _average_folds(values: Doubles, row_influence: RowInfluence) -> Statistic:
    """Average [fold] values. The variance is doubled, since each fold fits the others' attacks."""
    is_finite = np.isfinite(values)
    mean, count = values[is_finite].sum() / is_finite.sum(), int(is_finite.sum())
    influence_values = np.where(is_finite, values - mean, 0) * math.sqrt(
        2 / max(count * (count - 1), 1)
    )
    return Statistic(np.asarray(mean), influence_values, count - 1, None, [row_influence])
