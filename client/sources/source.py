"""An opened data source."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from fedgap.client.sources.base import SampleRequest
from fedgap.client.sources.data import DataSpec, PackedDatasets
from fedgap.client.sources.pool import RowPool
from fedgap.protocol.config.cell import Population


@dataclass(frozen=True)
class Source:
    """The distribution of the clients' data, P_{Z_0}. A source's options build it in `open`."""

    spec: DataSpec
    population: Population
    draw: Callable[[SampleRequest], PackedDatasets]
    load_pool: Callable[[], RowPool] | None = None  # set if samples are drawn from a fixed table

    @classmethod
    def from_pool(
        cls, spec: DataSpec, population: Population, build_pool: Callable[[], RowPool]
    ) -> Self:
        """Return a source that samples from a pool. `build_pool` is called once, on first use."""
        lazy_pool = _LazyPool(build_pool)
        return cls(
            spec,
            population,
            lambda request: lazy_pool.pool.draw_datasets(request),
            lambda: lazy_pool.pool,
        )


@dataclass
class _LazyPool:
    build_pool: Callable[[], RowPool]

    @cached_property
    def pool(self) -> RowPool:
        return self.build_pool()
