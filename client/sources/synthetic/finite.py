"""Points from a finite set. A hidden regime, shared by all clients, makes datasets dependent."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from fedgap.client.sources.base import SampleRequest, SourceConfig
from fedgap.client.sources.data import DataSpec, PackedDatasets
from fedgap.client.sources.source import Source
from fedgap.protocol import keys
from fedgap.protocol.arrays import Doubles
from fedgap.protocol.config.components import Options
from fedgap.protocol.config.distributions import validate_distribution, validate_numbers
from fedgap.protocol.errors import InputError

ProbabilityRows = list[float] | list[list[float]]  # one distribution, or one per client


@dataclass(frozen=True, eq=False, kw_only=True)
class FiniteDataSpec(DataSpec):
    """A point's only feature is its index. Its target slot contains its client's index."""

    weights: Doubles  # [regime]
    probabilities: Doubles  # [regime, client, point]


class Regime(Options):
    """One [[data.regimes]] table."""

    weight: float
    probabilities: ProbabilityRows


class FiniteSource(Options):
    """Each dataset draws a regime, and each client then draws its points i.i.d. from its row."""

    probabilities: ProbabilityRows | None = None
    regimes: list[Regime] | None = None

    def open(self, config: SourceConfig) -> Source:
        """Return the source, with the traits that its probabilities imply."""
        weights, probabilities = self._resolve_distribution(config)
        population = config.build_population(probabilities.shape[1])
        varies_by_regime = (probabilities != probabilities[0]).any(axis=(0, 2))  # [client]
        traits = (
            *(("independent-datasets",) if varies_by_regime.sum() <= 1 else ()),
            *(
                population.equal_size_traits
                if (probabilities == probabilities[:, :1]).all()
                else ()
            ),
            *(() if varies_by_regime.any() else ("iid-points",)),
        )
        population_fields = {"two_stage": bool(varies_by_regime.any()), "traits": traits}
        return Source(
            FiniteDataSpec(1, has_target=False, weights=weights, probabilities=probabilities),
            population.model_copy(update=population_fields),
            partial(_draw_datasets, weights, probabilities),
        )

    def _resolve_distribution(self, config: SourceConfig) -> tuple[Doubles, Doubles]:
        """Return [regime] weights, all positive, and [regime, client, point] probabilities."""
        if (self.probabilities is None) == (self.regimes is None):
            raise InputError("data: the source 'finite' takes either probabilities or regimes.")
        regimes_by_key = {
            f"data.regimes[{index}].probabilities": regime
            for index, regime in enumerate(self.regimes or ())
        }
        if self.probabilities is not None:
            regimes_by_key = {
                "data.probabilities": Regime(weight=1, probabilities=self.probabilities)
            }
        weights = validate_distribution(
            [regime.weight for regime in regimes_by_key.values()], "data.regimes' weights"
        )
        tables = {
            key: validate_distribution(regime.probabilities, key)
            for key, regime in regimes_by_key.items()
        }
        row_counts = (len(table) for table in tables.values() if table.ndim > 1)
        client_count = config.clients or next(row_counts, config.client_count)
        for key, table in tables.items():
            if table.ndim > 1 and len(table) != client_count:
                raise InputError(
                    f"{key}: {len(table)} rows for {client_count} clients. Give one distribution, or "
                    "one per client."
                )
        rows = [
            np.broadcast_to(table, (client_count, table.shape[-1])) for table in tables.values()
        ]
        probabilities = validate_numbers(rows, "data.regimes' probabilities")
        return weights[weights > 0], probabilities[weights > 0]


def _draw_datasets(
    weights: Doubles, probabilities: Doubles, request: SampleRequest
) -> PackedDatasets:
    regimes = keys.draw_categorical(request.dataset_keys, weights, 1)[:, 0]
    points = [
        keys.draw_categorical(
            request.set_keys[set_indices],
            probabilities[regimes[set_indices], request.members[set_indices]],
            size,
        )
        for set_indices in np.split(
            np.arange(len(regimes)), np.flatnonzero(np.diff(request.sizes)) + 1
        )
        for size in request.sizes[set_indices[:1]].tolist()
    ]
    features = np.concatenate([batch.reshape(-1, 1) for batch in points])
    return PackedDatasets.from_arrays(
        features, np.repeat(request.members, request.sizes), request.sizes
    )
