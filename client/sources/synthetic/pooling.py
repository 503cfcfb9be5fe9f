"""`data.pool`: a synthetic source that is sampled once, and then used as a table."""

import numpy as np

from fedgap.client.sources.base import SampleRequest, SourceConfig
from fedgap.client.sources.pool import RowPool, build_pool_population
from fedgap.client.sources.source import Source
from fedgap.protocol.errors import InputError

_MAX_POOL_BYTES = 1e9
_DISTRIBUTION_DETAIL_KEYS = ("mean_chi_square", "delta")  # invalid once the clients are fixed


def build_pooled_source(source: Source, size: int, config: SourceConfig) -> Source:
    """Return a source in which each client has `size` fixed examples drawn from `source`.

    Raises:
        InputError: `source` already has a pool, or the pool would exceed `_MAX_POOL_BYTES`.
    """
    if source.load_pool:
        raise InputError("data.pool: this source is a table already.")
    names, details = source.population.names, source.population.details
    if 4 * size * len(names) * source.spec.feature_count > _MAX_POOL_BYTES:
        raise InputError(
            f"data.pool: {size:,} rows for each of {len(names):,} clients are past the limit of "
            f"{_MAX_POOL_BYTES / 1e9:.0f} GB."
        )

    def build_pool() -> RowPool:
        members = np.arange(len(names))
        request = SampleRequest(
            config.seed, "pool", 0 * members, members, members, np.full(len(names), size)
        )
        data = source.draw(request)
        return RowPool(
            data.features, data.targets, np.split(np.arange(len(data.targets)), len(names))
        )

    population = build_pool_population(config, names, [size] * len(names))
    valid_details = {
        key: value for key, value in details.items() if key not in _DISTRIBUTION_DETAIL_KEYS
    }
    return Source.from_pool(
        source.spec, population.model_copy(update={"details": valid_details}), build_pool
    )
