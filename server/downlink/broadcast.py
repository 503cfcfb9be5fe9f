"""The downlink to all clients: each message encodes the lag of a client's copy of the model."""

import numpy as np

from fedgap.protocol.arrays import Doubles, Floats
from fedgap.protocol.config.preamble import ChannelConfig, Preamble
from fedgap.protocol.rounds.blocks import Block
from fedgap.protocol.rounds.channel import Channel, compute_distortions
from fedgap.protocol.rounds.messages import BROADCAST, Messages
from fedgap.server.downlink.base import compute_residual_decay, compute_round_gain


class BroadcastDownlink:
    """A `DownlinkEncoder` that tracks each client's lag, in a single row while all are identical.

    Clients train from their copies, so their updates repeat a step until it has been delivered. The
    mean lag is therefore carried over only as far as `compute_residual_decay` allows. Control
    variates are sums, not steps, and their lag is carried over in full.
    """

    def __init__(self, preamble: Preamble, config: ChannelConfig, block: Block) -> None:
        self._preamble, self._config = preamble, config
        self._channel = Channel(preamble, config, "down", block)
        self._model_slice, self._gain = preamble.layout.model, compute_round_gain(preamble)
        copy_count = 1 if len(set(config.budgets)) == 1 else preamble.clients
        shape = copy_count, block.federation_count
        self._lag: Floats = np.zeros((*shape, preamble.dimension), np.float32)
        self._last_decoded: Floats = self._lag
        self._last_distortions: Doubles = np.zeros(shape)
        self._distortion_sums: Doubles = np.zeros(shape)

    def encode_step(
        self, round_number: int, step: Floats, weights: Floats, probabilities: Doubles | None
    ) -> Messages:
        model_lag = self._lag[..., self._model_slice]
        decay = compute_residual_decay(self._last_distortions.max(axis=0), self._gain)
        discount = (1 - decay * self._config.error_feedback).astype(np.float32)
        model_lag -= discount[:, None] * _average_copies(model_lag, weights)
        self._lag = self._lag + step

        clients, federations = np.indices(self._lag.shape[:2]).reshape(2, -1)
        addresses = (clients + BROADCAST * (len(self._lag) == 1), federations)
        if probabilities is not None:  # u_t is a single draw, attributed to its first message
            probabilities = np.where(clients == 0, probabilities[federations], 1.0)
        flat_lag = self._lag.reshape(len(clients), -1)  # a view
        messages = self._channel.encode_messages(round_number, addresses, flat_lag, probabilities)
        decoded = self._channel.decode_messages(round_number, addresses, messages)
        self._last_distortions = compute_distortions(flat_lag, decoded).reshape(self._lag.shape[:2])
        self._distortion_sums = self._distortion_sums + self._last_distortions
        self._last_decoded = decoded.reshape(self._lag.shape)
        flat_lag -= decoded
        return messages

    def encode_for_evaluation(self, round_number: int, messages: Messages) -> Messages:
        """Return `messages`, which already reach every client."""
        return messages

    def get_applied_step(self, weights: Floats) -> Floats:
        """Return the mean of the last decoded messages."""
        return _average_copies(self._last_decoded[..., self._model_slice], weights)

    def compute_delayed_lag(self, weights: Floats) -> Floats:
        """Return the mean lag, or zeros for an unbiased codec, whose error is noise, not delay."""
        mean_lag = _average_copies(self._lag[..., self._model_slice], weights)
        return mean_lag * np.float32(not self._config.unbiased)

    def compute_mean_distortion(self) -> Doubles:
        rows = np.minimum(self._preamble.get_scored_clients(), len(self._distortion_sums) - 1)
        return self._distortion_sums[rows] / self._preamble.rounds


def _average_copies(copies: Floats, weights: Floats) -> Floats:
    """Return the weighted mean of `copies`; unweighted under privacy, where `weights` has 1 row."""
    if len(weights) < len(copies):
        return np.asarray(copies.mean(axis=0))
    mean: Floats = copies[0] if len(copies) == 1 else np.einsum("kf,kfp->fp", weights, copies)
    return mean
