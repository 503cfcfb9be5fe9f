"""Running digests of the messages that each client has sent and received."""

import numpy as np

from fedgap.protocol.arrays import Indices, Keys
from fedgap.protocol.keys import GOLDEN_GAMMA, fold_in, mix_bits
from fedgap.protocol.rounds.messages import Messages


class TranscriptDigests:
    """Digests [client, federation]. The clients, the server and `verify` must compute the same."""

    def __init__(self, clients: Indices, federation_count: int) -> None:
        self._clients = clients
        self.digests: Keys = np.zeros((len(clients), federation_count), np.uint64)
        # [federation] One digest for all clients that are not in `clients`.
        self.unscored_digests: Keys = np.zeros(federation_count, np.uint64)

    def record_messages(self, messages: Messages, fingerprints: Keys | None = None) -> None:
        """Add `messages` to the digests. `fingerprints` replaces theirs if payloads are missing."""
        if not len(messages):
            return
        checksums = messages.fingerprints if fingerprints is None else fingerprints
        federations = messages.federations
        if messages.is_broadcast:
            self.digests[:, federations] = mix_bits(
                self.digests[:, federations] + checksums + GOLDEN_GAMMA
            )
            return
        rows = messages.find_client_indices(self._clients)
        if (is_unscored := rows == len(self._clients)).any():
            affected = np.unique(federations[is_unscored])
            self.unscored_digests[affected] = mix_bits(self.unscored_digests[affected])
            np.add.at(
                self.unscored_digests,
                federations[is_unscored],
                fold_in(checksums[is_unscored], messages.clients[is_unscored]),
            )
            rows, federations, checksums = (
                rows[~is_unscored],
                federations[~is_unscored],
                checksums[~is_unscored],
            )
        self.digests[rows, federations] = mix_bits(
            self.digests[rows, federations] + checksums + GOLDEN_GAMMA
        )
