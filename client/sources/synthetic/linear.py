"""Linear regression with Gaussian features."""

import math

from fedgap.client.sources.base import SampleRequest, SourceConfig
from fedgap.client.sources.data import DataSpec, PackedDatasets
from fedgap.client.sources.source import Source
from fedgap.protocol import keys
from fedgap.protocol.config.components import Options
from fedgap.protocol.config.study import Count, NonNegative


class LinearSource(Options):
    """x ~ N(0, I) and y = w·x + N(0, sigma²), where w has equal entries and length 1."""

    dimension: Count = 5
    sigma: NonNegative = 1.0

    def open(self, config: SourceConfig) -> Source:
        population = config.build_population()
        population_fields = {
            "truth": True,
            "traits": ("independent-datasets", *population.equal_size_traits, "iid-points"),
            "details": {
                "intrinsic_dimension": self.dimension,
                "mean_chi_square": 0.0,
                "delta": 0.0,
            },
        }
        return Source(
            DataSpec(self.dimension),
            population.model_copy(update=population_fields),
            self._draw_datasets,
        )

    def _draw_datasets(self, request: SampleRequest) -> PackedDatasets:
        normals = keys.draw_normal(request.row_keys, 1 + self.dimension)
        noise, features = normals[:, 0] * (request.split != "truth"), normals[:, 1:]
        targets = features.sum(axis=1) / math.sqrt(self.dimension) + self.sigma * noise
        return PackedDatasets.from_arrays(features, targets, request.sizes)
