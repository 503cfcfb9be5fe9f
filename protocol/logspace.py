"""Arithmetic on log-probabilities, which avoids underflow. A probability of 0 is -inf."""

import numpy as np
from numpy.typing import ArrayLike

from fedgap.protocol.arrays import Doubles


def to_log_space(probabilities: ArrayLike) -> Doubles:
    """Return the natural logarithm of `probabilities`, with no warning at 0."""
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(np.asarray(probabilities, np.float64)))


def compute_logsumexp(logs: Doubles, axis: int = -1) -> Doubles:
    """Return log Σ exp of `logs` along `axis`.

    SciPy's version takes several times as long, and a third of a second to import.
    """
    maxima = logs.max(axis=axis, keepdims=True)
    maxima[np.isneginf(maxima)] = 0
    shifted = logs - maxima
    total: Doubles = to_log_space(np.exp(shifted, out=shifted).sum(axis=axis)) + maxima.squeeze(
        axis
    )
    return total


def normalize_log_weights(logs: Doubles) -> Doubles:
    """Return the log-probabilities proportional to the log-weights `logs` [..., outcome]."""
    return logs - compute_logsumexp(logs)[..., None]
