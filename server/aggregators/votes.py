"""Shared code of the voting aggregators, which map vote counts to a distribution on models."""

from collections.abc import Callable

import numpy as np

from fedgap.protocol import keys
from fedgap.protocol.arrays import Array, Doubles, Indices, Mask
from fedgap.server.aggregators.base import Reply, RoundUpdates


def count_votes(votes: Array, is_participant: Mask | np.bool_, model_count: int) -> Indices:
    """Return [case, model] the vote counts of the participants' `votes` [client, case]."""
    case_count = votes.shape[1]
    bins = (np.arange(case_count) * model_count + votes.astype(np.int64))[is_participant].reshape(
        -1
    )
    return np.bincount(bins, minlength=case_count * model_count).reshape(case_count, model_count)


def sample_reply(
    compute_distribution: Callable[[Indices], Doubles], updates: RoundUpdates
) -> Reply:
    """Draw each federation's model from the distribution of its votes, with its probability."""
    votes = updates.updates[..., 0]
    probabilities = compute_distribution(
        count_votes(votes, updates.weights > 0, int(votes.max()) + 1)
    )
    models = keys.draw_categorical(updates.keys, probabilities, 1)
    return Reply(
        models.astype(np.float32), None, np.take_along_axis(probabilities, models, 1)[:, 0]
    )
