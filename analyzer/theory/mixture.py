"""A distribution of models that mixes instances of a client's algorithm: (50) of [B]."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from fedgap.protocol.arrays import Array, Doubles
from fedgap.protocol.config.distributions import validate_numbers
from fedgap.protocol.errors import InputError
from fedgap.protocol.logspace import compute_logsumexp, to_log_space

MixtureKind = Literal["table", "gaussian", "point"]


@dataclass(frozen=True)
class Mixture:
    """A mixture, in descending order of weight. A model is an index into a table, or a vector."""

    kind: MixtureKind
    weights: Doubles  # [component]
    laws: Array  # [component, model] probabilities; or [component, parameter] centers or points
    labels: Array  # [component] the transcript's digest or, if enumerated, the last downlink vote
    deviation: float = 0.0  # standard deviation of the Gaussians

    def mean(self) -> Doubles:
        """Return [parameter] the mean model or, for a table, [model] the mixed distribution."""
        mean: Doubles = np.einsum("c,cp->p", self.weights, self.laws)
        return mean

    def sample(self, count: int, seed: int = 0) -> Array:
        """Draw [count] indices of a table's models, or [count, parameter] vectors, from `seed`."""
        generator = np.random.default_rng(seed)
        if self.kind == "table":
            return generator.choice(self.laws.shape[1], count, p=self.mean())
        centers = self.laws[generator.choice(len(self.weights), count, p=self.weights)]
        samples: Array = generator.normal(centers, self.deviation) if self.deviation else centers
        return samples

    def log_density(self, models: ArrayLike) -> Doubles:
        """Return [...] the log density at `models`: indices [...] or vectors [..., parameter].

        Without Gaussian noise it is a log-probability.

        Raises:
            InputError: If an index is out of range, or a vector has the wrong length.
        """
        return compute_logsumexp(to_log_space(self.weights) + self.compute_log_likelihoods(models))

    def density(self, models: ArrayLike) -> Doubles:
        """Return the exponential of `log_density(models)`, which underflows in high dimension."""
        return np.exp(self.log_density(models))

    def compute_log_likelihoods(self, models: ArrayLike) -> Doubles:
        """Return [..., component] the log density of `models` under each component."""
        from scipy.spatial.distance import cdist

        model_array, size = validate_numbers(models, "models"), self.laws.shape[1]
        if self.kind == "table":
            if not np.isin(model_array, np.arange(size)).all():
                raise InputError(
                    f"models: expected integers from 0 to {size - 1}, received {model_array}."
                )
            return to_log_space(self.laws.T[model_array.astype(int)])
        if model_array.shape[-1:] != (size,):
            raise InputError(
                f"models: expected {size} parameters each, received shape {model_array.shape}."
            )
        squared_distances = cdist(model_array.reshape(-1, size), self.laws, "sqeuclidean")
        squared_distances = squared_distances.reshape(*model_array.shape[:-1], -1)
        if self.kind == "point":
            return to_log_space(squared_distances == 0)
        variance = self.deviation**2
        log_likelihoods: Doubles = (
            -(squared_distances / variance + size * math.log(2 * math.pi * variance)) / 2
        )
        return log_likelihoods
