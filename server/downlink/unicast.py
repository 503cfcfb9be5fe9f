"""The downlink to sampled clients: each message brings one client's copy up to date."""

import numpy as np

from fedgap.protocol.arrays import Doubles, Floats, Indices
from fedgap.protocol.config.preamble import ChannelConfig, Preamble
from fedgap.protocol.rounds.blocks import Block
from fedgap.protocol.rounds.channel import Channel, compute_distortions
from fedgap.protocol.rounds.messages import Messages
from fedgap.protocol.rounds.schedule import Schedule
from fedgap.protocol.rounds.sparse_rows import SparseRows
from fedgap.server.downlink.base import compute_residual_decay, compute_round_gain


class UnicastDownlink:
    """A `DownlinkEncoder` whose models are relative to the initial one, which every client has.

    A lossy message encodes the server's model minus the sum of its client's earlier decoded
    messages. A lossless message holds the model itself, so no client's copy is stored.

    Attributes:
        mean_lag: [federation, parameter] The mean lag of the last round's recipients.
        mean_noise: [federation, parameter] The part of `mean_lag` that is quantization noise.
    """

    def __init__(
        self, preamble: Preamble, config: ChannelConfig, block: Block, schedule: Schedule
    ) -> None:
        federation_count = block.federation_count
        self._preamble, self._schedule = preamble, schedule
        self._channel = Channel(preamble, config, "down", block)
        self.is_lossless = self._channel.is_lossless
        self._gain = compute_round_gain(preamble)
        self._scored_clients = preamble.get_scored_clients()
        self._model = self._last_step = np.zeros((federation_count, preamble.dimension), np.float32)
        self.mean_lag = self.mean_noise = self._model[:, preamble.layout.model]
        # The fraction of `mean_lag` that the next step subtracts from the model.
        self._lag_discount = np.zeros(federation_count, np.float32)
        self._client_copies = SparseRows(preamble.clients * federation_count)
        self._last_recipients: Indices = np.zeros(0, np.int64)
        self._last_deltas = self._model[:0]
        # [scored client + 1, federation] The last row takes the clients that are not scored.
        shape = len(self._scored_clients) + 1, federation_count
        self._distortion_sums, self._message_counts = np.zeros((2, *shape))

    def encode_step(
        self, round_number: int, step: Floats, weights: Floats, probabilities: Doubles | None
    ) -> Messages:
        self._last_step = step[0]
        self._model = self._model + self._last_step
        self._model[:, self._preamble.layout.model] -= self._lag_discount[:, None] * self.mean_lag
        recipients = self._schedule.get_recipients(round_number)
        addresses = self._schedule.get_addresses(recipients)
        deltas = self._compute_deltas(recipients)
        messages = self._channel.encode_messages(round_number, addresses, deltas)
        self._last_recipients, self._last_deltas = recipients, deltas
        entries = messages.find_client_indices(self._scored_clients), messages.federations
        self._message_counts[entries] += 1
        if not self.is_lossless:
            decoded = self._channel.decode_messages(round_number, addresses, messages)
            copies = self._client_copies.read_rows(recipients)
            self._client_copies.write_rows(
                recipients, decoded if copies is None else copies + decoded
            )
            distortions = compute_distortions(deltas, decoded)
            self._distortion_sums[entries] += distortions
            self._record_lag(messages.federations, deltas, decoded, distortions)
        return messages

    def encode_for_evaluation(self, round_number: int, messages: Messages) -> Messages:
        """Return `messages`, plus one for each scored client that is not a recipient.

        The extra messages are those of a run that ends at `round_number`. They serve only for
        evaluation: no client trains from them, and they change no state.
        """
        scored_replicas = self._schedule.get_replica_indices(self._scored_clients)
        replicas = np.union1d(self._last_recipients, scored_replicas)
        deltas = self._compute_deltas(replicas)
        deltas[np.searchsorted(replicas, self._last_recipients)] = self._last_deltas
        addresses = self._schedule.get_addresses(replicas)
        return self._channel.encode_messages(round_number, addresses, deltas)

    def reduce_lag_discount(self, corrected_fraction: Floats) -> None:
        """Exclude from the next discount the fraction [federation] that `LagCorrection` removed."""
        self._lag_discount = np.maximum(self._lag_discount - corrected_fraction, 0)

    def get_applied_step(self, weights: Floats) -> Floats:
        """Return the last step of the server's model, which every message targets."""
        return self._last_step[:, self._preamble.layout.model]

    def compute_delayed_lag(self, weights: Floats) -> Floats:
        """Return the part of `mean_lag` that is due to clients that are soon sampled again.

        `LagCorrection` handles the persistent rest. The square root of the participation rate is an
        empirical weight.
        """
        participation = self._preamble.participants / self._preamble.clients
        return np.float32(participation**0.5) * self.mean_lag

    def compute_mean_distortion(self) -> Doubles:
        means: Doubles = self._distortion_sums[:-1] / self._message_counts[:-1]
        return means

    def _compute_deltas(self, replicas: Indices) -> Floats:
        """Return [replica, coordinate] the server's model minus each replica's copy."""
        deltas = self._model[self._schedule.get_addresses(replicas)[1]]
        if (copies := self._client_copies.read_rows(replicas)) is not None:
            deltas -= copies
        return deltas

    def _record_lag(
        self, federations: Indices, deltas: Floats, decoded: Floats, distortions: Doubles
    ) -> None:
        """Split the lag: a message of distortion q leaves q times its delta, plus noise.

        As in `BroadcastDownlink`, the model drops the part of the mean lag that would make training
        oscillate. Only clients that are soon sampled again cause that, so the discount is
        proportional to the participation rate.
        """
        preamble, model_slice = self._preamble, self._preamble.layout.model
        rows = np.argsort(federations, kind="stable").reshape(len(self._model), -1)
        deltas, distortions = deltas[rows, model_slice], distortions[rows]
        self.mean_lag = (deltas - decoded[rows, model_slice]).mean(axis=1)
        bias = (distortions.astype(np.float32)[..., None] * deltas).mean(axis=1)
        self.mean_noise = self.mean_lag - bias
        unstable_fraction = 1 - compute_residual_decay(distortions.max(axis=1), self._gain)
        discount = unstable_fraction * preamble.participants / preamble.clients
        self._lag_discount = discount.astype(np.float32)
