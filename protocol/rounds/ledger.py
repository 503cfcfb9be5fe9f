"""The bit ledger: the messages and bits that each client sent and received in each round."""

import numpy as np

from fedgap.protocol.config.preamble import Direction, Preamble
from fedgap.protocol.rounds.messages import BROADCAST, Messages


class Ledger:
    """Totals over federations, [direction (up, down), round, client].

    If only a sample of clients is scored, the last axis has those, then one entry for all others.
    """

    def __init__(self, preamble: Preamble) -> None:
        self._clients = preamble.get_scored_clients()
        unscored_count = preamble.clients - len(self._clients)
        self._client_counts = np.array(
            [1] * len(self._clients) + [unscored_count] * bool(unscored_count)
        )
        self.clients = np.append(self._clients, np.full(int(unscored_count > 0), BROADCAST))
        self.messages = np.zeros((2, preamble.rounds, len(self._client_counts)), np.int64)
        self.bits = np.zeros_like(self.messages)

    def record_messages(self, round_number: int, direction: Direction, messages: Messages) -> None:
        """Add `messages` to the totals. A broadcast is charged to every client."""
        entry = (int(direction == "down"), round_number - 1)
        if messages.is_broadcast:
            self.messages[entry] += len(messages) * self._client_counts
            self.bits[entry] += messages.bits.sum() * self._client_counts
        else:
            indices = messages.find_client_indices(self._clients)
            np.add.at(self.messages[entry], indices, 1)
            np.add.at(self.bits[entry], indices, messages.bits)
