"""The participants of each round. The server, the clients and `verify` derive it from the preamble.

A *replica* is one client in one federation of a block. Its index is
client · federation_count + federation, so sorted replicas are in message order.
"""

import math

import numpy as np

from fedgap.protocol import keys
from fedgap.protocol.arrays import Indices, Keys
from fedgap.protocol.config.preamble import Preamble
from fedgap.protocol.rounds.blocks import Block


class Schedule:
    """The participation schedule of one block. All replica indices are sorted."""

    def __init__(self, preamble: Preamble, block: Block) -> None:
        self._preamble, self._federation_count = preamble, block.federation_count
        self._keys = preamble.derive_keys("schedule", block)
        self._dropout_keys = preamble.derive_keys("dropout", block)
        self._cached_sample = 0, np.zeros(0, np.int64)

    def get_replica_indices(self, clients: Indices) -> Indices:
        """Return the replicas of `clients` in every federation."""
        return (
            clients[:, None] * self._federation_count + np.arange(self._federation_count)
        ).reshape(-1)

    def get_addresses(self, replicas: Indices) -> tuple[Indices, Indices]:
        """Return the client and the federation of each of `replicas`."""
        return np.divmod(replicas, self._federation_count)

    def get_sampled_clients(self, round_number: int) -> Indices:
        """Return the replicas that are sampled for training in round `round_number`."""
        samples_all = self._preamble.participants == self._preamble.clients
        if self._cached_sample[0] != (round_number := 1 if samples_all else round_number):
            replicas = (
                self.get_replica_indices(np.arange(self._preamble.clients))
                if samples_all
                else self._sample_clients(round_number)
            )
            self._cached_sample = round_number, replicas
        return self._cached_sample[1]

    def get_participants(self, round_number: int) -> Indices:
        """Return the sampled replicas that do not drop out, and so train and send an update."""
        replicas = self.get_sampled_clients(round_number)
        if not self._preamble.dropout:
            return replicas
        clients, federations = self.get_addresses(replicas)
        draws = keys.uniform(
            keys.fold_in(self._dropout_keys[federations], clients, round_number), 1
        )
        return replicas[draws[:, 0] >= self._preamble.dropout]

    def get_recipients(self, round_number: int) -> Indices:
        """Return the replicas that receive u_t, if it is not a broadcast.

        A downlink to participants goes to the next round's sample. The last one delivers the final
        model to the scored clients.
        """
        preamble = self._preamble
        if not preamble.to_participants:
            return self.get_replica_indices(np.arange(preamble.clients))
        is_last = round_number == preamble.rounds
        return (
            self.get_replica_indices(preamble.get_scored_clients())
            if is_last
            else self.get_sampled_clients(round_number + 1)
        )

    def _sample_clients(self, round_number: int) -> Indices:
        preamble, round_keys = self._preamble, keys.fold_in(self._keys, round_number)
        if preamble.sampling == "shuffle":
            order = keys.draw_permutation(round_keys, preamble.clients)
            return np.flatnonzero(np.transpose(order < preamble.participants))
        sample = _sample_poisson if preamble.sampling == "poisson" else _sample_without_replacement
        samples = [
            sample(key, preamble.participants, preamble.clients) for key in round_keys[:, None]
        ]
        replicas = [
            clients * self._federation_count + federation
            for federation, clients in enumerate(samples)
        ]
        return np.sort(np.concatenate(replicas))


def _sample_without_replacement(key: Keys, count: int, client_count: int) -> Indices:
    """Return the first `count` distinct clients of an infinite uniform sequence."""
    draw_count = count + 16
    while True:
        draws = (keys.draw_bits(key, draw_count)[0] % np.uint64(client_count)).astype(np.int64)
        first_indices = np.unique(draws, return_index=True)[1]
        if len(first_indices) >= count:
            clients: Indices = draws[np.sort(first_indices)[:count]]
            return clients
        draw_count *= 2


def _sample_poisson(key: Keys, count: int, client_count: int) -> Indices:
    """Sample clients independently with probability count / client_count, by geometric gaps."""
    draw_count = 2 * count + 16
    while True:
        gaps = np.log(keys.uniform(key, draw_count)[0]) // math.log1p(-count / client_count)
        indices: Indices = np.cumsum(gaps.astype(np.int64) + 1) - 1
        if indices[-1] >= client_count:
            return indices[: np.searchsorted(indices, client_count)]
        draw_count *= 2
