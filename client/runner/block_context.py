"""The immutable values that all clients of a block share, computed once per process."""

from functools import cached_property

import numpy as np

from fedgap.client.runner.client_components import ClientComponents
from fedgap.client.sources import SampleRequest
from fedgap.client.transforms import build_transforms
from fedgap.protocol import keys
from fedgap.protocol.arrays import Floats, Indices
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.rounds.blocks import Block
from fedgap.protocol.rounds.channel import Channel
from fedgap.protocol.rounds.schedule import Schedule

_MAX_BATCH_PARAMETERS = 2**23  # over all models of a batch; a round makes several copies of them


class BlockContext:
    """The client-side values that follow from `cell` and `block`.

    Attributes:
        population_indices: [client, dataset] Each client's index in the population.
        sample_counts: [member] The training set size of each member of the population.
        scaler_statistics: The standardization of each dataset, or None.
        initial_parameters: [federation, coordinate] The initial values of what messages change.
        initial_personal_parameters: [federation, parameter] Those of the personal parameters.
    """

    def __init__(self, cell: ResolvedConfig, components: ClientComponents, block: Block) -> None:
        self.cell, self.components, self.block = cell, components, block
        preamble, source = cell.preamble, components.source
        uplink, downlink = preamble.uplink, preamble.downlink
        self.schedule, self.transforms = Schedule(preamble, block), build_transforms(cell)
        self.uplink = Channel(preamble, uplink, "up", block) if uplink else None
        self.downlink = Channel(preamble, downlink, "down", block) if downlink else None
        self.population_indices = preamble.get_population_indices(block)
        self.sample_counts = np.array(preamble.samples)
        self.scored_clients = preamble.get_scored_clients()
        self.pool = source.load_pool() if source.load_pool else None
        self.scaler_statistics = self.pool and self.pool.fit_scaler(self.training_request)
        self.client_rng_keys = keys.fold_in(
            keys.derive_root_key(cell.study.seed, "own"), block.dataset_indices, block.run_indices
        )
        self.batch_keys = preamble.derive_keys("batches", block)

        models = components.model.initialize_parameters(preamble.derive_keys("start", block))
        self.is_personal = preamble.layout.get_personal_mask()
        self.initial_parameters = np.zeros((block.federation_count, preamble.dimension), np.float32)
        self.initial_parameters[:, preamble.layout.model] = models[:, ~self.is_personal]
        self.initial_personal_parameters: Floats = models[:, self.is_personal]

    @property
    def training_request(self) -> SampleRequest:
        """The request for the training sets of all clients."""
        preamble = self.cell.preamble
        return SampleRequest.from_block(
            preamble, self.cell.study.seed, "train", self.block, range(preamble.clients)
        )

    @cached_property
    def last_rounds(self) -> Indices:
        """[replica of the block] The last round in which a scored client participates, or 0."""
        last_rounds = np.zeros(self.cell.preamble.clients * self.block.federation_count, np.int64)
        scored_replicas = self.schedule.get_replica_indices(self.scored_clients)
        for round_number in range(self.cell.preamble.rounds, 0, -1):
            replicas = self.schedule.get_participants(round_number)
            replicas = replicas[np.isin(replicas, scored_replicas)]
            last_rounds[replicas] = np.maximum(last_rounds[replicas], round_number)
            if last_rounds[scored_replicas].all():
                break
        return last_rounds

    def select_scored_clients(self, clients: range) -> Indices:
        """Return the scored clients among `clients`, in order."""
        start, stop = np.searchsorted(self.scored_clients, [clients.start, clients.stop])
        return self.scored_clients[start:stop]

    def get_max_batch_size(self) -> int:
        """Return the maximum number of replicas in a batch, or 0 for one client per batch.

        Plug-ins and torch get one client at a time, so that they see no other client's data, and so
        that the shapes of their kernels do not depend on the number of nodes.
        """
        study, model = self.cell.study, self.components.model
        has_plugin = ":" in study.client.algorithm + study.data.source + study.uplink.codec
        if has_plugin or not model.is_batch_invariant:
            return 0
        return _MAX_BATCH_PARAMETERS // max(self.cell.preamble.dimension, model.parameter_count)

    def split_into_batches(self, replicas: Indices) -> list[Indices]:
        """Split the sorted `replicas` into batches, at client boundaries only."""
        federation_count = self.block.federation_count
        client_starts = np.flatnonzero(np.diff(replicas // federation_count, prepend=-1))
        batch_indices = client_starts // max(self.get_max_batch_size() - federation_count + 1, 1)
        batch_starts = client_starts[np.flatnonzero(np.diff(batch_indices, prepend=-1))]
        return np.split(replicas, batch_starts)[1:]
