"""Information terms for noiseless models.

Given the preamble, such a model is a function of the data, so I is its entropy.
"""

import math

import numpy as np
from scipy.special import xlogy

from fedgap.analyzer.io.logs import CellLog
from fedgap.analyzer.sections.information.estimates import InformationMeasures, InformationTerm
from fedgap.analyzer.stats.statistic import Statistic
from fedgap.protocol import keys
from fedgap.protocol.arrays import Array, Doubles, Indices

_DISTINCT_MODELS_REASON = (
    "the model is a function of the data, and too few datasets share a model to estimate its "
    "entropy"
)
_INFINITE_LAUTUM_REASON = "a model without noise makes lautum information infinite"


def _count_model_repeats(log: CellLog, pools: Indices) -> tuple[Indices, Indices]:
    """Count the equal models within each pool of datasets. `pools` [dataset] is the pool index.

    Returns:
        [client, dataset, run] The number of datasets of the pool with the same model in that run,
        and [dataset, 1] the size of the pool.
    """
    fingerprints = log.reports["model_fingerprint"]
    client, run = np.arange(len(fingerprints))[:, None, None], np.arange(fingerprints.shape[2])
    model_keys = fingerprints ^ keys.fold_in(0, client, run, pools[:, None])
    return _count_occurrences(model_keys), _count_occurrences(pools)[:, None]


def estimate_point_information(
    log: CellLog, entropy_bounds: list[float]
) -> list[InformationMeasures]:
    """Return [client] the measures. `entropy_bounds` [client] is each model's maximum entropy."""
    pools = np.zeros_like(log.datasets) if log.dataset_clusters is None else log.dataset_clusters
    repeat_counts, pool_sizes = _count_model_repeats(log, pools)
    plug_in = Statistic.from_mean(
        np.log(pool_sizes / repeat_counts).mean(axis=2), log.dataset_clusters
    )
    jackknifed = Statistic.from_mean(
        (_compute_entropy_increment(pool_sizes) - _compute_entropy_increment(repeat_counts)).mean(
            axis=2
        ),
        log.dataset_clusters,
    )
    results = []
    for client, singleton_fraction in enumerate((repeat_counts == 1).mean(axis=(1, 2)).tolist()):
        bias_bound = (
            jackknifed.value[client]
            - plug_in.value[client]
            + singleton_fraction * entropy_bounds[client]
        )
        mutual = InformationTerm(jackknifed[client], bias_bound)
        lautum = (
            InformationTerm.from_reason(_INFINITE_LAUTUM_REASON) if mutual.value > 0 else mutual
        )
        if mutual.is_unreliable:
            # If no model repeats, the sample's entropy is just the logarithm of its size.
            at_least = (
                math.nextafter(InformationTerm(plug_in[client]).limits[0], 0)
                if singleton_fraction < 1
                else 0
            )
            mutual = InformationTerm.from_reason(
                _DISTINCT_MODELS_REASON, at_least, entropy_bounds[client]
            )
        results.append(InformationMeasures(mutual, lautum, lautum))
    return results


def _count_occurrences(values: Array) -> Indices:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse]


def _compute_entropy_increment(counts: Indices) -> Doubles:
    """Return s(c) = c ln c - (c - 1) ln(c - 1).

    Among D models, one that occurs c times has the jackknife pseudo-value s(D) - s(c) for the
    entropy.
    """
    return np.asarray(xlogy(counts, counts) - xlogy(counts - 1, counts - 1))
