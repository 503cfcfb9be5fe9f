"""Overflowed updates at a server whose aggregator discards outliers."""

import numpy as np

from fedgap.protocol.arrays import Array, Floats, Indices
from fedgap.protocol.config.preamble import Preamble
from fedgap.protocol.errors import DivergedError
from fedgap.protocol.rounds import overflow
from fedgap.protocol.rounds.channel import Addresses
from fedgap.protocol.rounds.divergence import describe_causes
from fedgap.server.aggregators import Aggregator
from fedgap.server.transforms.base import ServerTransform


class OverflowGuard(ServerTransform):
    """Counts the overflowed updates, and checks that the aggregator can discard that many."""

    def __init__(self, preamble: Preamble, aggregator: Aggregator, federation_count: int) -> None:
        self._preamble, self._aggregator = preamble, aggregator
        self._scored_clients = preamble.get_scored_clients()
        # [scored client, federation]
        self._counts: Indices = np.zeros((len(self._scored_clients), federation_count), np.int64)

    def get_report_columns(self) -> dict[str, Array]:
        return {"overflow_count": self._counts}

    def transform_messages(
        self, round_number: int, addresses: Addresses, decoded: Floats
    ) -> Floats:
        """Return `decoded` [message, coordinate] with each overflowed update set to `LIMIT`.

        That makes it an outlier in every coordinate, for any codec. Its control variates are 0.
        """
        preamble, (clients, federations) = self._preamble, addresses
        if not len(rows := overflow.find_overflowed_rows(decoded)):
            return decoded
        participant_counts = np.bincount(federations)
        overflow_counts = np.bincount(federations[rows], minlength=len(participant_counts))
        tolerated_counts = np.maximum(self._aggregator.count_tolerated(participant_counts), 0)
        for federation in np.flatnonzero(overflow_counts > tolerated_counts)[:1]:
            raise DivergedError(
                f"training diverged in round {round_number}: {overflow_counts[federation]} of "
                f"{participant_counts[federation]} updates overflowed, and server.algorithm = "
                f"{preamble.server!r} discards at most {tolerated_counts[federation]}. "
                + describe_causes(preamble, precedes_messages=round_number == 1)
            )
        scored_rows = rows[np.isin(clients[rows], self._scored_clients)]
        client_indices = np.searchsorted(self._scored_clients, clients[scored_rows])
        self._counts[client_indices, federations[scored_rows]] += 1
        saturated = np.zeros(preamble.dimension, np.float32)
        saturated[preamble.layout.model] = overflow.LIMIT
        return overflow.fill_rows(decoded, rows, saturated)
