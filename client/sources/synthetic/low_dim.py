"""The experiment of Chakraborty and Bartlett, section 4: regression on a shifted cube in R^d."""

import math
from typing import Any, Literal, Self

import numpy as np
from pydantic import model_validator

from fedgap.client.sources.base import SampleRequest, SourceConfig
from fedgap.client.sources.data import DataSpec, PackedDatasets
from fedgap.client.sources.source import Source
from fedgap.protocol import keys
from fedgap.protocol.arrays import Array, Doubles
from fedgap.protocol.config.components import Options
from fedgap.protocol.config.study import Count, NonNegative
from fedgap.protocol.errors import InputError


class LowDimSource(Options):
    """A client draws θ ~ U[0, shift]^d_int, then x ~ U[θ, θ + 1] there and 0 elsewhere."""

    function: Literal[1, 2] = 1
    dimension: Count = 30
    intrinsic_dimension: Count = 10
    shift: NonNegative = 1.0
    sigma: NonNegative = 0.1

    @model_validator(mode="after")
    def _validate_dimensions(self) -> Self:
        if self.dimension < max(2, self.intrinsic_dimension):
            raise InputError(
                "data.dimension: should be at least 2 and at least data.intrinsic_dimension "
                f"({self.intrinsic_dimension}), not {self.dimension}."
            )
        return self

    def open(self, config: SourceConfig) -> Source:
        population = config.build_population()
        traits = ["independent-datasets", *population.equal_size_traits]
        population_fields = {
            "two_stage": self.shift > 0,
            "truth": True,
            "details": self._compute_details(),
        }
        population_fields["traits"] = tuple(traits if self.shift else [*traits, "iid-points"])
        return Source(
            DataSpec(self.dimension),
            population.model_copy(update=population_fields),
            self._draw_datasets,
        )

    def compute_noiseless_targets(self, x: Array) -> Array:
        """Return [row] f_0 at `x` [row, coordinate]. Omitted trailing coordinates are 0."""
        if self.function == 2:
            values: Array = np.where(x <= 0.5, x**2, 0.75 - x).sum(axis=1) / self.dimension
            return values
        root = math.sqrt(2) - 1
        quadratic = 4 * math.pi / root * (x - math.sqrt(0.5)) ** 2 - math.pi * root
        univariate_terms = np.where(x <= 0.5, 2 * np.sin(2 * math.pi * x), quadratic).sum(axis=1)
        pair_terms = (x[:, :-1] * x[:, 1:]).sum(axis=1)
        return np.asarray(pair_terms / (self.dimension - 1) + univariate_terms / self.dimension)

    def compute_chi_square(self, states: Doubles) -> Doubles:
        """Return [client] χ²(λ_θ, λ) for `states` θ [client, coordinate], if 0 < shift ≤ 1."""
        unit_states = states / self.shift
        factors = 1 - self.shift - self.shift * np.log(unit_states * (1 - unit_states))
        values: Doubles = factors.prod(axis=-1) - 1
        return values

    def _draw_datasets(self, request: SampleRequest) -> PackedDatasets:
        active_count = self.intrinsic_dimension
        states = self.shift * keys.uniform(request.client_keys, active_count)
        features = np.zeros((request.sizes.sum(), self.dimension), np.float32)
        points = (
            np.repeat(states, request.sizes, axis=0) + keys.uniform(request.row_keys, active_count)
        ).astype("f4")
        features[:, :active_count] = points
        targets = self.compute_noiseless_targets(points)
        if request.split != "truth":
            targets = (
                targets + self.sigma * keys.draw_normal(keys.fold_in(request.row_keys, 0), 1)[:, 0]
            )
        return PackedDatasets.from_arrays(features, targets, request.sizes)

    def _compute_details(self) -> dict[str, Any]:
        """Return the theoretical constants.

        Above one dimension χ² has no finite ψ1 norm, so any shift gives Δ = 1.
        """
        exponent = self.intrinsic_dimension * math.log1p(self.shift)
        is_one_dimensional = self.intrinsic_dimension == 1
        return {
            "intrinsic_dimension": self.intrinsic_dimension,
            "smoothness": 2 if self.function == 1 else 1,
            "mean_chi_square": math.expm1(exponent) if exponent < 700 else None,
            "delta": min(self.shift * _compute_segment_norm(), 1.0)
            if is_one_dimensional
            else float(self.shift > 0),
        }


def _compute_segment_norm() -> float:
    """Return ‖χ²‖_ψ1 / shift in one dimension: 1/a, where e^-a B(1 - a, 1 - a) = 2."""
    from scipy.optimize import brentq
    from scipy.special import betaln

    return 1 / float(brentq(lambda a: betaln(1 - a, 1 - a) - a - math.log(2), 0.01, 0.99))
