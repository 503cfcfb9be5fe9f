"""The 1,797 handwritten digits that scikit-learn ships (Alpaydin and Kaynak; UCI; CC BY 4.0)."""

from functools import cache

import numpy as np

from fedgap.client.sources.base import SourceConfig
from fedgap.client.sources.data import DataSpec
from fedgap.client.sources.partition import PartitionConfig, PartitionName, compute_equal_sizes
from fedgap.client.sources.pool import RowPool, build_pool_population
from fedgap.client.sources.source import Source
from fedgap.protocol.arrays import Floats, Indices

_ROW_COUNT = 1797


class DigitsSource(PartitionConfig):
    """8 x 8 pixels scaled to [0, 1], in ten classes."""

    partition: PartitionName = "iid"

    def open(self, config: SourceConfig) -> Source:
        """Partition the digits among the clients. Loading is deferred if the sizes are known."""
        client_count, seed = config.client_count, config.seed

        @cache
        def get_partitions() -> dict[str, Indices]:
            return self.partition_rows(_load_digits()[1], 10, _ROW_COUNT, client_count, seed)

        if self.has_equal_sizes:
            names, row_counts = (
                [*map(str, range(client_count))],
                compute_equal_sizes(_ROW_COUNT, client_count),
            )
        else:
            names, row_counts = [*get_partitions()], [*map(len, get_partitions().values())]
        population = build_pool_population(config, names, row_counts)
        return Source.from_pool(
            DataSpec(64, class_count=10),
            population,
            lambda: RowPool(*_load_digits(), [*get_partitions().values()]),
        )


@cache
def _load_digits() -> tuple[Floats, Floats]:
    """Load the pixels and labels. The import is local because scikit-learn takes a second."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    return (pixels / 16).astype(np.float32), labels.astype(np.float32)
