"""A batch of client replicas that train in one vectorized call, with their immutable attributes."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Self

import numpy as np

from fedgap.client.runner.block_context import BlockContext
from fedgap.client.sources import SampleRequest
from fedgap.client.sources.data import PackedDatasets
from fedgap.protocol import keys
from fedgap.protocol.arrays import Array, Floats, Indices
from fedgap.protocol.errors import DivergedError, InputError
from fedgap.protocol.rounds.overflow import find_overflowed_rows

ReplicaSelector = slice | Indices  # rows of a batch
ALL_REPLICAS = slice(None)
_MAX_CHUNK_FEATURES = 1 << 22  # feature values per evaluation call


class ClientBatch:
    """The sorted `replica_indices` of a block (see `schedule.py`).

    A *local dataset* is one client's examples in one data replicate. If the batch has its clients
    in every federation, local dataset c · dataset_count + d is the c-th client's in the block's
    d-th data replicate.

    Attributes:
        client_indices: [replica] Its client.
        federation_indices: [replica] Its federation.
        dataset_indices: [replica] Its local dataset.
        data_replicate_indices: [replica] Its data replicate, relative to the block's first.
        population_indices: [local dataset] Its owner's index in the population.
        loss_units: [replica] Converts a squared loss on standardized data to the original units.
    """

    def __init__(self, context: BlockContext, replica_indices: Indices) -> None:
        cell, block, statistics = context.cell, context.block, context.scaler_statistics
        self.block_context, self.replica_indices = context, replica_indices
        self.cell, self.components, self.block = cell, context.components, block
        self.layout, self.transforms = cell.preamble.layout, context.transforms
        self.uplink, self.pool, self.scaler_statistics = context.uplink, context.pool, statistics

        clients, federations = context.schedule.get_addresses(replica_indices)
        self.client_indices, self.federation_indices = clients, federations
        owners, self.dataset_indices = np.unique(replica_indices // block.runs, return_inverse=True)
        # [local dataset] Its client, and its data replicate.
        self._owners = np.divmod(owners, block.dataset_count)
        self.population_indices = context.population_indices[self._owners]
        self.data_replicate_indices = federations // block.runs
        scales = statistics.scales if statistics else np.ones(block.dataset_count)
        self.loss_units = cell.population.loss_unit * scales[self.data_replicate_indices] ** 2

        self.client_rng_keys = keys.fold_in(context.client_rng_keys[federations], clients)
        self.epoch_keys = (
            keys.fold_in(context.batch_keys[federations], clients)
            if cell.preamble.shared_by
            else keys.fold_in(self.client_rng_keys, 0)
        )

    @classmethod
    def from_clients(cls, context: BlockContext, clients: Sequence[int] | Indices) -> Self:
        """Return the batch of the sorted `clients` in every federation."""
        return cls(context, context.schedule.get_replica_indices(np.asarray(clients)))

    @cached_property
    def data(self) -> PackedDatasets:
        """The local training sets."""
        return self.draw_datasets("train")

    @cached_property
    def last_rounds(self) -> Indices:
        """[replica] The last round in which it participates if it is scored, and otherwise 0."""
        return self.block_context.last_rounds[self.replica_indices]

    def draw_datasets(
        self, split: str, population_indices: Indices | None = None
    ) -> PackedDatasets:
        """Draw and standardize every local dataset of `split`: "train", "held-out" or "truth".

        `population_indices` [local dataset], if not None, replaces the owners of the datasets.
        """
        (clients, replicates), seed = self._owners, self.cell.study.seed
        if population_indices is None:
            population_indices = self.population_indices
        sizes = self.block_context.sample_counts[population_indices]
        request = SampleRequest(
            seed, split, replicates + self.block.start, clients, population_indices, sizes
        )
        return self._standardize_data(self.components.source.draw(request), replicates)

    def iter_evaluation_chunks(
        self, data: PackedDatasets, replicas: Indices, datasets: Indices
    ) -> Iterator[tuple[PackedDatasets, Indices, Indices]]:
        """Split the pairs (`replicas[i]`, `datasets[i]` of `data`) into chunks of bounded size.

        Yields:
            The data, replicas and dataset indices of a chunk, as a model's methods take them. Each
            dataset is standardized with the statistics of its replica's training set.
        """
        feature_counts = np.cumsum(data.sizes[datasets]) * math.prod(data.features.shape[1:])
        boundaries = np.flatnonzero(np.diff(feature_counts // _MAX_CHUNK_FEATURES)) + 1
        chunks = np.split(np.arange(len(datasets)), boundaries)
        if not (self.pool and self.scaler_statistics and data.rows is not None):
            yield from ((data, replicas[chunk], datasets[chunk]) for chunk in chunks)
            return
        raw = self.pool.pack_rows(data.rows, data.sizes)  # once: gathering scattered rows is slow
        for chunk in chunks:
            rows, sizes = data.get_row_indices(datasets[chunk]), data.sizes[datasets[chunk]]
            features, targets = raw.features.take(rows, axis=0), raw.targets[rows]
            chunk_data = PackedDatasets(
                features, targets, np.append(0, np.cumsum(sizes)), data.rows[rows], data.augment
            )
            self._standardize_data(chunk_data, self.data_replicate_indices[replicas[chunk]])
            yield chunk_data, replicas[chunk], np.arange(len(chunk))

    def select_participants(self, round_number: int) -> ReplicaSelector | None:
        """Return the rows that train in round `round_number`, or None if there are none.

        The batch must contain every participant between its first and its last replica.
        """
        replicas = self.replica_indices
        participants = self.block_context.schedule.get_participants(round_number)
        start, stop = np.searchsorted(participants, [replicas[0], replicas[-1] + 1])
        if stop - start == len(replicas):
            return ALL_REPLICAS
        return np.searchsorted(replicas, participants[start:stop]) if stop > start else None

    def validate_output(
        self,
        vectors: Array,
        width: int,
        round_number: int,
        replicas: ReplicaSelector = ALL_REPLICAS,
    ) -> Floats:
        """Return an algorithm's output `vectors` as float32.

        Raises:
            InputError: The shape of `vectors` is not [replica, width].
            DivergedError: A row has overflowed.
        """
        vectors = self.check_shape(vectors, width, replicas)
        self.reject_overflow(find_overflowed_rows(vectors), round_number, replicas)
        return vectors

    def check_shape(self, vectors: Array, width: int, replicas: ReplicaSelector) -> Floats:
        """Return `vectors` as float32. Raise InputError unless its shape is [replica, width]."""
        if np.shape(vectors) != (shape := (len(self.dataset_indices[replicas]), width)):
            name = self.cell.study.client.algorithm
            raise InputError(
                f"client.algorithm: {name} returned shape {np.shape(vectors)}, not {shape}."
            )
        return np.ascontiguousarray(vectors, np.float32)

    def reject_overflow(
        self,
        row_indices: Indices,
        round_number: int,
        replicas: ReplicaSelector,
        precedes_messages: bool = False,
    ) -> None:
        """Raise DivergedError for the first of `row_indices`, which are indices into `replicas`."""
        for member in self.population_indices[self.dataset_indices[replicas][row_indices[:1]]]:
            when, symptom = f"in round {round_number}", "its model overflowed"
            raise DivergedError(
                self.cell.describe_divergence(member, when, symptom, precedes_messages)
            )

    def _standardize_data(self, data: PackedDatasets, replicates: Indices) -> PackedDatasets:
        """Standardize `data` in place with the statistics of `replicates`, and return it."""
        if self.pool and self.pool.scaling and self.scaler_statistics:
            self.pool.scaling.apply_statistics(data, self.scaler_statistics, replicates)
        return data
