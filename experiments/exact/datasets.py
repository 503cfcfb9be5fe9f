"""P_{Z_0} of a finite source, with the datasets of one type merged."""

import math
from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import combinations

import numpy as np

from fedgap.analyzer.theory.measures import compute_expectation
from fedgap.client.sources.synthetic.finite import FiniteDataSpec
from fedgap.protocol.arrays import Doubles, Indices, Mask
from fedgap.protocol.errors import InputError
from fedgap.protocol.logspace import compute_logsumexp, to_log_space


class DatasetDistribution:
    """The distribution of z_0 over combinations of the clients' types.

    A client's type is the count of each point in its sample. A dataset is a combination of positive
    probability.
    """

    def __init__(self, source: FiniteDataSpec, sample_counts: Sequence[int]) -> None:
        self.source, self._sample_counts = source, sample_counts
        self.types = [  # [client][type, point]
            _enumerate_types(size, source.probabilities[:, client].sum(axis=0) > 0)
            for client, size in enumerate(sample_counts)
        ]
        self._log_type_probabilities = [  # [client][regime, type]
            _compute_log_multinomial(types, source.probabilities[:, client])
            for client, types in enumerate(self.types)
        ]

    @cached_property
    def is_possible(self) -> Mask:
        """[combination] Whether it can occur, in the order of `itertools.product` over the types."""
        return ~np.isneginf(self._log_combination_weights)

    @cached_property
    def log_weights(self) -> Doubles:
        """[dataset] Its log-probability."""
        return self._log_combination_weights[self.is_possible]

    @cached_property
    def combinations(self) -> list[Indices]:
        """[client][dataset] The index of the client's type in `types`."""
        flat_indices, client_indices = np.flatnonzero(self.is_possible), []
        for types in reversed(self.types):
            flat_indices, type_indices = np.divmod(flat_indices, len(types))
            client_indices.append(type_indices)
        return client_indices[::-1]

    def compute_regime_log_weights(self, regime: int) -> Doubles:
        """Return [combination] the joint log-probability of `regime` and each combination."""
        parts = [log_probabilities[regime] for log_probabilities in self._log_type_probabilities]
        product: Doubles = reduce(
            lambda first, second: np.add.outer(first, second).reshape(-1), parts
        )
        return product + math.log(self.source.weights[regime])

    def get_points(self, dataset: int) -> list[list[int]]:
        """Return [client] the sorted points of `dataset`."""
        counts = (
            types[type_indices[dataset]]
            for types, type_indices in zip(self.types, self.combinations, strict=True)
        )
        return [
            np.repeat(np.arange(len(point_counts)), point_counts).tolist()
            for point_counts in counts
        ]

    def find_type_indices(self, points: Sequence[Sequence[int]]) -> list[int]:
        """Return [client] the index in `types` of `points`; raise `InputError` if impossible."""
        if [len(client_points) for client_points in points] != list(self._sample_counts):
            sizes = ", ".join(map(str, self._sample_counts))
            raise InputError(f"dataset: expected {sizes} points by client, received {points}.")
        type_indices = []
        for client, (types, client_points) in enumerate(zip(self.types, points, strict=True)):
            counts = np.equal.outer(client_points, np.arange(types.shape[1])).sum(axis=0)
            if not (matches := np.flatnonzero((types == counts).all(axis=1))).size:
                raise InputError(f"Client {client} never draws the points {list(client_points)}.")
            type_indices.append(int(matches[0]))
        return type_indices

    def derive_traits(self) -> list[str]:
        """Return the traits of Definitions 1 and 2 that this distribution has."""
        log_weights = to_log_space(self.source.weights)[:, None]
        marginals = [
            compute_logsumexp(log_weights + log_probabilities, axis=0)
            for log_probabilities in self._log_type_probabilities
        ]
        product = sum(
            marginal[type_indices]
            for marginal, type_indices in zip(marginals, self.combinations, strict=True)
        )
        pooled = np.einsum("r,rkp->kp", self.source.weights, self.source.probabilities)
        holds = {
            "independent-datasets": _is_close(product, self.log_weights),
            "identical-datasets": all(
                np.array_equal(types, self.types[0]) and _is_close(marginal, marginals[0])
                for types, marginal in zip(self.types, marginals, strict=True)
            ),
            "iid-points": all(
                _is_close(_compute_log_multinomial(types, distribution[None])[0], marginal)
                for types, distribution, marginal in zip(self.types, pooled, marginals, strict=True)
            ),
        }
        return [trait for trait, is_satisfied in holds.items() if is_satisfied]

    @cached_property
    def _log_combination_weights(self) -> Doubles:
        return reduce(
            np.logaddexp, map(self.compute_regime_log_weights, range(len(self.source.weights)))
        )


def count_types(sample_count: int, point_count: int) -> int:
    """Return the number of multisets of `sample_count` draws from `point_count` points."""
    return math.comb(sample_count + point_count - 1, sample_count)


def _enumerate_types(sample_count: int, is_in_support: Mask) -> Indices:
    """Return [type, point] all count vectors on the support, by stars and bars."""
    bar_count = int(is_in_support.sum()) - 1
    bar_positions = np.array(
        list(combinations(range(sample_count + bar_count), bar_count)), np.int64
    )
    types = np.zeros((len(bar_positions), len(is_in_support)), np.int64)
    types[:, is_in_support] = (
        np.diff(bar_positions, axis=1, prepend=-1, append=sample_count + bar_count) - 1
    )
    return types


def _compute_log_multinomial(types: Indices, distributions: Doubles) -> Doubles:
    """Return [regime, type] log-probabilities, from `distributions` [regime, point]."""
    sample_count = int(types[0].sum())
    log_factorials = np.array([math.lgamma(count + 1) for count in range(sample_count + 1)])
    log_coefficients = log_factorials[sample_count] - log_factorials[types].sum(axis=1)
    return np.stack(
        [
            log_coefficients + compute_expectation(to_log_space(types), to_log_space(distribution))
            for distribution in distributions
        ]
    )


def _is_close(first: Doubles | int, second: Doubles) -> bool:
    return bool(np.allclose(first, second, rtol=0, atol=1e-8))
