"""Gaussian points with a separate mean for each client."""

import math
from typing import Any

import numpy as np

from fedgap.client.sources.base import SampleRequest, SourceConfig
from fedgap.client.sources.data import DataSpec, PackedDatasets
from fedgap.client.sources.source import Source
from fedgap.protocol import keys
from fedgap.protocol.config.components import Options
from fedgap.protocol.config.study import Count, NonNegative, Positive


class GaussianSource(Options):
    """z ~ N(μ_k, sigma² I), with μ_k ~ N(0, spread² I) drawn anew for each dataset."""

    dimension: Count = 5
    sigma: Positive = 1.0
    spread: NonNegative = 0.0

    def open(self, config: SourceConfig) -> Source:
        population = config.build_population()
        traits = ["independent-datasets", *population.equal_size_traits]
        population_fields = {
            "two_stage": self.spread > 0,
            "truth": True,
            "details": self._compute_details(),
        }
        population_fields["traits"] = tuple(traits if self.spread else [*traits, "iid-points"])
        spec = DataSpec(self.dimension, has_target=False)
        return Source(spec, population.model_copy(update=population_fields), self._draw_datasets)

    def _draw_datasets(self, request: SampleRequest) -> PackedDatasets:
        means = self.spread * keys.draw_normal(request.client_keys, self.dimension)
        if request.split == "truth":
            return PackedDatasets.from_arrays(means, None, np.ones_like(request.sizes))
        noise = self.sigma * keys.draw_normal(request.row_keys, self.dimension)
        return PackedDatasets.from_arrays(
            np.repeat(means, request.sizes, axis=0) + noise, None, request.sizes
        )

    def _compute_details(self) -> dict[str, Any]:
        """Return the theoretical constants. With any spread, χ² has no finite ψ1 norm, so Δ is 1."""
        exponent = self.dimension * math.log1p(min(self.spread / self.sigma, 1e154) ** 2)
        return {
            "intrinsic_dimension": self.dimension,
            "mean_chi_square": math.expm1(exponent) if exponent < 700 else None,
            "delta": float(self.spread > 0),
        }
