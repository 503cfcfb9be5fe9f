"""Encodes vectors as messages within each client's bit budget, and decodes them.

All of a study's traffic passes through here.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from fedgap.protocol import keys
from fedgap.protocol.arrays import Doubles, Floats, Indices, Keys
from fedgap.protocol.codecs import Codec, codec
from fedgap.protocol.config.preamble import ChannelConfig, Direction, Preamble
from fedgap.protocol.errors import BudgetError, CellError, DamageError
from fedgap.protocol.rounds.blocks import Block
from fedgap.protocol.rounds.messages import BROADCAST, Messages

Addresses = tuple[Indices, Indices]  # [message] its client (or BROADCAST), and its federation


def get_bit_limits(config: ChannelConfig) -> Indices:
    """Return [2, client + 1] the budgets and message lengths. The last column is BROADCAST's."""
    return np.array([[*values, min(values)] for values in (config.budgets, config.lengths)])


def check_addresses(expected: Addresses, messages: Messages, location: str) -> None:
    """Raise DamageError, prefixed by `location`, unless `messages` have the `expected` addresses."""
    if not all(
        map(np.array_equal, expected, (messages.clients, messages.federations), strict=True)
    ):
        raise DamageError(f"{location}: these are not the messages that were due.")


def check_lengths(bit_limits: Indices, messages: Messages, location: str) -> None:
    """Raise BudgetError, prefixed by `location`, unless `messages` satisfy `bit_limits`.

    A message must be within its budget, have the agreed length, and have zero padding bits.
    """
    budgets, lengths = bit_limits[:, messages.clients]
    if len(messages.payloads) != messages.offsets[-1]:
        raise BudgetError(
            f"{location}: the payloads have {len(messages.payloads)} bytes, but their declared bits "
            f"require {messages.offsets[-1]}."
        )
    padding_masks = (1 << (-messages.bits % 8)) - 1
    for is_invalid, violation in (
        (messages.bits > budgets, "is over its budget"),
        (messages.bits != lengths, "is not of the agreed length"),
    ):
        for index in np.flatnonzero(is_invalid)[:1]:
            raise BudgetError(
                f"{location}: {_describe_message(messages, index)} {violation}: it has "
                f"{messages.bits[index]} bits, not {lengths[index]}."
            )
    for index in np.flatnonzero(messages.payloads[messages.offsets[1:] - 1] & padding_masks)[:1]:
        raise BudgetError(
            f"{location}: {_describe_message(messages, index)} sets a bit past its {lengths[index]} bits."
        )


class Channel:
    """One direction of one block. The server and the clients each build it from the preamble."""

    def __init__(
        self, preamble: Preamble, config: ChannelConfig, direction: Direction, block: Block
    ) -> None:
        self.is_lossless = config.is_lossless(preamble.dimension)
        self._has_client_seeds = direction == "up" or preamble.to_participants
        self._direction = direction
        self._dimension = preamble.dimension
        self._keys = preamble.derive_keys(direction, block)
        self._bit_limits = get_bit_limits(config)
        self._budgets, self._lengths = self._bit_limits
        self._codecs = {
            bits: codec(
                config.codec,
                preamble.dimension,
                bits,
                config.unbiased,
                shapes=config.shapes,
                section=f"{direction}link",
                **config.options,
            )
            for bits in set(config.budgets)
        }

    def encode_messages(
        self,
        round_number: int,
        addresses: Addresses,
        vectors: Floats,
        probabilities: Doubles | None = None,
    ) -> Messages:
        """Encode `vectors` [message, coordinate] as the messages to or from `addresses`.

        Raises:
            CellError: The codec cannot fit a vector into its budget.
            BudgetError: The codec's output has the wrong length.
        """
        bits, seeds = self._lengths[addresses[0]], self._derive_seeds(round_number, addresses)
        try:
            parts = [
                group_codec.encode(vectors[group], seeds[group], int(bits[group.start])).reshape(-1)
                for group_codec, group in self._group_by_budget(addresses[0])
            ]
        except BudgetError as error:
            raise CellError(f"in round {round_number}, {error}") from error
        payloads = parts[0] if len(parts) == 1 else np.concatenate([*parts, np.zeros(0, np.uint8)])
        messages = Messages(*addresses, bits, payloads, probabilities)
        check_lengths(self._bit_limits, messages, self._describe_round(round_number))
        return messages

    def decode_messages(
        self,
        round_number: int,
        addresses: Addresses,
        messages: Messages,
        selected_rows: Indices | None = None,
    ) -> Floats:
        """Return the decoded vectors [message, coordinate], or only the `selected_rows`.

        Raises:
            DamageError: The addresses of `messages` differ from `addresses`.
            BudgetError: A message has the wrong length.
        """
        check_addresses(addresses, messages, self._describe_round(round_number))
        check_lengths(self._bit_limits, messages, self._describe_round(round_number))
        seeds, parts = self._derive_seeds(round_number, addresses), []
        for group_codec, group in self._group_by_budget(addresses[0]):
            span = slice(messages.offsets[group.start], messages.offsets[group.stop])
            payloads, group_seeds = (
                messages.payloads[span].reshape(len(seeds[group]), -1),
                seeds[group],
            )
            if selected_rows is not None:
                rows = (
                    selected_rows[(group.start <= selected_rows) & (selected_rows < group.stop)]
                    - group.start
                )
                payloads, group_seeds = payloads[rows], group_seeds[rows]
            parts.append(group_codec.decode(payloads, group_seeds))
        if len(parts) == 1:
            return parts[0]
        return np.concatenate([*parts, np.zeros((0, self._dimension), np.float32)])

    def _derive_seeds(self, round_number: int, addresses: Addresses) -> Keys:
        """A downlink to all clients ignores the client, so that all decode a broadcast equally."""
        clients, federations = addresses
        return keys.fold_in(
            self._keys[federations], clients if self._has_client_seeds else 0, round_number
        )

    def _group_by_budget(self, clients: Indices) -> Iterator[tuple[Codec, slice]]:
        """Yield the codec and the slice of each run of messages with the same budget."""
        if len(self._codecs) == 1 and len(clients):
            yield self._codecs[int(self._budgets[0])], slice(0, len(clients))
            return
        budgets = self._budgets[clients]
        for start, stop in pairwise(np.flatnonzero(np.diff(budgets, prepend=0, append=0)).tolist()):
            yield self._codecs[int(budgets[start])], slice(start, stop)

    def _describe_round(self, round_number: int) -> str:
        return f"{self._direction}link, round {round_number}"


def compute_distortions(original: Floats, decoded: Floats) -> Doubles:
    """Return [message] ‖x - x̂‖² / ‖x‖² for x in `original`, or 0 for a zero vector."""
    squared_errors = np.einsum(
        "md,md->m", difference := original - decoded, difference, dtype=np.float64
    )
    squared_norms = np.einsum("md,md->m", original, original, dtype=np.float64)
    ratios: Doubles = squared_errors / np.where(squared_norms > 0, squared_norms, np.inf)
    return ratios


def _describe_message(messages: Messages, index: int) -> str:
    client = messages.clients[index]
    return "the broadcast" if client == BROADCAST else f"client {client}'s message"
